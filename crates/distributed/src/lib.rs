//! Parallel configurations, ordered collectives, tensor sharding, and RPC between ranks.

mod collectives;
mod error;
mod heartbeat;
mod launcher_environment;
mod parallel_config;
mod process_group;
mod rendezvous;
mod rpc;
mod sharding;

pub use collectives::{
    Reducible, all_gather_tokens, all_reduce_ordered, all_reduce_tensor_parallel, gather_to_driver,
    reduce_expert_outputs,
};
pub use error::{LauncherError, RendezvousError, RpcError};
pub use launcher_environment::LauncherEnvironment;
pub use parallel_config::{ParallelConfig, ParallelConfigError, ParallelSizes, validate_divisibility};
pub use process_group::ParallelRank;
pub use rpc::{RankContext, RpcChannel};
pub use sharding::{GroupedShape, ShardDimension, ShardedTensorSpec, SliceRegion, TensorSlice};
