//! The configs of the two modules that every sublayer contains.

use checkpoint::peft::LinearSpec;
use distributed::ShardDimension;

/// A normalization layer.
#[derive(Clone, Debug, PartialEq)]
pub struct NormConfig {
    /// The module name, to which `.weight` is appended.
    pub name: String,
    /// The number of normalized elements.
    pub size: usize,
    /// The constant that is added to the mean square.
    pub epsilon: f32,
}

/// A linear layer that can take LoRA. Modules that read the same input are fused into one.
#[derive(Clone, Debug, PartialEq)]
pub struct LinearConfig {
    /// The module names and global dimensions.
    pub spec: LinearSpec,
    /// The dimension that tensor parallelism splits.
    pub shard_dimension: ShardDimension,
}
