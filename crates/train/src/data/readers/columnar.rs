//! Parquet and Arrow IPC files. Only the columns in use are decoded.

use std::fs::File;
use std::io::{BufReader, Seek};
use std::path::Path;

use arrow_array::{RecordBatch, RecordBatchReader};
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_schema::{ArrowError, Schema};
use common::FileError;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use super::OnRow;
use super::arrow_values::convert_value;
use crate::data::column_selection::{ColumnSelection, ColumnUsage, UNUSED_VALUE};
use crate::data::error::{DataError, Result};
use crate::data::row::{Row, SourceLocation};

/// The number of Parquet rows that are decoded together. It is small because a row can have megabytes.
const PARQUET_BATCH_SIZE: usize = 64;

pub fn for_each_parquet_row(path: &Path, file: File, selection: ColumnSelection, on_row: OnRow) -> Result<()> {
    let to_file_error = |error| FileError::from_content(path, error);
    let builder = ParquetRecordBatchReaderBuilder::try_new(file).map_err(to_file_error)?;
    let schema = builder.schema().clone();
    let projection = ProjectionMask::roots(builder.parquet_schema(), list_used_indices(&schema, selection));
    let batches = builder.with_projection(projection).with_batch_size(PARQUET_BATCH_SIZE).build();
    for_each_batch_row(path, &schema, batches.map_err(to_file_error)?, selection, on_row)
}

pub fn for_each_arrow_file_row(path: &Path, file: &File, selection: ColumnSelection, on_row: OnRow) -> Result<()> {
    for_each_ipc_row(path, file, FileReader::try_new, selection, on_row)
}

pub fn for_each_arrow_stream_row(path: &Path, file: &File, selection: ColumnSelection, on_row: OnRow) -> Result<()> {
    for_each_ipc_row(path, file, StreamReader::try_new, selection, on_row)
}

/// Calls `create_reader` twice: without a projection to get the schema, and then with the indices of the used columns.
fn for_each_ipc_row<'f, R: RecordBatchReader>(
    path: &Path,
    mut file: &'f File,
    create_reader: impl Fn(BufReader<&'f File>, Option<Vec<usize>>) -> Result<R, ArrowError>,
    selection: ColumnSelection,
    on_row: OnRow,
) -> Result<()> {
    let mut open_reader = |projection| {
        file.rewind().map_err(|error| FileError::from_io(path, error))?;
        create_reader(BufReader::new(file), projection).map_err(|error| FileError::from_content(path, error))
    };
    let schema = open_reader(None)?.schema();
    for_each_batch_row(path, &schema, open_reader(Some(list_used_indices(&schema, selection)))?, selection, on_row)
}

fn list_used_indices(schema: &Schema, selection: ColumnSelection) -> Vec<usize> {
    let is_used = |index: &usize| {
        matches!(selection.get_usage(schema.field(*index).name()), ColumnUsage::ModelInput | ColumnUsage::RewardInput)
    };
    (0..schema.fields().len()).filter(is_used).collect()
}

/// `schema` has all columns of the file, and `batches` have the used ones.
fn for_each_batch_row(
    path: &Path,
    schema: &Schema,
    batches: impl Iterator<Item = Result<RecordBatch, ArrowError>>,
    selection: ColumnSelection,
    on_row: OnRow,
) -> Result<()> {
    let usages: Vec<ColumnUsage> = schema.fields().iter().map(|field| selection.get_usage(field.name())).collect();
    let convert_row = |batch: &RecordBatch, index: usize| {
        let mut arrays = batch.columns().iter();
        let mut row = Row::new();
        for (field, &usage) in schema.fields().iter().zip(&usages) {
            let value = match usage {
                ColumnUsage::Ignored => continue,
                ColumnUsage::Unused => UNUSED_VALUE,
                ColumnUsage::ModelInput | ColumnUsage::RewardInput => {
                    let array = arrays.next().expect("a batch has an array for each used column");
                    convert_value(field, array, index, usage == ColumnUsage::ModelInput)
                        .map_err(|source| DataError::UnreadableValue { name: field.name().clone(), source })?
                }
            };
            row.insert(field.name().clone(), value);
        }
        Ok::<_, DataError>(row)
    };
    let mut location = SourceLocation { path: path.into(), unit: "row", number: 1 };
    for batch in batches {
        let batch = batch.map_err(|error| DataError::from_row(&location, error))?;
        for index in 0..batch.num_rows() {
            let row = convert_row(&batch, index).map_err(|error| DataError::from_row(&location, error))?;
            on_row(location.clone(), row)?;
            location.number += 1;
        }
    }
    Ok(())
}
