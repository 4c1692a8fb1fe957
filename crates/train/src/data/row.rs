//! A row of a data file, and its location.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, Value};

/// One row of a data file, by column name.
pub type Row = Map<String, Value>;

/// The file and the line, or for Parquet and Arrow the row number, at which a row starts.
#[derive(Clone, Debug)]
pub struct SourceLocation {
    pub(super) path: Arc<Path>,
    /// Either "line" or "row".
    pub(super) unit: &'static str,
    /// The number of the line or row, starting at 1.
    pub(super) number: usize,
}

impl SourceLocation {
    pub(super) fn from_line(path: &Path, number: usize) -> Self {
        Self { path: path.into(), unit: "line", number }
    }
}

impl fmt::Display for SourceLocation {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}, {} {}", self.path.display(), self.unit, self.number)
    }
}

/// Returns the names of the non-null columns of `row`.
pub fn list_column_names(row: &Row) -> Vec<String> {
    row.iter().filter(|(_, value)| !value.is_null()).map(|(name, _)| name.clone()).collect()
}
