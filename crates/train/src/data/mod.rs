//! From data files to token ids: file formats, dataset schemas and the order of examples.

mod column;
mod column_names;
mod column_selection;
mod dataset;
mod error;
mod example;
mod input_columns;
mod preference;
mod readers;
mod row;
mod row_encoder;
mod row_parser;
mod shuffled_index_sampler;
mod token_columns;

pub use column_names::ColumnMapping;
pub use dataset::{ColumnConsumer, Dataset, DatasetFiles, DatasetSummary, EncodedExample, EncodedRow};
pub use error::{DataError, SkipReason};
pub use example::{EpisodeExample, Prompt, PromptExample, SftExample};
pub use readers::read_rows;
pub use row::{Row, SourceLocation};
pub use row_encoder::RowEncoder;
pub use row_parser::RowParser;
pub use shuffled_index_sampler::ShuffledIndexSampler;
