//! Checks of single config values. Each returns the value if it is valid.

use ops::WIDTH_ALIGNMENT;
use serde_json::Value;

use crate::config::ConfigError;

/// The result of parsing a config.
pub type Result<T> = std::result::Result<T, ConfigError>;

/// The maximum of any dimension of a weight matrix, except for the vocabulary.
pub const MAX_WIDTH: usize = 1 << 17;

/// Checks that `value` is present and in `1..=max`.
pub fn validate_count(key: &'static str, value: Option<usize>, max: usize) -> Result<usize> {
    let value = value.ok_or(ConfigError::MissingKey { key })?;
    if (1..=max).contains(&value) { Ok(value) } else { Err(ConfigError::OutOfRange { key, value, max }) }
}

/// Checks that `value` is present and is a valid GEMM dimension.
pub fn validate_width(key: &'static str, value: Option<usize>) -> Result<usize> {
    let value = validate_count(key, value, MAX_WIDTH)?;
    if !value.is_multiple_of(WIDTH_ALIGNMENT) {
        return Err(ConfigError::Misaligned { key, value, alignment: WIDTH_ALIGNMENT });
    }
    Ok(value)
}

/// Checks that `value` is one of the `supported` dimensions.
pub fn validate_supported(key: &'static str, value: usize, supported: &'static [usize]) -> Result<usize> {
    if supported.contains(&value) {
        Ok(value)
    } else {
        Err(ConfigError::UnsupportedDimension { key, value, supported })
    }
}

/// Checks that `value` is positive and finite.
pub fn validate_positive(key: &'static str, value: f32) -> Result<f32> {
    if value > 0.0 && value.is_finite() { Ok(value) } else { Err(ConfigError::NotPositive { key, value }) }
}

/// Checks that the setting at the dotted path `key` is absent, null, or has the only `implemented` value.
pub fn validate_setting(json: &Value, key: &str, implemented: impl Into<Value>) -> Result<()> {
    let implemented = implemented.into();
    let actual = json.pointer(&format!("/{}", key.replace('.', "/"))).unwrap_or(&Value::Null);
    let is_equal_number = implemented.is_number() && actual.as_f64() == implemented.as_f64();
    if actual.is_null() || *actual == implemented || is_equal_number {
        return Ok(());
    }
    Err(ConfigError::UnsupportedSetting { key: key.to_owned(), value: Box::new(actual.clone()) })
}

/// Parses a per-layer `list` whose entries are `true_entry` or `false_entry`. It may continue past the last layer.
pub fn parse_layer_flags(
    key: &'static str,
    list: &Value,
    true_entry: &'static str,
    false_entry: &'static str,
    layer_count: usize,
) -> Result<Vec<bool>> {
    let expected = [true_entry, false_entry];
    let parse_entry = |layer_index: usize| match list.get(layer_index) {
        Some(value) if value == true_entry || value == false_entry => Ok(value == true_entry),
        Some(value) => {
            Err(ConfigError::InvalidLayerEntry { key, layer_index, value: Box::new(value.clone()), expected })
        }
        None => Err(ConfigError::MissingLayerEntry { key, layer_index }),
    };
    (0..layer_count).map(parse_entry).collect()
}
