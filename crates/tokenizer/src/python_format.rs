//! Writes template values as Python's `json.dumps` and `str` do.

use std::fmt::Write;

use minijinja::value::{Serde, ValueKind};
use minijinja::{Error, ErrorKind, Value};

/// Bounds the recursion into a value, which a template can nest without limit.
const MAX_DEPTH: usize = 256;
/// Bounds the text of one value, which indentation and separators multiply.
const MAX_OUTPUT_BYTES: usize = 64 << 20;

/// The keyword arguments of `json.dumps`.
#[derive(Default)]
pub struct JsonOptions {
    pub ensure_ascii: bool,
    pub indent: Option<String>,
    /// The item separator and the key separator.
    pub separators: Option<(String, String)>,
    pub sort_keys: bool,
}

/// Returns `json.dumps(value, **options)`.
pub fn format_json(value: &Value, options: &JsonOptions) -> Result<String, Error> {
    let mut writer = ValueWriter { output: String::new(), options, is_json: true };
    writer.write_value(value, 0)?;
    Ok(writer.output)
}

/// Returns `json.dumps(value, ensure_ascii=False)`.
pub fn serialize_json(value: &serde_json::Value) -> Result<String, Error> {
    format_json(&Serde(value).into(), &JsonOptions::default())
}

/// Returns `str(value)`.
pub fn format_text(value: &Value) -> Result<String, Error> {
    if !matches!(value.kind(), ValueKind::Number | ValueKind::Seq | ValueKind::Map) || value.is_tuple() {
        return Ok(value.to_string());
    }
    let mut writer = ValueWriter { output: String::new(), options: &JsonOptions::default(), is_json: false };
    writer.write_value(value, 0)?;
    Ok(writer.output)
}

pub fn create_error(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

struct ValueWriter<'a> {
    output: String,
    options: &'a JsonOptions,
    /// Selects JSON's literals instead of Python's.
    is_json: bool,
}

impl ValueWriter<'_> {
    fn write_value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(create_error(format!("a value is nested more than {MAX_DEPTH} levels deep")));
        }
        match value.kind() {
            ValueKind::Number if !value.is_integer() => self.output += &format_float(value.clone().try_into()?),
            ValueKind::Seq | ValueKind::Iterable => self.write_container(value, ['[', ']'], depth)?,
            ValueKind::Map => self.write_container(value, ['{', '}'], depth)?,
            ValueKind::Number => write!(self.output, "{value}")?,
            _ if !self.is_json => write!(self.output, "{value:?}")?,
            ValueKind::None => self.output += "null",
            ValueKind::Bool => write!(self.output, "{}", value.is_true())?,
            ValueKind::String => self.write_json_string(value.as_str().unwrap_or_default())?,
            kind => return Err(create_error(format!("tojson cannot serialize a value of type {kind}"))),
        }
        Ok(())
    }

    fn write_container(&mut self, container: &Value, brackets: [char; 2], depth: usize) -> Result<(), Error> {
        let options = self.options;
        let (item_separator, key_separator) = match &options.separators {
            Some((item_separator, key_separator)) => (item_separator.as_str(), key_separator.as_str()),
            None => (if options.indent.is_some() { "," } else { ", " }, ": "),
        };
        let is_map = container.kind() == ValueKind::Map;
        let mut items: Vec<Value> = container.try_iter()?.collect();
        if is_map && options.sort_keys {
            items.sort();
        }
        self.output.push(brackets[0]);
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.append_text(item_separator)?;
            }
            self.write_indent(depth + 1)?;
            if is_map {
                match self.is_json && item.kind() != ValueKind::String {
                    true => self.write_json_string(&format_json(item, &JsonOptions::default())?)?,
                    false => self.write_value(item, depth + 1)?,
                }
                self.append_text(key_separator)?;
                self.write_value(&container.get_item(item)?, depth + 1)?;
            } else {
                self.write_value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.write_indent(depth)?;
        }
        self.output.push(brackets[1]);
        Ok(())
    }

    fn write_indent(&mut self, depth: usize) -> Result<(), Error> {
        let Some(indent) = &self.options.indent else { return Ok(()) };
        self.output.push('\n');
        (0..depth).try_for_each(|_| self.append_text(indent))
    }

    fn write_json_string(&mut self, text: &str) -> Result<(), Error> {
        let literal = serde_json::to_string(text).map_err(create_error)?;
        if !self.options.ensure_ascii {
            return self.append_text(&literal);
        }
        for code_unit in literal.encode_utf16() {
            match u8::try_from(code_unit) {
                Ok(byte @ ..0x7f) => self.output.push(byte.into()),
                _ => write!(self.output, "\\u{code_unit:04x}")?,
            }
        }
        Ok(())
    }

    fn append_text(&mut self, text: &str) -> Result<(), Error> {
        if self.output.len() + text.len() > MAX_OUTPUT_BYTES {
            return Err(create_error(format!("the text of a value exceeds {MAX_OUTPUT_BYTES} bytes")));
        }
        self.output += text;
        Ok(())
    }
}

/// Returns `repr(number)`. Rust's `Debug` switches to an exponent at the same magnitudes, but writes no sign or padding.
fn format_float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').map(|(mantissa, exponent)| (mantissa, exponent.parse::<i32>())) {
        Some((mantissa, Ok(exponent))) => format!("{mantissa}e{exponent:+03}"),
        _ => text,
    }
}
