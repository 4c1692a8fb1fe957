//! Grouped-query attention, from the output of the QKV projection to the input of the output projection.

use ops::{AttentionInputs, AttentionOutput, Device, GqaConfig, QkNormGradients, QkNorms, Result, Rope, Tensor, bf16};

use super::context::ForwardContext;
use crate::cache_spec::CacheSpec;
use crate::config::GqaLayerConfig;
use crate::loader::WeightLoader;
use crate::weights::WeightId;

pub(crate) struct Gqa<D: Device> {
    /// The heads of this rank.
    pub local_heads: GqaConfig,
    inverse_frequencies: Tensor<D, f32>,
    qk_norms: Option<QkNormIds>,
}

#[derive(Clone, Copy)]
struct QkNormIds {
    query: WeightId,
    key: WeightId,
}

/// What the backward pass needs besides the attention output and the KV cache.
pub(crate) struct GqaActivations<D: Device> {
    queries: Tensor<D, bf16>,
    logsumexp: Tensor<D, f32>,
}

impl<D: Device> Gqa<D> {
    pub fn load(loader: &mut WeightLoader<D>, config: &GqaLayerConfig) -> crate::error::Result<Self> {
        let tp_size = loader.rank.config.tp_size;
        let local_heads = GqaConfig {
            query_head_count: config.heads.query_head_count / tp_size,
            kv_head_count: config.heads.kv_head_count / tp_size,
            ..config.heads
        };
        let qk_norms = match &config.qk_norms {
            Some(norms) => {
                Some(QkNormIds { query: loader.load_norm(&norms.query)?, key: loader.load_norm(&norms.key)? })
            }
            None => None,
        };
        Ok(Self { local_heads, inverse_frequencies: loader.upload_inverse_frequencies(config.rope)?, qk_norms })
    }

    pub fn get_cache_spec(&self) -> CacheSpec {
        CacheSpec::Paged { elements_per_token: self.local_heads.kv_width() }
    }

    pub fn run_forward(
        &self,
        context: &ForwardContext<D>,
        qkv: &Tensor<D, bf16>,
        kv_cache: &mut Tensor<D, bf16>,
    ) -> Result<(Tensor<D, bf16>, GqaActivations<D>)> {
        let device = context.device;
        let queries = device.apply_rope_and_store_kv(qkv, &self.build_rope(context), context.metadata, kv_cache)?;
        let AttentionOutput { output, logsumexp } =
            device.attention_forward(self.build_inputs(context, &queries, kv_cache))?;
        Ok((output, GqaActivations { queries, logsumexp }))
    }

    /// Returns the gradient of `qkv`, given the gradient of `output`.
    pub fn run_backward(
        &self,
        context: &ForwardContext<D>,
        output_gradient: Tensor<D, bf16>,
        output: Tensor<D, bf16>,
        qkv: &Tensor<D, bf16>,
        GqaActivations { queries, logsumexp }: GqaActivations<D>,
        kv_cache: &Tensor<D, bf16>,
    ) -> Result<Tensor<D, bf16>> {
        let ForwardContext { device, metadata, .. } = *context;
        let rope = self.build_rope(context);
        let forward_output = AttentionOutput { output, logsumexp };
        let inputs = self.build_inputs(context, &queries, kv_cache);
        let mut gradient = device.attention_backward(&output_gradient, &forward_output, inputs)?;
        if let Some(norms) = self.qk_norms {
            context.weights.accumulate_gradients(device, [norms.query, norms.key], |[query, key]| {
                device.accumulate_qk_norm_gradients(QkNormGradients { query, key }, &gradient, qkv, &rope, metadata)
            })?;
        }
        device.apply_rope_backward(&mut gradient, qkv, &rope, metadata)?;
        Ok(gradient)
    }

    fn build_rope<'a>(&'a self, context: &ForwardContext<'a, D>) -> Rope<'a, D> {
        let weights = context.weights;
        let qk_norms =
            self.qk_norms.map(|ids| QkNorms { query: weights.get_norm(ids.query), key: weights.get_norm(ids.key) });
        Rope { config: self.local_heads, inverse_frequencies: &self.inverse_frequencies, qk_norms }
    }

    fn build_inputs<'a>(
        &self,
        context: &ForwardContext<'a, D>,
        queries: &'a Tensor<D, bf16>,
        kv_cache: &'a Tensor<D, bf16>,
    ) -> AttentionInputs<'a, D> {
        let ForwardContext { metadata, page_table, .. } = *context;
        AttentionInputs { config: self.local_heads, queries, kv_cache, metadata, page_table }
    }
}
