//! The settings of an engine.

use checkpoint::peft::AdapterMetadata;
use distributed::ParallelConfig;
use model::BackwardMode;
use ops::Device;
use serde::{Deserialize, Serialize};

/// What every rank loads.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EngineConfig {
    /// A directory or a Hub id that every rank can read.
    pub model: String,
    /// How the model is sharded.
    pub parallel_config: ParallelConfig,
    /// How weights and activations are quantized. Saved adapters record it.
    pub metadata: AdapterMetadata,
    /// Set for full-weight training.
    pub backward_mode: Option<BackwardMode>,
}

/// Limits on how work is batched. No log-probability depends on them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EngineLimits {
    /// The maximum number of tokens in a forward pass, unless one training sequence is longer. It determines the order
    /// in which gradients are summed, and so their last bits.
    pub max_batch_tokens: usize,
    /// The maximum number of requests that each data-parallel rank runs concurrently.
    pub max_running_requests: usize,
    /// The maximum size of each rank's KV cache. Free memory also limits it.
    pub kv_cache_tokens: Option<usize>,
    /// The number of layers that save their activations for the backward pass; the others are recomputed. By default
    /// it is as many as fit in memory.
    pub saved_layer_count: Option<usize>,
}

impl EngineLimits {
    /// Returns the defaults for the device type `D`.
    pub fn for_device<D: Device>() -> Self {
        Self {
            max_batch_tokens: D::PROFILE.default_batch_tokens,
            max_running_requests: 512,
            kv_cache_tokens: None,
            saved_layer_count: None,
        }
    }

    /// Returns the number of targets whose logits a rank computes at once.
    pub(crate) fn get_logits_chunk_size(self) -> usize {
        self.max_batch_tokens.div_ceil(5).next_multiple_of(32).min(2048)
    }

    /// Returns the largest decode batch. Each running request adds one token to it.
    pub(crate) fn get_max_decode_batch_size(self) -> usize {
        self.max_running_requests.min(self.max_batch_tokens)
    }
}
