//! Readers of JSONL, JSON, CSV, Parquet and Arrow files, and of directories and glob patterns of such files.

mod arrow_values;
mod columnar;
mod csv;
mod dispatch;
mod file_format;
mod json;
mod path_expansion;

pub use dispatch::{for_each_row, read_rows};

use super::error::Result;
use super::row::{Row, SourceLocation};

/// The callback that receives each row of a file.
type OnRow<'a> = &'a mut dyn FnMut(SourceLocation, Row) -> Result<()>;
