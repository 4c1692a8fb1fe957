//! Multi-head latent attention, from the output of the latent projection to the input of the output projection.
//!
//! Sampling and training both use the absorbed form, which never expands keys or values: each head's key rows of
//! `kv_b_proj` are applied to its query, and its value rows to its attention output.

use std::ops::Range;

use distributed::{ShardDimension, ShardedTensorSpec, TensorSlice};
use ops::{
    AttentionOutput, Device, Gemm, IndexerConfig, LatentNorms, MlaConfig, MlaGradients, MlaInputs, MlaRope,
    NopeRopePair, Result, Routing, Tensor, bf16,
};

use super::context::ForwardContext;
use super::indexer::{Indexer, TopkKeys};
use super::linear::{Linear, LinearActivations, LinearOutput};
use crate::cache_spec::CacheSpec;
use crate::config::MlaLayerConfig;
use crate::loader::{WeightLoader, WeightRole, WeightSpec};
use crate::lora::LoraAdapter;
use crate::weights::WeightId;

pub(crate) struct Mla<D: Device> {
    q_a_norm: WeightId,
    kv_a_norm: WeightId,
    /// Its config has the heads of this rank.
    rope: MlaRope<D>,
    pub q_b_proj: Linear,
    /// The key rows of `kv_b_proj`, with one group per head.
    key_up_proj: Linear,
    /// The value rows of `kv_b_proj`, with one group per head.
    value_up_proj: Linear,
    indexer: Option<Indexer<D>>,
}

/// What the backward pass needs besides the KV cache.
pub(crate) struct MlaActivations<D: Device> {
    pub topk_keys: TopkKeys<D>,
    query_latent: Tensor<D, bf16>,
    q_b_lora_a_output: Option<Tensor<D, bf16>>,
    head_routing: Routing<D>,
    /// The non-RoPE part of the queries before absorption, if `key_up_proj` trains.
    nope_queries: Option<Tensor<D, bf16>>,
    absorbed_queries: NopeRopePair<D>,
    attention_output: AttentionOutput<D>,
}

impl<D: Device> Mla<D> {
    pub fn load(loader: &mut WeightLoader<D>, config: &MlaLayerConfig) -> crate::error::Result<Self> {
        let heads = config.heads;
        let local_heads = MlaConfig { head_count: heads.head_count / loader.rank.config.tp_size, ..heads };
        let key_rows = 0..heads.qk_nope_head_dim;
        let value_rows = key_rows.end..key_rows.end + heads.v_head_dim;
        Ok(Self {
            q_a_norm: loader.load_norm(&config.q_a_norm)?,
            kv_a_norm: loader.load_norm(&config.kv_a_norm)?,
            rope: MlaRope { config: local_heads, inverse_frequencies: loader.upload_inverse_frequencies(config.rope)? },
            q_b_proj: Linear::load(loader, &config.q_b_proj)?,
            key_up_proj: Linear::from_weight(loader.load_matrix(build_per_head_spec(config, key_rows))?),
            value_up_proj: Linear::from_weight(loader.load_matrix(build_per_head_spec(config, value_rows))?),
            indexer: config
                .indexer
                .as_ref()
                .map(|indexer| Indexer::load(loader, indexer, heads.q_lora_rank))
                .transpose()?,
        })
    }

    /// Returns the cache spec. A slot holds the key that all heads share, and then the indexer's key if there is one.
    pub fn get_cache_spec(&self) -> CacheSpec {
        let indexer_width = if self.has_indexer() { IndexerConfig::HEAD_DIM } else { 0 };
        CacheSpec::Paged { elements_per_token: self.rope.config.key_width() + indexer_width }
    }

    pub fn has_indexer(&self) -> bool {
        self.indexer.is_some()
    }

    /// Attends to `topk_keys`, or to the keys that the indexer selects if that is `None`.
    pub fn run_forward(
        &self,
        context: &ForwardContext<D>,
        adapter: &LoraAdapter<D>,
        hidden_states: &Tensor<D, bf16>,
        latents: &Tensor<D, bf16>,
        topk_keys: Option<TopkKeys<D>>,
        kv_cache: &mut Tensor<D, bf16>,
    ) -> Result<(Tensor<D, bf16>, MlaActivations<D>)> {
        let ForwardContext { device, metadata, .. } = *context;
        let config = self.rope.config;
        let token_count = hidden_states.row_count();
        let query_latent =
            device.split_latents_and_store_kv(latents, self.get_norms(context), &self.rope, metadata, kv_cache)?;
        let topk_keys = match topk_keys {
            Some(topk_keys) => topk_keys,
            None => {
                let indexer = self.indexer.as_ref().expect("a layer without an indexer follows one with top-k keys");
                indexer.select_topk_keys(
                    context,
                    hidden_states,
                    &query_latent,
                    &self.rope.inverse_frequencies,
                    kv_cache,
                )?
            }
        };
        let head_routing = device.route_by_head(token_count, config.head_count)?;
        let routing = Some(&head_routing);

        let LinearOutput { output: queries, lora_a_output: q_b_lora_a_output } =
            self.q_b_proj.run_forward(context, adapter, &query_latent, None)?;
        let NopeRopePair { nope: nope_queries, rope } = device.split_queries(&queries, &self.rope, metadata)?;
        drop(queries);
        // Absorption multiplies by the key rows without transposing them, which is the layout of a backward GEMM.
        let absorption = Gemm { routing, ..Gemm::new_backward(&nope_queries, self.key_up_proj.get_matrix(context)) };
        let absorbed_queries = NopeRopePair { nope: device.run_gemm(absorption)?, rope };
        let nope_queries = self.key_up_proj.requires_saved_input(context, adapter).then_some(nope_queries);

        let inputs = MlaInputs { config, queries: &absorbed_queries, kv_cache, topk_keys: &topk_keys, metadata };
        let attention_output = device.mla_forward(inputs)?;
        let output = self.value_up_proj.run_forward(context, adapter, &attention_output.output, routing)?.output;
        let activations = MlaActivations {
            topk_keys,
            query_latent,
            q_b_lora_a_output,
            head_routing,
            nope_queries,
            absorbed_queries,
            attention_output,
        };
        Ok((output.with_row_count(token_count), activations))
    }

