//! Operations on the TOML table of a run file: reading it, applying overrides, resolving paths and deserializing it.

use std::path::{Path, PathBuf};

use envs::{EnvironmentConfig, RewardConfig};
use serde::de::DeserializeOwned;
use toml::{Table, Value};

use super::error::ConfigError;

const MAX_FILE_MEGABYTES: u64 = 1;
/// The nesting limit of the TOML parser, which overrides must respect too.
const MAX_KEY_DEPTH: usize = 80;

/// Reads a run file, and resolves its paths against its directory.
pub(super) fn read_table(path: &Path) -> Result<Table, ConfigError> {
    let text = common::read_text_with_limit(path, MAX_FILE_MEGABYTES)?;
    let mut table = text.parse().map_err(|error: toml::de::Error| {
        let line = text[..error.span().map_or(0, |span| span.start)].matches('\n').count() + 1;
        ConfigError::InvalidSyntax { path: path.to_owned(), line, message: error.message().to_owned() }
    })?;
    let absolute_path = std::path::absolute(path).map_err(ConfigError::WorkingDirectory)?;
    resolve_paths(&mut table, absolute_path.parent().expect("a file has a parent directory"));
    Ok(table)
}

pub(super) fn convert_json_to_table(value: serde_json::Value) -> Result<Table, ConfigError> {
    Table::try_from(remove_nulls(value)).map_err(ConfigError::NotRepresentableInToml)
}

/// Removes the keys whose value is null, at any depth, because TOML has no null.
pub fn remove_nulls(value: serde_json::Value) -> serde_json::Value {
    match value {
        serde_json::Value::Object(object) => {
            let entries = object.into_iter().filter(|(_, value)| !value.is_null());
            entries.map(|(key, value)| (key, remove_nulls(value))).collect()
        }
        serde_json::Value::Array(values) => values.into_iter().map(remove_nulls).collect(),
        value => value,
    }
}

/// Applies `key=value` overrides, and resolves the remaining relative paths against the working directory.
pub(super) fn apply_overrides(table: &mut Table, overrides: &[String]) -> Result<(), ConfigError> {
    for assignment in overrides {
        apply_override(table, assignment)?;
    }
    resolve_paths(table, &std::env::current_dir().map_err(ConfigError::WorkingDirectory)?);
    Ok(())
}

/// Parses the value as TOML if possible, and otherwise as a string. A key that only accepts strings gets a string.
fn apply_override(mut table: &mut Table, assignment: &str) -> Result<(), ConfigError> {
    let Some((key, text)) = assignment.split_once('=').map(|(key, text)| (key.trim(), text.trim())) else {
        return Err(ConfigError::MalformedOverride { assignment: assignment.to_owned() });
    };
    let has_accepted_type = |value: &Value| match key {
        "data.train"
        | "data.eval"
        | "keep"
        | "data.columns.context"
        | "data.columns.ignore"
        | "data.columns.reward_only" => value.is_str() || value.is_array(),
        "model" | "adapter" | "out" | "data.system" | "rl.env.rom" => value.is_str(),
        _ => value.is_str() || !key.starts_with("data.columns."),
    };
    let value = text.parse::<Value>().ok().filter(has_accepted_type).unwrap_or_else(|| text.into());
    // Both keys set the length of the run, so an override of one replaces the other.
    if ["steps", "epochs"].contains(&key) {
        table.retain(|key, _| key != "steps" && key != "epochs");
    }
    let mut table_keys: Vec<&str> = key.split('.').collect();
    if table_keys.len() > MAX_KEY_DEPTH {
        return Err(ConfigError::OverrideTooDeep { key: key.to_owned(), max_depth: MAX_KEY_DEPTH });
    }
    let leaf_key = table_keys.pop().expect("split yields at least one item");
    for table_key in table_keys {
        let child = table.entry(table_key).or_insert_with(|| Table::new().into());
        if table_key == "reward" || table_key == "env" {
            envs::expand_shorthand(child);
        }
        table = child.as_table_mut().ok_or_else(|| ConfigError::OverrideOfNonTable {
            overridden_key: key.to_owned(),
            key: table_key.to_owned(),
        })?;
    }
    table.insert(leaf_key.into(), value);
    Ok(())
}

/// Deserializes `table`, with an error that names the key.
pub(super) fn deserialize_table<T: DeserializeOwned>(mut table: Table) -> Result<T, ConfigError> {
    if let Some(date @ Value::Datetime(_)) = table.get_mut("date") {
        *date = date.to_string().into();
    }
    serde_path_to_error::deserialize(table).map_err(|error| ConfigError::SchemaMismatch {
        key: Some(error.path().to_string()).filter(|key| key != "."),
        message: simplify_one_or_many_message(error.inner().message()).to_owned(),
    })
}

/// `OneOrMany` reports the errors of both of its alternatives. Returns the one for the form that the user wrote.
fn simplify_one_or_many_message(message: &str) -> &str {
    match message.split_once("\n  One: ").and_then(|(_, errors)| errors.split_once("\n  Many: ")) {
        Some((item_error, list_error)) if list_error.contains("expected a sequence") => item_error.trim_end(),
        Some((_, list_error)) => list_error.trim_end(),
        None => message,
    }
}

/// Makes every path in `table` absolute, resolving relative ones against `base_directory`.
fn resolve_paths(table: &mut Table, base_directory: &Path) {
    let make_absolute = |text: &str| match (text.strip_prefix("~/"), std::env::home_dir()) {
        (Some(relative_path), Some(home_directory)) => home_directory.join(relative_path),
        _ => base_directory.join(text),
    };
    let resolve_path = |text: &str| canonicalize_existing_prefix(&make_absolute(text)).to_string_lossy().into_owned();
    // The extension of a data file selects its format, and the target of a symbolic link may lack it: in the Hub
    // cache, the target is named by its hash.
    let resolve_data_path = |text: &str| canonicalize_parent(&make_absolute(text)).to_string_lossy().into_owned();
    for (key, value) in table {
        match (key.as_str(), value) {
            // A model name that is not a directory is a Hub id.
            ("model", Value::String(name)) if Path::new(&resolve_path(name)).is_dir() => *name = resolve_path(name),
            ("adapter" | "out" | "chat_template", path) => replace_strings(path, &resolve_path),
            ("data", Value::Table(data)) => {
                for split in ["train", "eval"] {
                    if let Some(paths) = data.get_mut(split) {
                        replace_strings(paths, &resolve_data_path);
                    }
                }
            }
            ("rl", Value::Table(rl)) => {
                if let Some(reward) = rl.get_mut("reward") {
                    RewardConfig::resolve_paths(reward, &resolve_path);
                }
                if let Some(environment) = rl.get_mut("env") {
                    EnvironmentConfig::resolve_paths(environment, &resolve_path);
                }
            }
            _ => {}
        }
    }
}

/// Applies `replace` to a string, or to each string of an array.
fn replace_strings(value: &mut Value, replace: &dyn Fn(&str) -> String) {
    match value {
        Value::String(text) => *text = replace(text),
        Value::Array(values) => values.iter_mut().for_each(|value| replace_strings(value, replace)),
        _ => {}
    }
}

/// Resolves symbolic links and `..` in the longest prefix of `path` that exists.
fn canonicalize_existing_prefix(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| canonicalize_parent(path))
}

fn canonicalize_parent(path: &Path) -> PathBuf {
    match (path.parent(), path.file_name()) {
        (Some(parent), Some(file_name)) => canonicalize_existing_prefix(parent).join(file_name),
        _ => path.to_owned(),
    }
}
