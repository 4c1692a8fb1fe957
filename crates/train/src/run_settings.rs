//! Which settings a resumed run may change, and which of those changes it records.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::config::{LearningRateDecay, RunConfig, is_credential_name, remove_nulls};
use crate::error::ResumeMismatch;

/// The keys that may change when a run is resumed. For those that name files, the content is compared instead.
const MUTABLE_KEYS: &[&str] = &[
    "allow_other_base_model",
    "steps",
    "save_every",
    "eval_every",
    "keep_checkpoints",
    "out",
    "model",
    "adapter",
    "chat_template",
    "chat_template",
    "data.train",
    "data.eval",
    "rl.saved_samples",
    "data.columns",
    "rl.server_timeout",
    "rl.server_concurrency",
];
/// The keys that may change although they affect results, and whose changes are therefore recorded.
const RECORDED_KEYS: &[&str] =
    &["optim.lr", "optim.min_lr", "micro_batch_tokens", "device", "parallel", "rl.servers", "rl.max_staleness"];
/// The inputs whose paths are compared if a run has no checkpoint, and so no digests of their content.
const INPUT_KEYS: &[&str] = &["model", "adapter", "data.train"];

/// A change that took effect after `step`, when the run resumed.
#[derive(Clone, Serialize, Deserialize)]
pub struct RecordedChange {
    pub step: usize,
    pub key: String,
    pub previous: Value,
    pub value: Value,
}

/// Returns the first setting by which `current` would be a different run than `stored`.
pub fn validate_settings_unchanged(stored: &RunConfig, current: &RunConfig) -> Result<(), ResumeMismatch> {
    compare_settings("", &serialize_identity(stored), &serialize_identity(current))?;
    if current.optimizer.decay != LearningRateDecay::None && current.step_count != stored.step_count {
        return Err(ResumeMismatch::DecaySchedule { stored_step_count: stored.step_count.unwrap_or_default() });
    }
    Ok(())
}

/// Checks that `current` repeats the steps of `stored`, a run that was killed before its first checkpoint.
pub fn validate_same_attempt(stored: &RunConfig, current: &RunConfig) -> Result<(), ResumeMismatch> {
    validate_settings_unchanged(stored, current)?;
    match list_changes(stored, current, &[INPUT_KEYS, &["optim.lr"]].concat(), 0).pop() {
        Some(change) => Err(create_mismatch(&change.key, &change.previous, &change.value)),
        None => Ok(()),
    }
}

/// Returns the changes to record when the run of `stored` resumes after `step` with `current`.
pub fn list_recorded_changes(stored: &RunConfig, current: &RunConfig, step: usize) -> Vec<RecordedChange> {
    list_changes(stored, current, RECORDED_KEYS, step)
}

fn list_changes(stored: &RunConfig, current: &RunConfig, keys: &[&str], step: usize) -> Vec<RecordedChange> {
    let [stored, current] = [stored, current].map(serialize_identity);
    let get_value =
        |config: &Value, key: &str| remove_nulls(key.split('.').fold(config, |table, name| &table[name]).clone());
    let create_change = |&key: &&str| RecordedChange {
        step,
        key: key.to_owned(),
        previous: get_value(&stored, key),
        value: get_value(&current, key),
    };
    keys.iter().map(create_change).filter(|change| change.previous != change.value).collect()
}

/// Serializes `config` without the reward and environment settings that cannot affect results.
fn serialize_identity(config: &RunConfig) -> Value {
    let mut config = config.clone();
    if let Some(rl) = &mut config.rl {
        rl.reward = rl.reward.as_ref().map(|reward| reward.to_resume_identity());
        rl.environment = rl.environment.as_ref().map(|environment| environment.to_resume_identity());
    }
    let mut identity = serde_json::to_value(config).expect("a config that was read from TOML serializes to JSON");
    edit_kwargs(&mut identity, &clear_credentials);
    identity
}

/// Applies `edit` to the `kwargs` of each reward term and environment within `value`.
fn edit_kwargs(value: &mut Value, edit: &dyn Fn(&mut Value)) {
    match value {
        Value::Array(elements) => elements.iter_mut().for_each(|element| edit_kwargs(element, edit)),
        Value::Object(table) => {
            for (name, value) in table {
                if name == "kwargs" && !value.is_null() { edit(value) } else { edit_kwargs(value, edit) }
            }
        }
        _ => {}
    }
}

/// Clears the credentials within `value`, so that they can be rotated.
fn clear_credentials(value: &mut Value) {
    match value {
        Value::Array(elements) => elements.iter_mut().for_each(clear_credentials),
        Value::Object(table) => {
            for (name, value) in table {
                match value {
                    Value::String(text) if is_credential_name(name) => text.clear(),
                    _ => clear_credentials(value),
                }
            }
        }
        _ => {}
    }
}

/// Compares the values of the dotted `key`, recursing into tables.
fn compare_settings(key: &str, stored: &Value, current: &Value) -> Result<(), ResumeMismatch> {
    if MUTABLE_KEYS.contains(&key) || RECORDED_KEYS.contains(&key) || stored == current {
        return Ok(());
    }
    if let (Value::Object(stored_table), Value::Object(current_table)) = (stored, current)
        && !key.ends_with(".kwargs")
    {
        let separator = if key.is_empty() { "" } else { "." };
        let mut names = stored_table.keys().chain(current_table.keys());
        return names
            .try_for_each(|name| compare_settings(&format!("{key}{separator}{name}"), &stored[name], &current[name]));
    }
    Err(create_mismatch(key, stored, current))
}

/// Describes the change of `key`, without any value in `kwargs`, since that may be a secret under any name.
fn create_mismatch(key: &str, stored: &Value, current: &Value) -> ResumeMismatch {
    let format_value = |value: &Value| match value {
        Value::Null => "not set".to_owned(),
        Value::Object(_) => "set".to_owned(),
        _ => {
            let mut value = remove_nulls(value.clone());
            edit_kwargs(&mut value, &|kwargs| *kwargs = "(redacted)".into());
            value.to_string()
        }
    };
    let [stored_value, current_value] = [stored, current].map(format_value);
    match stored_value == current_value {
        true => ResumeMismatch::Kwargs { key: key.trim_end_matches(".kwargs").to_owned() },
        false => ResumeMismatch::Setting { key: key.to_owned(), current_value, stored_value },
    }
}
