//! The implementation of [`MlaOps`].

use ops::{
    AttentionOutput, IndexerInputs, LatentNorms, MlaConfig, MlaGradients, MlaInputs, MlaOps, MlaRope, NopeRopePair,
    QK_ROPE_HEAD_DIM, Result, Routing, TensorOps, bf16,
};

use super::attention::{MlaBackwardProgram, MlaForwardProgram, allocate_nope_rope_pair, run_backward, run_forward};
use super::elementwise::{
    ElementwiseProgram, MlaRopeParameters, NORM_THREAD_COUNT, RouteByHeadArguments, SplitLatentsArguments,
    SplitLatentsBackwardArguments, SplitQueriesArguments,
};
use super::indexer::{IndexerProgram, run_indexer};
use crate::batch::BatchMetadata;
use crate::device::{Cuda, Tensor};
use crate::moe::allocate_routing;
use crate::runtime::{DevicePointerMut, LaunchConfig, Program, ProgramSource, Target};

pub fn list_programs(target: Target) -> Vec<ProgramSource> {
    let mut sources = vec![ElementwiseProgram.create_source(target), IndexerProgram.create_source(target)];
    for kv_lora_rank in MlaConfig::SUPPORTED_KV_LORA_RANKS {
        sources.push(MlaForwardProgram { kv_lora_rank }.create_source(target));
        sources.push(MlaBackwardProgram { kv_lora_rank }.create_source(target));
    }
    sources
}

/// Writes `queries` from `projection` if `direction` is 1, and `projection` from `queries` if it is -1.
fn launch_split_queries(
    device: &Cuda,
    projection: &Tensor<bf16>,
    queries: &NopeRopePair<Cuda>,
    direction: f32,
    rope: &MlaRope<Cuda>,
    metadata: &BatchMetadata,
) -> Result<()> {
    let MlaConfig { head_count, qk_nope_head_dim, .. } = rope.config;
    let arguments = SplitQueriesArguments {
        projection: DevicePointerMut::new(projection),
        nope_queries: DevicePointerMut::new(&queries.nope),
        rope_queries: DevicePointerMut::new(&queries.rope),
        head_count,
        qk_nope_head_dim,
        direction,
        rope: MlaRopeParameters::new(&rope.inverse_frequencies, metadata),
    };
    let launch = LaunchConfig::new(metadata.token_count(), (8 * head_count).next_multiple_of(32));
    device.launch_kernel(ElementwiseProgram, launch, arguments)
}

impl MlaOps for Cuda {
    fn route_by_head(&self, token_count: usize, head_count: usize) -> Result<Routing<Self>> {
        let mut routing = allocate_routing(self, token_count, head_count, head_count)?;
        let arguments = RouteByHeadArguments {
            topk_ids: &mut routing.topk_ids,
            topk_weights: &mut routing.topk_weights,
            sorted_token_ids: &mut routing.sorted_token_ids,
            expert_offsets: &mut routing.expert_offsets,
            token_count,
            head_count,
        };
        self.launch_kernel(ElementwiseProgram, LaunchConfig::per_element(token_count * head_count + 1), arguments)?;
        Ok(routing)
    }

    fn split_latents_and_store_kv(
        &self,
        projection: &Tensor<bf16>,
        norms: LatentNorms<Self>,
        rope: &MlaRope<Self>,
        metadata: &BatchMetadata,
        kv_cache: &mut Tensor<bf16>,
    ) -> Result<Tensor<bf16>> {
        let mut query_latents = self.allocate_uninitialized(metadata.token_count(), rope.config.q_lora_rank)?;
        let arguments = SplitLatentsArguments {
            query_latents: &mut query_latents,
            cache_stride: kv_cache.column_count(),
            kv_cache,
            projection,
            query_norm: norms.query.into(),
            kv_norm: norms.kv.into(),
            rope: MlaRopeParameters::new(&rope.inverse_frequencies, metadata),
        };
        self.launch_kernel(
            ElementwiseProgram,
            LaunchConfig::new(metadata.token_count(), NORM_THREAD_COUNT),
            arguments,
        )?;
        Ok(query_latents)
    }

    fn split_latents_backward(
        &self,
        query_latent_gradient: &Tensor<bf16>,
        key_gradient: &NopeRopePair<Self>,
        projection: &Tensor<bf16>,
        norms: LatentNorms<Self>,
        rope: &MlaRope<Self>,
        metadata: &BatchMetadata,
    ) -> Result<Tensor<bf16>> {
        let mut projection_gradient = self.allocate_uninitialized(metadata.token_count(), projection.column_count())?;
        let arguments = SplitLatentsBackwardArguments {
            projection_gradient: &mut projection_gradient,
            query_latent_gradient,
            nope_key_gradient: &key_gradient.nope,
            rope_key_gradient: &key_gradient.rope,
            projection,
            query_norm: norms.query.into(),
            kv_norm: norms.kv.into(),
            rope: MlaRopeParameters::new(&rope.inverse_frequencies, metadata),
        };
        self.launch_kernel(
            ElementwiseProgram,
            LaunchConfig::new(metadata.token_count(), NORM_THREAD_COUNT),
            arguments,
        )?;
        Ok(projection_gradient)
    }

    fn split_queries(
        &self,
        projection: &Tensor<bf16>,
        rope: &MlaRope<Self>,
        metadata: &BatchMetadata,
    ) -> Result<NopeRopePair<Self>> {
        let row_count = metadata.token_count() * rope.config.head_count;
        let queries = allocate_nope_rope_pair(self, row_count, rope.config.qk_nope_head_dim)?;
        launch_split_queries(self, projection, &queries, 1.0, rope, metadata)?;
        Ok(queries)
    }

    fn split_queries_backward(
        &self,
        query_gradient: &NopeRopePair<Self>,
        rope: &MlaRope<Self>,
        metadata: &BatchMetadata,
    ) -> Result<Tensor<bf16>> {
        let column_count = rope.config.head_count * (rope.config.qk_nope_head_dim + QK_ROPE_HEAD_DIM);
        let projection_gradient = self.allocate_uninitialized(metadata.token_count(), column_count)?;
        launch_split_queries(self, &projection_gradient, query_gradient, -1.0, rope, metadata)?;
        Ok(projection_gradient)
    }

    fn select_topk_keys(
        &self,
        inputs: IndexerInputs<Self>,
        metadata: &BatchMetadata,
        page_table: &Tensor<u32>,
        kv_cache: &mut Tensor<bf16>,
    ) -> Result<Tensor<u32>> {
        run_indexer(self, inputs, metadata, page_table, kv_cache)
    }

    fn mla_forward(&self, inputs: MlaInputs<Self>) -> Result<AttentionOutput<Self>> {
        run_forward(self, &inputs)
    }

    fn mla_backward(
        &self,
        output_gradient: &Tensor<bf16>,
        forward_output: &AttentionOutput<Self>,
        inputs: MlaInputs<Self>,
    ) -> Result<MlaGradients<Self>> {
        run_backward(self, output_gradient, forward_output, &inputs)
    }
}
