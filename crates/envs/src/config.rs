//! Parsing and validation that `rl.reward` and `rl.env` share.

use std::fmt::Display;
use std::time::Duration;

use toml::{Table, Value};

use crate::error::ConfigError;

const DEFAULT_TIMEOUT_SECONDS: f64 = 60.0;
const MAX_TIMEOUT_SECONDS: f64 = 86_400.0;
const MAX_WORKER_COUNT: usize = 1024;

/// Expands a string or a one-element list in an unparsed `rl.reward` or `rl.env` to a table, so that an override can
/// set one of its keys.
pub fn expand_shorthand(value: &mut Value) {
    match value {
        Value::String(_) => *value = Table::from_iter([("use".into(), value.clone())]).into(),
        Value::Array(terms) if terms.len() == 1 => {
            *value = terms.remove(0);
            expand_shorthand(value);
        }
        _ => {}
    }
}

/// Converts the `timeout` key to a duration.
pub fn resolve_timeout(timeout_seconds: Option<f64>) -> Duration {
    Duration::from_secs_f64(timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS))
}

/// Validates the `timeout` and `workers` keys.
pub fn validate_worker_limits(timeout_seconds: Option<f64>, worker_count: Option<usize>) -> Result<(), ConfigError> {
    if let Some(seconds) = timeout_seconds {
        let is_valid = seconds > 0.0 && seconds <= MAX_TIMEOUT_SECONDS;
        validate_value(
            "timeout",
            seconds,
            is_valid,
            format_args!("above 0 and at most {MAX_TIMEOUT_SECONDS} seconds"),
        )?;
    }
    worker_count.map_or(Ok(()), |count| validate_count("workers", count, MAX_WORKER_COUNT))
}

/// Validates that `count` is in `1..=max_count`.
pub fn validate_count(key: &'static str, count: usize, max_count: usize) -> Result<(), ConfigError> {
    validate_value(key, count, (1..=max_count).contains(&count), format_args!("from 1 to {max_count}"))
}

/// Returns [`ConfigError::InvalidValue`] unless `is_valid`.
pub fn validate_value(
    key: &'static str,
    value: impl Display,
    is_valid: bool,
    expected: impl Display,
) -> Result<(), ConfigError> {
    if is_valid {
        return Ok(());
    }
    Err(ConfigError::InvalidValue { key, value: value.to_string(), expected: expected.to_string() })
}
