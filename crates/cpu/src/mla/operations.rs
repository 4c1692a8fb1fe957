//! The implementation of [`MlaOps`].

use half::bf16;
use ops::{
    AttentionOutput, Batch, IndexerInputs, LatentNorms, MlaGradients, MlaInputs, MlaOps, MlaRope, NopeRopePair, Result,
    Routing,
};

use super::{attention, indexer, rope};
use crate::device::Cpu;
use crate::tensor::Tensor;

impl MlaOps for Cpu {
    fn route_by_head(&self, token_count: usize, head_count: usize) -> Result<Routing<Self>> {
        let row_count = token_count * head_count;
        let topk_ids = (0..row_count).map(|row| (row % head_count) as u32);
        let sorted_rows = (0..row_count).map(|index| (index % token_count * head_count + index / token_count) as u32);
        let head_offsets = (0..=head_count).map(|head| (head * token_count) as u32);
        Ok(Routing {
            topk_ids: Tensor::new(token_count, head_count, topk_ids.collect()),
            topk_weights: Tensor::new(token_count, head_count, vec![1.0; row_count]),
            sorted_token_ids: Tensor::new(1, row_count, sorted_rows.collect()),
            expert_offsets: Tensor::new(1, head_count + 1, head_offsets.collect()),
            sparsity: 1,
        })
    }

    fn split_latents_and_store_kv(
        &self,
        projection: &Tensor<bf16>,
        norms: LatentNorms<Self>,
        rope: &MlaRope<Self>,
        batch: &Batch,
        kv_cache: &mut Tensor<bf16>,
    ) -> Result<Tensor<bf16>> {
        rope::split_latents_and_store_kv(projection, norms, rope, batch, kv_cache)
    }

    fn split_latents_backward(
        &self,
        query_latent_gradient: &Tensor<bf16>,
        key_gradient: &NopeRopePair<Self>,
        projection: &Tensor<bf16>,
        norms: LatentNorms<Self>,
        rope: &MlaRope<Self>,
        batch: &Batch,
    ) -> Result<Tensor<bf16>> {
        rope::split_latents_backward(query_latent_gradient, key_gradient, projection, norms, rope, batch)
    }

    fn split_queries(
        &self,
        projection: &Tensor<bf16>,
        rope: &MlaRope<Self>,
        batch: &Batch,
    ) -> Result<NopeRopePair<Self>> {
        rope::split_queries(projection, rope, batch)
    }

    fn split_queries_backward(
        &self,
        query_gradient: &NopeRopePair<Self>,
        rope: &MlaRope<Self>,
        batch: &Batch,
    ) -> Result<Tensor<bf16>> {
        rope::split_queries_backward(query_gradient, rope, batch)
    }

    fn select_topk_keys(
        &self,
        mut inputs: IndexerInputs<Self>,
        batch: &Batch,
        page_table: &Tensor<u32>,
        kv_cache: &mut Tensor<bf16>,
    ) -> Result<Tensor<u32>> {
        rope::apply_indexer_rope_and_store_keys(&mut inputs, batch, kv_cache)?;
        indexer::select_topk_keys(&self.kernels, &inputs, batch, page_table, kv_cache)
    }

    fn mla_forward(&self, inputs: MlaInputs<Self>) -> Result<AttentionOutput<Self>> {
        attention::run_forward(&self.kernels, &inputs)
    }

    fn mla_backward(
        &self,
        output_gradient: &Tensor<bf16>,
        forward_output: &AttentionOutput<Self>,
        inputs: MlaInputs<Self>,
    ) -> Result<MlaGradients<Self>> {
        attention::run_backward(&self.kernels, output_gradient, forward_output, &inputs)
    }
}
