//! `config.toml`, the resolved config that a run writes to its directory and to each checkpoint.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use common::{ContentHasher, FileError, read_text, write_atomically};

use crate::config::{RunConfig, may_contain_secrets};
use crate::error::{Error, Result};

pub const CONFIG_FILE_NAME: &str = "config.toml";
/// The start of the first line, which ends with [`hash_tuning_settings`].
const HEADER_PREFIX: &str = "# The record of a halfbyte run, which rewrites this file. Checksum: ";

/// Returns the digest of the settings that resuming would otherwise accept from an edited record.
fn hash_tuning_settings(config: &RunConfig) -> String {
    let mut hasher = ContentHasher::default();
    hasher.add_json(&(config.optimizer.lr, config.optimizer.min_lr, config.micro_batch_tokens));
    hasher.finish_hex()
}

/// Writes `text` atomically. If `config` may contain secrets, only the owner can read the file.
pub fn write_config_dependent_file(path: &Path, text: &str, config: &RunConfig) -> Result<(), FileError> {
    let is_private = toml::Value::try_from(&config.rl).is_ok_and(|rl| may_contain_secrets(&rl));
    write_atomically(path, |temporary_path| {
        // The mode applies only to a new file. If one cannot be removed, `create_new` fails.
        _ = fs::remove_file(temporary_path);
        let mode = if is_private { 0o600 } else { 0o666 };
        File::options().write(true).create_new(true).mode(mode).open(temporary_path)?.write_all(text.as_bytes())
    })
}

pub fn write_config_record(directory: &Path, config: &RunConfig) -> Result<(), FileError> {
    let path = directory.join(CONFIG_FILE_NAME);
    let text = toml::to_string(config).map_err(|error| FileError::from_content(&path, error))?;
    write_config_dependent_file(&path, &format!("{HEADER_PREFIX}{}\n{text}", hash_tuning_settings(config)), config)
}

pub fn read_config_record(directory: &Path) -> Result<RunConfig> {
    Ok(RunConfig::from_file(&directory.join(CONFIG_FILE_NAME), &[])?)
}

/// Returns the checksum in the header of the record in `directory`, or `None` if there is no such header.
pub fn read_record_checksum(directory: &Path) -> Option<String> {
    let text = read_text(&directory.join(CONFIG_FILE_NAME)).ok()?;
    Some(text.lines().next()?.strip_prefix(HEADER_PREFIX)?.to_owned())
}

/// Rejects `config` if it has a learning rate or a micro-batch size that was edited into the record in `directory`.
pub fn validate_record_unedited(directory: &Path, config: &RunConfig) -> Result<()> {
    let digest = hash_tuning_settings(config);
    if read_record_checksum(directory).is_some_and(|checksum| checksum != digest)
        && read_config_record(directory).is_ok_and(|record| hash_tuning_settings(&record) == digest)
    {
        return Err(Error::EditedConfigRecord { path: directory.join(CONFIG_FILE_NAME) });
    }
    Ok(())
}