    /// Returns the gradient of `latents`, given the gradient of the output.
    pub fn run_backward(
        &self,
        context: &ForwardContext<D>,
        adapter: &mut LoraAdapter<D>,
        output_gradient: Tensor<D, bf16>,
        latents: &Tensor<D, bf16>,
        activations: MlaActivations<D>,
        kv_cache: &Tensor<D, bf16>,
    ) -> Result<Tensor<D, bf16>> {
        let ForwardContext { device, metadata, weights, .. } = *context;
        let config = self.rope.config;
        let routing = Some(&activations.head_routing);
        // Each assignment to `gradient` frees the gradient of the previous step.
        let mut gradient = output_gradient.with_row_count(activations.head_routing.routed_token_count());
        let saved =
            LinearActivations { input: Some(&activations.attention_output.output), routing, lora_a_output: None };
        gradient = self.value_up_proj.run_backward(context, adapter, &gradient, saved)?;

        let queries = &activations.absorbed_queries;
        let inputs = MlaInputs { config, queries, kv_cache, topk_keys: &activations.topk_keys, metadata };
        let MlaGradients { queries: mut query_gradient, keys: key_gradient } =
            device.mla_backward(&gradient, &activations.attention_output, inputs)?;
        drop((activations.absorbed_queries, activations.attention_output));

        // Absorption applies the transposed weights, so the operands of their gradient are exchanged.
        if let Some(nope_queries) = activations.nope_queries {
            self.key_up_proj.accumulate_gradient(context, &nope_queries, &query_gradient.nope, routing)?;
        }
        let key_weights = self.key_up_proj.get_matrix(context);
        query_gradient.nope =
            device.run_gemm(Gemm { routing, ..Gemm::new_forward(&query_gradient.nope, key_weights) })?;
        gradient = device.split_queries_backward(&query_gradient, &self.rope, metadata)?;
        let saved = LinearActivations {
            input: Some(&activations.query_latent),
            routing: None,
            lora_a_output: activations.q_b_lora_a_output.as_ref(),
        };
        gradient = self.q_b_proj.run_backward(context, adapter, &gradient, saved)?;

        let accumulate_norm_gradient = |norm: WeightId, output_gradient: &Tensor<D, bf16>, first_column: usize| {
            weights.accumulate_gradients(device, [norm], |[weight_gradient]| {
                let columns = first_column..first_column + output_gradient.column_count();
                let norm_input = device.convert_columns_to_f32(latents, columns)?;
                device.accumulate_norm_weight_gradient(
                    weight_gradient,
                    &[output_gradient],
                    &norm_input,
                    weights.get_norm(norm),
                )
            })
        };
        accumulate_norm_gradient(self.q_a_norm, &gradient, 0)?;
        accumulate_norm_gradient(self.kv_a_norm, &key_gradient.nope, config.q_lora_rank)?;
        device.split_latents_backward(&gradient, &key_gradient, latents, self.get_norms(context), &self.rope, metadata)
    }

    fn get_norms<'a>(&self, context: &ForwardContext<'a, D>) -> LatentNorms<'a, D> {
        LatentNorms { query: context.weights.get_norm(self.q_a_norm), kv: context.weights.get_norm(self.kv_a_norm) }
    }
}

/// Describes the matrix whose group `h` is `head_rows` of the rows that `kv_b_proj` has for head `h`.
fn build_per_head_spec(config: &MlaLayerConfig, head_rows: Range<usize>) -> WeightSpec {
    let MlaConfig { head_count, kv_lora_rank, qk_nope_head_dim, v_head_dim, .. } = config.heads;
    let rows_per_head = qk_nope_head_dim + v_head_dim;
    let kv_b_proj = TensorSlice::from_matrix(config.kv_b_proj_name.clone(), head_count * rows_per_head, kv_lora_rank);
    let tensor = ShardedTensorSpec::new(head_count, ShardDimension::Replicated, false, move |head| {
        let first_row = head * rows_per_head;
        vec![TensorSlice { rows: first_row + head_rows.start..first_row + head_rows.end, ..kv_b_proj.clone() }]
    });
    WeightSpec { tensor, role: WeightRole::Other }
}
