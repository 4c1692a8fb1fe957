//! CSV and TSV files with a header, as spreadsheets write them. A value is a string, or null if its cell is empty.

use std::collections::HashSet;
use std::io::{self, BufRead, Cursor, Read};
use std::path::Path;

use csv::{ByteRecord, ReaderBuilder, StringRecord};

use super::OnRow;
use crate::data::error::{DataError, Result};
use crate::data::row::{Row, SourceLocation};

/// An extra last line that detects an unclosed quote: the parser extends such a cell to the end of the input.
const SENTINEL: &str = "\0";
/// The candidate delimiters. Of those that occur equally often in the first line, the last is selected.
const DELIMITERS: [u8; 4] = *b"|\t;,";

pub fn for_each_csv_row(path: &Path, text: Box<dyn BufRead>, on_row: OnRow) -> Result<()> {
    let mut location = SourceLocation::from_line(path, 1);
    let mut text = LineFeedReader { text, line: Cursor::default() };
    // Only complete blank lines are skipped, because the header may start with a tab delimiter.
    while text.load_next_line().map_err(|error| DataError::from_read(&location, error))?
        && text.line.get_ref().trim_ascii().is_empty()
    {
        location.number += 1;
    }
    let first_line = String::from_utf8_lossy(text.line.get_ref()).into_owned();
    // Excel may declare the delimiter in a separate first line.
    if first_line.starts_with("sep=") {
        text.line = Cursor::default();
        location.number += 1;
    }
    let skipped_line_count = location.number - 1;

    let mut reader = ReaderBuilder::new()
        .delimiter(detect_delimiter(&first_line))
        .has_headers(false)
        .flexible(true)
        .from_reader(text.chain(&b"\n"[..]).chain(SENTINEL.as_bytes()));
    let mut header: Option<Vec<String>> = None;
    let mut record = ByteRecord::new();
    while reader.read_byte_record(&mut record).map_err(|error| DataError::from_read(&location, error.into()))? {
        let bytes = record.as_slice();
        let has_sentinel = bytes.ends_with(SENTINEL.as_bytes());
        // The record's own position precedes the empty lines before it, so its first line is derived from its end.
        let line_feed_count = bytes.iter().filter(|&&byte| byte == b'\n').count() + usize::from(!has_sentinel);
        location.number =
            skipped_line_count + (reader.position().line() as usize).saturating_sub(line_feed_count).max(1);
        let cells = StringRecord::from_byte_record(record.clone()).map_err(|_| {
            let bytes = record.iter().collect::<Vec<_>>().join(&b',');
            DataError::from_invalid_utf8(&location, &bytes, str::from_utf8(&bytes).expect_err("a cell is not UTF-8"))
        })?;
        if cells.iter().all(|cell| cell.trim().is_empty()) || cells.as_slice() == SENTINEL {
            continue;
        }
        let add_location = |error: DataError| DataError::from_row(&location, error);
        if has_sentinel {
            return Err(add_location(DataError::UnclosedQuote));
        }
        match &header {
            None => header = Some(parse_header(&cells).map_err(add_location)?),
            Some(header) => on_row(location.clone(), parse_row(header, &cells).map_err(add_location)?)?,
        }
    }
    Ok(())
}

/// Converts CRLF to LF, also inside quoted cells.
struct LineFeedReader {
    text: Box<dyn BufRead>,
    line: Cursor<Vec<u8>>,
}

impl LineFeedReader {
    /// Replaces `line` with the next line of `text`. Returns `false` at the end of `text`.
    fn load_next_line(&mut self) -> io::Result<bool> {
        self.line.set_position(0);
        let line = self.line.get_mut();
        line.clear();
        self.text.read_until(b'\n', line)?;
        if line.ends_with(b"\r\n") {
            line.remove(line.len() - 2);
        }
        Ok(!line.is_empty())
    }
}

impl Read for LineFeedReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.line.fill_buf()?.is_empty() {
            self.load_next_line()?;
        }
        self.line.read(buffer)
    }
}

/// Returns the delimiter that occurs most often outside of quotes in `first_line`.
fn detect_delimiter(first_line: &str) -> u8 {
    let unquoted_text: String = first_line.split('"').step_by(2).collect();
    let count_occurrences = |delimiter: &u8| unquoted_text.bytes().filter(|byte| byte == delimiter).count();
    DELIMITERS.into_iter().max_by_key(count_occurrences).expect("DELIMITERS is not empty")
}

fn parse_header(cells: &StringRecord) -> Result<Vec<String>> {
    if cells.len() != 1 && cells.iter().skip(1).all(|name| name.starts_with(' ')) {
        return Err(DataError::SpacesAfterDelimiters);
    }
    let names: Vec<String> = cells.iter().map(|name| name.trim().to_owned()).collect();
    let mut seen_names = HashSet::new();
    match names.iter().find(|name| !name.is_empty() && !seen_names.insert(*name)) {
        Some(name) => Err(DataError::DuplicateColumn { name: name.clone() }),
        None => Ok(names),
    }
}

/// Pairs `cells` with `header`. Columns without a name, such as the index that pandas writes, are omitted.
fn parse_row(header: &[String], cells: &StringRecord) -> Result<Row> {
    let column_count = header.iter().rposition(|name| !name.is_empty()).map_or(0, |index| index + 1);
    if cells.len() < column_count || !cells.iter().skip(column_count).all(str::is_empty) {
        return Err(DataError::CellCountMismatch { cell_count: cells.len(), header: header[..column_count].to_vec() });
    }
    let named_cells = header.iter().zip(cells).filter(|(name, _)| !name.is_empty());
    Ok(named_cells.map(|(name, cell)| (name.clone(), Some(cell).filter(|cell| !cell.is_empty()).into())).collect())
}
