//! [`ops::BatchOps`]: batch metadata on the device, and the partition of attention into tasks.

mod backward_plan;
mod decode_plan;
mod metadata;
mod query_blocks;
mod tile_sizes;
mod upload;

pub(crate) use backward_plan::{BackwardPlan, get_backward_warp_count};
pub(crate) use decode_plan::{DecodeCapacity, DecodePlan, DecodeTask};
pub(crate) use metadata::{AttentionSchedule, BatchMetadata};
pub(crate) use tile_sizes::{SPLIT_KEYS, TILE_KEYS, WARP_ROWS};
pub(crate) use upload::list_programs;
