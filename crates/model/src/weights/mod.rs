//! The base model's weights on a device, and the f32 parameters that the optimizer updates.

mod model_weight;
mod parameter;
mod shard_reader;
mod store;

pub(crate) use model_weight::ModelWeight;
pub use parameter::{Parameter, ParameterPart};
pub(crate) use shard_reader::{get_read_chunk_size, mark_remote_groups_as_read, read_local_values, read_slice_rows};
pub use store::{BackwardMode, WeightSnapshot};
pub(crate) use store::{WeightId, WeightStore};
