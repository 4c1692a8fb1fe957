//! The encoded training and evaluation examples of a run.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use common::{BoxError, ContentHasher, ProgressSpan};
use rayon::prelude::*;
use report::{ExampleCounts, SplitCounts};
use serde_json::Value;
use tracing::warn;

use super::column_names::ColumnMapping;
use super::column_selection::{ColumnSelection, ColumnUsage};
use super::error::{DataError, Result, SkipReason};
use super::readers::for_each_row;
use super::row::{Row, SourceLocation};
use super::row_parser::{RowSchema, detect_schema};

/// Rows are buffered as JSON until they reach one of these limits, and are then encoded in parallel.
const MAX_CHUNK_ROWS: usize = 4096;
const MAX_CHUNK_BYTES: usize = 64 << 20;

/// A tokenized example.
pub trait EncodedExample: Send + Sync {
    /// Returns the token count of the example's longest sequence.
    fn max_sequence_length(&self) -> usize;

    /// Adds everything that affects training to `hasher`.
    fn hash_content(&self, hasher: &mut ContentHasher);

    /// Frees the values of the columns that the example holds for a reward.
    fn free_column_values(&mut self) {}
}

/// What receives the columns that the model does not.
#[derive(Clone, Copy, PartialEq)]
pub enum ColumnConsumer {
    /// Nothing does, so they are not read.
    None,
    /// A built-in reward, which uses only the label. The columns are part of the digest, but are not kept in memory.
    BuiltinReward,
    /// A reward function or an environment.
    UserCode,
}

/// The result of encoding a valid row.
pub enum EncodedRow<T> {
    /// The row's example.
    Example(T),
    /// The row is left out of the dataset.
    Skipped(SkipReason),
}

/// The data files of a run.
#[derive(Clone, Copy)]
pub struct DatasetFiles<'a> {
    /// The files, directories and glob patterns of `data.train`.
    pub train: &'a [PathBuf],
    /// The files, directories and glob patterns of `data.eval`.
    pub eval: &'a [PathBuf],
    /// The `[data.columns]` table. Unless it names the prompt, all rows of a file must have the same schema.
    pub columns: &'a ColumnMapping,
    /// What receives the columns that the model does not.
    pub column_consumer: ColumnConsumer,
}

/// The examples of a run, in the order of their files.
pub struct Dataset<T> {
    /// The training examples.
    pub train: Vec<T>,
    /// The evaluation examples.
    pub eval: Vec<T>,
    train_digest: String,
    eval_digest: String,
    example_counts: ExampleCounts,
}

/// The statistics and digests of a dataset, independent of its example type.
pub struct DatasetSummary {
    /// The number of training examples.
    pub train_example_count: usize,
    /// The number of evaluation examples.
    pub eval_example_count: usize,
    /// The token count of the longest sequence of any example.
    pub max_sequence_length: usize,
    /// The digest of the training examples.
    pub train_digest: String,
    /// The digest of the evaluation examples.
    pub eval_digest: String,
    /// The record of skipped examples and unused columns.
    pub example_counts: ExampleCounts,
}

impl<T: EncodedExample> Dataset<T> {
    /// Reads and encodes `files`. `encode_row` receives the formatted location of a row and the row.
    pub fn load<E: Into<BoxError>>(
        files: DatasetFiles,
        encode_row: impl Fn(String, &Row) -> Result<EncodedRow<T>, E> + Sync,
    ) -> Result<Self> {
        let has_reward = files.column_consumer != ColumnConsumer::None;
        let load_split = |paths: &[PathBuf]| -> Result<_> {
            let mut loader = SplitLoader {
                selection: ColumnSelection { mapping: files.columns, has_reward },
                column_consumer: files.column_consumer,
                encode_row: |location: &SourceLocation, row: &Row| {
                    encode_row(location.to_string(), row).map_err(|error| DataError::from_row(location, error))
                },
                examples: Vec::new(),
                hasher: ContentHasher::default(),
                counts: SplitCounts::default(),
                first_skipped_row: None,
            };
            paths.iter().try_for_each(|path| loader.load_path(path))?;
            Ok((loader.examples, loader.hasher.finish_hex(), loader.counts))
        };
        let (train, train_digest, train_counts) = load_split(files.train)?;
        let (eval, eval_digest, eval_counts) = load_split(files.eval)?;
        let example_counts = ExampleCounts { train: train_counts, eval: eval_counts };
        example_counts.describe_skipped_examples().iter().for_each(|description| warn!("{description}"));
        Ok(Self { train, eval, train_digest, eval_digest, example_counts })
    }

