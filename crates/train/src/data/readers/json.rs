//! JSON files: a sequence of objects, or one array of objects. Only one row is in memory at a time.

use std::io::BufRead;
use std::path::Path;

use super::OnRow;
use crate::data::error::{DataError, Result};
use crate::data::row::{Row, SourceLocation};

/// What Python's `json.dumps` writes for non-finite floats. They are read as null, as in Parquet files.
const NON_FINITE_LITERALS: [&[u8]; 3] = [b"NaN", b"-Infinity", b"Infinity"];
/// Concatenated files have byte order marks between their rows.
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub fn for_each_json_row(path: &Path, text: Box<dyn BufRead>, on_row: OnRow) -> Result<()> {
    let mut scanner = JsonScanner { text, location: SourceLocation::from_line(path, 1) };
    let is_array = scanner.consume_token(b'[')?;
    let mut object_bytes = Vec::new();
    while scanner.peek_token()? == Some(b'{') {
        let location = scanner.location.clone();
        scanner.read_object(&mut object_bytes)?;
        let row = parse_row(&object_bytes, &location)?;
        on_row(location, row)?;
        scanner.consume_token(b',')?;
    }
    let is_closed = is_array && scanner.consume_token(b']')?;
    let error = match scanner.peek_token()? {
        None if is_array && !is_closed => DataError::TruncatedArray,
        None => return Ok(()),
        Some(_) if is_closed => DataError::TextAfterArray,
        Some(_) => DataError::RowIsNotObject,
    };
    Err(DataError::from_row(&scanner.location, error))
}

fn parse_row(bytes: &[u8], location: &SourceLocation) -> Result<Row> {
    let text = str::from_utf8(bytes).map_err(|error| DataError::from_invalid_utf8(location, bytes, error))?;
    serde_json::from_str(text).map_err(|error| {
        // The position of `error` is relative to the row.
        let message = error.to_string();
        let reason = message.rsplit_once(" at line ").map_or(&*message, |(reason, _)| reason).to_owned();
        let line = location.number + error.line() - 1;
        DataError::from_row(location, DataError::InvalidJson { reason, line, column: error.column() })
    })
}

/// Splits a stream into objects, and counts its lines.
struct JsonScanner {
    text: Box<dyn BufRead>,
    /// The line of the next byte.
    location: SourceLocation,
}

impl JsonScanner {
    /// Consumes whitespace, and returns the next byte without consuming it.
    fn peek_token(&mut self) -> Result<Option<u8>> {
        loop {
            let buffer = self.text.fill_buf().map_err(|error| DataError::from_read(&self.location, error))?;
            match buffer.first().copied() {
                Some(byte) if byte.is_ascii_whitespace() || BYTE_ORDER_MARK.contains(&byte) => {
                    self.location.number += usize::from(byte == b'\n');
                    self.text.consume(1);
                }
                byte => return Ok(byte),
            }
        }
    }

    /// Consumes the next token if it is `expected`, and returns whether it was.
    fn consume_token(&mut self, expected: u8) -> Result<bool> {
        let is_match = self.peek_token()? == Some(expected);
        self.text.consume(is_match.into());
        Ok(is_match)
    }

    /// Replaces `bytes` with the object that starts at the next byte, or with as much of it as shows a syntax error.
    fn read_object(&mut self, bytes: &mut Vec<u8>) -> Result<()> {
        bytes.clear();
        let mut depth = 0;
        let mut is_in_string = false;
        let mut is_escaped = false;
        let mut is_complete = false;
        while !is_complete {
            let buffer = self.text.fill_buf().map_err(|error| DataError::from_read(&self.location, error))?;
            is_complete = buffer.is_empty();
            let mut remaining = buffer;
            while !is_complete && !remaining.is_empty() {
                if is_in_string && !is_escaped {
                    let length = remaining.iter().position(|byte| matches!(byte, b'"' | b'\\' | b'\n'));
                    let (literal_bytes, suffix) = remaining.split_at(length.unwrap_or(remaining.len()));
                    bytes.extend_from_slice(literal_bytes);
                    remaining = suffix;
                }
                let Some(&byte) = remaining.split_off_first() else { break };
                bytes.push(byte);
                match byte {
                    b'\n' if is_in_string => is_complete = true,
                    b'\n' => self.location.number += 1,
                    _ if is_escaped => is_escaped = false,
                    b'\\' => is_escaped = is_in_string,
                    b'"' => is_in_string = !is_in_string,
                    b'{' => depth += 1,
                    b'}' => {
                        depth -= 1;
                        is_complete = depth == 0;
                    }
                    b'N' | b'y' => replace_non_finite_suffix(bytes),
                    _ => {}
                }
            }
            let consumed_count = buffer.len() - remaining.len();
            self.text.consume(consumed_count);
        }
        Ok(())
    }
}

fn replace_non_finite_suffix(bytes: &mut Vec<u8>) {
    if let Some(literal) = NON_FINITE_LITERALS.iter().find(|literal| bytes.ends_with(literal)) {
        bytes.truncate(bytes.len() - literal.len());
        bytes.extend_from_slice(b"null");
    }
}
