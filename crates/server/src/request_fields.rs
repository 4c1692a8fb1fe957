//! The fields of a JSON request. Each field is used, has a value without effect, or is rejected by name.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::api_error::{ApiError, Result};

/// The fields that have not been read yet. A null value is equivalent to an absent field.
#[derive(Default)]
pub struct RequestFields(Map<String, Value>);

impl RequestFields {
    pub fn from_bytes(body: &[u8]) -> Result<Self> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        Self::from_value("the body", serde_json::from_slice(body).map_err(ApiError::InvalidJson)?)
    }

    /// Wraps the object `value`. An error refers to it as `name`.
    pub fn from_value(name: &'static str, value: Value) -> Result<Self> {
        let Value::Object(mut fields) = value else { return Err(ApiError::NotAnObject { name }) };
        fields.retain(|_, value| !value.is_null());
        Ok(Self(fields))
    }

    pub fn take_value(&mut self, key: &str) -> Option<Value> {
        self.0.shift_remove(key)
    }

    pub fn take_optional<T: DeserializeOwned>(&mut self, key: &'static str) -> Result<Option<T>> {
        self.take_value(key).map(|value| deserialize_field(key, value)).transpose()
    }

    pub fn take_required<T: DeserializeOwned>(&mut self, key: &'static str) -> Result<T> {
        self.take_optional(key)?.ok_or(ApiError::MissingField { key })
    }

    /// Takes a boolean that defaults to false.
    pub fn take_flag(&mut self, key: &'static str) -> Result<bool> {
        Ok(self.take_optional(key)?.unwrap_or(false))
    }

    /// Takes a list of at most `max_count` items, or a single item as a list of one.
    pub fn take_list<T: DeserializeOwned>(&mut self, key: &'static str, max_count: usize) -> Result<Vec<T>> {
        let items = match self.take_value(key) {
            Some(Value::Array(items)) => items,
            item => Vec::from_iter(item),
        };
        if items.len() > max_count {
            return Err(ApiError::TooManyEntries { key, max_count });
        }
        items.into_iter().map(|item| deserialize_field(key, item)).collect()
    }

    /// Like [`Self::take_list`], for strings of at most `max_bytes` each.
    pub fn take_strings(&mut self, key: &'static str, max_count: usize, max_bytes: usize) -> Result<Vec<String>> {
        let strings: Vec<String> = self.take_list(key, max_count)?;
        if strings.iter().any(|string| string.len() > max_bytes) {
            return Err(ApiError::EntryTooLong { key, max_bytes });
        }
        Ok(strings)
    }

    /// Sets the field `key` to `value` if it is absent.
    pub fn set_default(&mut self, key: &str, value: Option<impl Into<Value>>) {
        if let Some(value) = value {
            self.0.entry(key).or_insert(value.into());
        }
    }

    /// Discards `keys`, which have no effect on the response.
    pub fn ignore_keys(&mut self, keys: &[&str]) {
        self.0.retain(|key, _| !keys.contains(&key.as_str()));
    }

    /// Takes the field of a feature that is not implemented, and rejects any value but `disabled_value`.
    pub fn require_disabled(&mut self, key: &'static str, disabled_value: impl Into<Value>) -> Result<()> {
        let disabled_value = disabled_value.into();
        let is_disabled = |value: Value| {
            value == disabled_value || value.as_f64().is_some_and(|number| Some(number) == disabled_value.as_f64())
        };
        match self.take_value(key).is_none_or(is_disabled) {
            true => Ok(()),
            false => Err(ApiError::UnsupportedFeature { key, disabled_value: disabled_value.into() }),
        }
    }

    /// Rejects the first field that has not been read.
    pub fn reject_unknown_keys(self) -> Result<()> {
        self.0.into_iter().next().map_or(Ok(()), |(key, _)| Err(ApiError::UnknownField { key }))
    }
}

/// Deserializes the `value` of the field `key`.
pub fn deserialize_field<T: DeserializeOwned>(key: &'static str, value: Value) -> Result<T> {
    // Clients that represent all numbers as floats write 4.0 for 4.
    let integer = value.as_f64().filter(|number| number.fract() == 0.0 && number.abs() < 1e15);
    serde_json::from_value(integer.map_or(value, |number| (number as i64).into()))
        .map_err(|source| ApiError::InvalidFieldType { key, source })
}
