//! Parses the JSONL files of a run that may still be appending to them.

use std::path::Path;

use serde::Deserialize;

use crate::error::{Error, Result};

/// A parsed line with its original bytes.
pub struct JsonLine<'a, T> {
    pub value: T,
    pub bytes: &'a [u8],
}

/// Parses `content`, which was read from `path`. It skips blank lines and an incomplete last line.
pub fn parse_json_lines<'a, T: Deserialize<'a>>(path: &Path, content: &'a [u8]) -> Result<Vec<JsonLine<'a, T>>> {
    let content = content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(content);
    let mut lines = Vec::new();
    for (bytes, line_number) in content.split_inclusive(|&byte| byte == b'\n').zip(1..) {
        match serde_json::from_slice(bytes) {
            Ok(value) => lines.push(JsonLine { value, bytes }),
            Err(error) if bytes.trim_ascii().is_empty() || (error.is_eof() && !bytes.ends_with(b"\n")) => {}
            Err(parse_error) => return Err(Error::InvalidJsonLine { path: path.to_owned(), line_number, parse_error }),
        }
    }
    Ok(lines)
}