    /// Iterates over the training examples and then the evaluation examples.
    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.train.iter().chain(&self.eval)
    }

    /// Returns the counts and digests of the examples.
    pub fn compute_summary(&self) -> DatasetSummary {
        DatasetSummary {
            train_example_count: self.train.len(),
            eval_example_count: self.eval.len(),
            max_sequence_length: self.iter().map(T::max_sequence_length).max().unwrap_or(0),
            train_digest: self.train_digest.clone(),
            eval_digest: self.eval_digest.clone(),
            example_counts: self.example_counts.clone(),
        }
    }
}

/// Accumulates the training examples or the evaluation examples.
struct SplitLoader<'a, T, F> {
    selection: ColumnSelection<'a>,
    column_consumer: ColumnConsumer,
    encode_row: F,
    examples: Vec<T>,
    hasher: ContentHasher,
    counts: SplitCounts,
    /// The first skipped row of the current path.
    first_skipped_row: Option<(SourceLocation, SkipReason)>,
}

impl<T: EncodedExample, F: Fn(&SourceLocation, &Row) -> Result<EncodedRow<T>> + Sync> SplitLoader<'_, T, F> {
    fn load_path(&mut self, path: &Path) -> Result<()> {
        let initial_example_count = self.examples.len();
        let progress = ProgressSpan::new("rows read", None);
        let mut chunk = Vec::new();
        let mut chunk_bytes = 0;
        let mut first_schema = None;
        let read_result = for_each_row(path, self.selection, |location, row| {
            if self.selection.mapping.prompt.is_none() {
                validate_schema(&location, &row, &mut first_schema)?;
            }
            self.record_unused_columns(&row);
            chunk_bytes += row.values().map(estimate_bytes).sum::<usize>();
            chunk.push((location, row));
            if chunk.len() < MAX_CHUNK_ROWS && chunk_bytes < MAX_CHUNK_BYTES {
                return Ok(());
            }
            chunk_bytes = 0;
            progress.advance_by(chunk.len());
            self.encode_chunk(&mut chunk)
        });
        // An error in a buffered row precedes the read error in the file, so it is reported first.
        self.encode_chunk(&mut chunk).and(read_result)?;
        match self.first_skipped_row.take() {
            Some((location, reason)) if self.examples.len() == initial_example_count => {
                Err(DataError::from_row(&location, DataError::AllRowsSkipped(reason)))
            }
            _ => Ok(()),
        }
    }

    fn record_unused_columns(&mut self, row: &Row) {
        for name in row.keys() {
            if !self.counts.unused_columns.contains(name) && self.selection.get_usage(name) == ColumnUsage::Unused {
                self.counts.unused_columns.insert(name.clone());
            }
        }
    }

    fn encode_chunk(&mut self, chunk: &mut Vec<(SourceLocation, Row)>) -> Result<()> {
        let encode_row = &self.encode_row;
        let results: Vec<_> =
            chunk.par_drain(..).map(|(location, row)| (encode_row(&location, &row), location)).collect();
        for (result, location) in results {
            self.counts.total_count += 1;
            match result? {
                EncodedRow::Example(mut example) => {
                    example.hash_content(&mut self.hasher);
                    if self.column_consumer == ColumnConsumer::BuiltinReward {
                        example.free_column_values();
                    }
                    self.examples.push(example);
                }
                EncodedRow::Skipped(reason) => {
                    self.counts.record_skipped_example(reason, &location);
                    self.first_skipped_row.get_or_insert((location, reason));
                }
            }
        }
        Ok(())
    }
}

/// Rejects `row` if its schema differs from `first_schema`, which holds that of the first row of the current file.
fn validate_schema(
    location: &SourceLocation,
    row: &Row,
    first_schema: &mut Option<(Arc<Path>, RowSchema)>,
) -> Result<()> {
    let Some(schema) = detect_schema(row) else { return Ok(()) };
    first_schema.take_if(|(path, _)| !Arc::ptr_eq(path, &location.path));
    let (_, expected) = first_schema.get_or_insert_with(|| (Arc::clone(&location.path), schema));
    if schema.tier != expected.tier {
        let error = DataError::MixedSchemas { column: schema.prompt_column, first_column: expected.prompt_column };
        return Err(DataError::from_row(location, error));
    }
    Ok(())
}

/// Estimates the memory that `value` occupies.
fn estimate_bytes(value: &Value) -> usize {
    size_of::<Value>()
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(estimate_bytes).sum(),
            Value::Object(fields) => fields.values().map(estimate_bytes).sum(),
            _ => 0,
        }
}
