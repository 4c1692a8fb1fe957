//! Lists and objects that are given either directly or as a JSON string, as in CSV and some Parquet files.

use std::borrow::Cow;

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::{Error, Result};

/// Deserializes `value` as `T`, parsing it as JSON first if it is a string. Errors name `key` and `expected`.
pub fn parse_embedded_json<T: DeserializeOwned>(key: &str, value: &Value, expected: &'static str) -> Result<T> {
    let mut value = Cow::Borrowed(value);
    // A value that was serialized twice is a JSON string of a JSON string.
    while let Some(text) = value.as_str() {
        let create_error = |source| Error::InvalidEmbeddedJson { key: key.into(), expected, source };
        value = Cow::Owned(text.parse().map_err(create_error)?);
    }
    common::parse_json(&value).map_err(|source| Error::UnexpectedType { key: key.into(), expected, source })
}

/// Returns whether `value` is a string of only whitespace.
pub fn is_blank_string(value: &Value) -> bool {
    value.as_str().is_some_and(|text| text.trim().is_empty())
}
