//! Streams a checkpoint into ModelOpt's NVFP4 layout, merges an adapter into it, or writes its trained weights.
//!
//! Conversions depend only on tensor names, so they work for any model family.

mod error;
mod job;
mod merge;
mod model_files;
mod output_directory;
mod plan;
mod quantization_error;
mod quantize;
mod shard_converter;
mod shard_plan;
mod source;
mod trained;

pub use error::{Error, ExpertShapeError, OutputDirectoryError, Result, SourceError};
pub use job::ShardProgress;
pub use merge::{MergeJob, MergeReport, MergeSettings, MergedFormat, Rounding, UpdateRetention};
pub use plan::QuantizationSettings;
pub use quantization_error::QuantizationErrorStats;
pub use quantize::QuantizationJob;
pub use trained::{Nvfp4Module, TrainedModelWriter, TrainedTensor, write_trained_model};
