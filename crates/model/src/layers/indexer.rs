//! The DSA indexer, which selects the keys of latent attention. No gradient flows into or through it.

use std::sync::Arc;

use distributed::{ShardedTensorSpec, TensorSlice};
use ops::{Device, Gemm, IndexerConfig, IndexerInputs, Matrix, Result, RmsNorm, Tensor, bf16};

use super::context::ForwardContext;
use crate::config::IndexerLayerConfig;
use crate::loader::{WeightLoader, WeightRole, WeightSpec};

/// The KV slots that each token attends to. Later layers without an indexer share them.
pub(crate) type TopkKeys<D> = Arc<Tensor<D, u32>>;

/// An indexer, which every rank holds in full.
pub(crate) struct Indexer<D: Device> {
    selection: IndexerConfig,
    query_weights: Matrix<D>,
    /// The rows of the key, followed by one row for the weight of each head.
    key_and_head_weights: Matrix<D>,
    key_norm: RmsNorm<D>,
    key_norm_bias: Tensor<D, f32>,
}

impl<D: Device> Indexer<D> {
    pub fn load(
        loader: &mut WeightLoader<D>,
        config: &IndexerLayerConfig,
        q_lora_rank: usize,
    ) -> crate::error::Result<Self> {
        let head_count = config.selection.head_count;
        let hidden_size = loader.config.hidden_size;
        let query_size = head_count * IndexerConfig::HEAD_DIM;
        let query_spec =
            WeightSpec::new_replicated(WeightRole::Other, &config.query_weight_name, query_size, q_lora_rank);
        let fused_tensor = ShardedTensorSpec::new_replicated(vec![
            TensorSlice::from_matrix(config.key_weight_name.clone(), IndexerConfig::HEAD_DIM, hidden_size),
            TensorSlice::from_matrix(config.head_weight_name.clone(), head_count, hidden_size),
        ]);
        Ok(Self {
            selection: config.selection,
            query_weights: loader.load_frozen_matrix(&query_spec)?,
            key_and_head_weights: loader
                .load_frozen_matrix(&WeightSpec { tensor: fused_tensor, role: WeightRole::Other })?,
            key_norm: loader.load_frozen_norm(&config.key_norm)?,
            key_norm_bias: loader.load_frozen_bias(&format!("{}.bias", config.key_norm.name), config.key_norm.size)?,
        })
    }

    /// Writes the indexer's keys to `kv_cache`, and selects the top-k keys of each token.
    pub fn select_topk_keys(
        &self,
        context: &ForwardContext<D>,
        hidden_states: &Tensor<D, bf16>,
        query_latent: &Tensor<D, bf16>,
        inverse_frequencies: &Tensor<D, f32>,
        kv_cache: &mut Tensor<D, bf16>,
    ) -> Result<TopkKeys<D>> {
        let device = context.device;
        let inputs = IndexerInputs {
            config: self.selection,
            queries: device.run_gemm(Gemm::new_forward(query_latent, &self.query_weights))?,
            keys_and_weights: &device.run_gemm_f32(hidden_states, &self.key_and_head_weights)?,
            key_norm: &self.key_norm,
            key_norm_bias: &self.key_norm_bias,
            inverse_frequencies,
        };
        device.select_topk_keys(inputs, context.metadata, context.page_table, kv_cache).map(Arc::new)
    }
}
