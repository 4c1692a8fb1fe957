//! Reads the rows of a data path with the reader of each file's format.

use std::path::Path;

use common::BoxError;

use super::columnar::{for_each_arrow_file_row, for_each_arrow_stream_row, for_each_parquet_row};
use super::csv::for_each_csv_row;
use super::file_format::{DataFile, open_data_file};
use super::json::for_each_json_row;
use super::path_expansion::expand_data_path;
use crate::data::column_names::ColumnMapping;
use crate::data::column_selection::ColumnSelection;
use crate::data::error::{DataError, Result};
use crate::data::row::{Row, SourceLocation};

/// Reads the file, directory or glob pattern `path`, and applies `convert_row` to each row. An error names the location
/// of its row.
pub fn read_rows<T, E: Into<BoxError>>(
    path: &Path,
    mut convert_row: impl FnMut(Row) -> Result<T, E>,
) -> Result<Vec<T>> {
    let mut rows = Vec::new();
    let selection = ColumnSelection { mapping: &ColumnMapping::default(), has_reward: false };
    for_each_row(path, selection, |location, row| {
        rows.push(convert_row(row).map_err(|error| DataError::from_row(&location, error))?);
        Ok(())
    })?;
    Ok(rows)
}

/// Calls `on_row` with each row of the file, directory or glob pattern `path`, in order.
pub fn for_each_row(
    path: &Path,
    selection: ColumnSelection,
    mut on_row: impl FnMut(SourceLocation, Row) -> Result<()>,
) -> Result<()> {
    let mut is_empty = true;
    let mut on_row = |location, row| {
        is_empty = false;
        on_row(location, row)
    };
    for path in &expand_data_path(path)? {
        match open_data_file(path)? {
            DataFile::Parquet(file) => for_each_parquet_row(path, file, selection, &mut on_row)?,
            DataFile::ArrowFile(file) => for_each_arrow_file_row(path, &file, selection, &mut on_row)?,
            DataFile::ArrowStream(file) => for_each_arrow_stream_row(path, &file, selection, &mut on_row)?,
            DataFile::Csv(text) => {
                for_each_csv_row(path, text, &mut |location, row| on_row(location, selection.filter_row(row)))?
            }
            DataFile::Json(text) => {
                for_each_json_row(path, text, &mut |location, row| on_row(location, selection.filter_row(row)))?
            }
        }
    }
    if is_empty { Err(DataError::EmptyFile { path: path.to_owned() }) } else { Ok(()) }
}
