//! Finding the columns of a row, and parsing their values.

use serde::de::DeserializeOwned;
use serde_json::Value;
use tokenizer::{is_assistant_message, is_blank_string, parse_embedded_json, parse_messages};

use super::error::{DataError, Result};
use super::row::{Row, list_column_names};

/// The value of a column in one row, with the name by which it was looked up.
#[derive(Clone, Copy)]
pub struct Column<'a> {
    pub name: &'a str,
    pub value: &'a Value,
}

impl<'a> Column<'a> {
    /// Finds the column `name`, even if its value is null. `name` may be a dotted path; ASCII case and whitespace
    /// around the row's keys are ignored.
    pub fn find_nullable(row: &'a Row, name: &'a str) -> Option<Self> {
        find_value(row, name).map(|value| Self { name, value })
    }

    /// Like [`Self::find_nullable`], but treats null as absent.
    pub fn find_non_null(row: &'a Row, name: &'a str) -> Option<Self> {
        Self::find_nullable(row, name).filter(|column| !column.value.is_null())
    }

    /// Like [`Self::find_non_null`], but also treats a blank string as absent.
    pub fn find_non_blank(row: &'a Row, name: &'a str) -> Option<Self> {
        Self::find_non_null(row, name).filter(|column| !column.is_blank())
    }

    /// Finds the column `mapped_name`, which must exist, or without one the first of `default_names` that exists.
    /// Returns `None` if that column is null: a later default has another meaning, so it is no substitute.
    pub fn find_mapped(row: &'a Row, mapped_name: Option<&'a str>, default_names: &[&'a str]) -> Result<Option<Self>> {
        let column = match mapped_name {
            Some(name) => Some(Self::find_nullable(row, name).ok_or_else(|| DataError::MissingMappedColumn {
                name: name.into(),
                available: list_column_names(row),
            })?),
            None => default_names.iter().find_map(|name| Self::find_nullable(row, name)),
        };
        Ok(column.filter(|column| !column.value.is_null()))
    }

    pub fn is_blank(self) -> bool {
        is_blank_string(self.value)
    }

    /// Returns whether the column is one that holds a complete conversation, including its last assistant message.
    pub fn is_conversation(self) -> bool {
        ["messages", "conversations"].contains(&self.name)
    }

    pub fn ends_with_assistant_message(self) -> bool {
        matches!(self.parse_messages(), Ok(Some(messages)) if messages.last().is_some_and(is_assistant_message))
    }

    pub fn validate_not_blank(self) -> Result<()> {
        if self.is_blank() { Err(DataError::EmptyColumn { name: self.name.into() }) } else { Ok(()) }
    }

    /// Parses a string or an integer.
    pub fn parse_text(self) -> Result<String> {
        match self.value {
            Value::String(text) => Ok(text.clone()),
            Value::Number(number) if !number.is_f64() => Ok(number.to_string()),
            Value::Number(number) => Err(DataError::FloatAsText { name: self.name.into(), value: number.clone() }),
            _ => Err(self.create_type_error("a string")),
        }
    }

    /// Parses a list or an object, which may be a JSON string. An error says that the value must be `expected`.
    pub fn parse_json<T: DeserializeOwned>(self, expected: &'static str) -> Result<T> {
        Ok(parse_embedded_json(self.name, self.value, expected)?)
    }

    /// Parses a list of messages, or returns `None` for raw text.
    pub fn parse_messages(self) -> Result<Option<Vec<Value>>> {
        match self.value {
            Value::Array(messages) => Ok(Some(parse_messages(messages)?)),
            Value::String(text) if self.is_conversation() || is_serialized_message_list(text) => {
                Ok(Some(parse_messages(&self.parse_json::<Vec<Value>>("a list of messages")?)?))
            }
            Value::Object(_) if self.name == "chosen" => Ok(Some(parse_messages(std::slice::from_ref(self.value))?)),
            _ if self.is_conversation() => Err(self.create_type_error("a list of messages")),
            Value::String(_) | Value::Number(_) => Ok(None),
            _ => Err(self.create_type_error("a string or a list of messages")),
        }
    }

    fn create_type_error(self, expected: &'static str) -> DataError {
        DataError::InvalidColumnType { name: self.name.into(), expected }
    }
}

fn find_value<'a>(row: &'a Row, name: &str) -> Option<&'a Value> {
    let find_ignoring_case =
        || row.iter().find(|(key, _)| key.trim().eq_ignore_ascii_case(name)).map(|(_, value)| value);
    let find_nested = || {
        let (parent_name, child_name) = name.split_once('.')?;
        find_value(find_value(row, parent_name)?.as_object()?, child_name)
    };
    row.get(name).or_else(find_ignoring_case).or_else(find_nested)
}

/// Returns whether `text` starts like a list of messages in JSON or Python syntax.
fn is_serialized_message_list(text: &str) -> bool {
    let first_object = text.trim_start().strip_prefix('[').and_then(|items| items.trim_start().strip_prefix('{'));
    let first_key = first_object.and_then(|fields| fields.trim_start().split(['"', '\'']).nth(1));
    matches!(first_key, Some("role" | "content" | "from"))
}
