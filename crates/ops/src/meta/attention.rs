//! The shapes of the operations that read batch metadata: the embedding, RoPE, GQA and MLA.

use std::sync::OnceLock;

use half::bf16;

use super::device::{MetaDevice, MetaTensor};
use super::memory_tracker::Allocation;
use super::moe::allocate_routing;
use crate::attention::{AttentionInputs, AttentionOps, AttentionOutput};
use crate::attention_layout::AttentionLayout;
use crate::batch::{Batch, BatchOps, PageTableEntry};
use crate::embedding::EmbeddingOps;
use crate::error::Result;
use crate::matrix::Matrix;
use crate::mla::{
    IndexerInputs, LatentNorms, MlaGradients, MlaInputs, MlaOps, MlaRope, NopeRopePair, QK_ROPE_HEAD_DIM,
};
use crate::moe::Routing;
use crate::profile::WorkspaceQuery;
use crate::rope::{QkNormGradients, Rope, RopeOps};
use crate::tensor::TensorOps;

/// A batch on a [`MetaDevice`].
pub struct MetaBatchMetadata {
    /// The uploaded batch. Updates do not change any size, so they do not replace it.
    batch: Batch,
    /// The argument of `upload_batch`.
    max_sequence_length: usize,
    /// The workspace sizes take a pass over the segments and are equal in all layers, so they are computed once.
    forward_workspace_bytes: OnceLock<usize>,
    backward_workspace_bytes: OnceLock<usize>,
    _allocation: Allocation,
}

impl MetaBatchMetadata {
    fn token_count(&self) -> usize {
        self.batch.tokens.len()
    }
}

fn allocate_pair(device: &MetaDevice, row_count: usize, nope_width: usize) -> Result<NopeRopePair<MetaDevice>> {
    Ok(NopeRopePair {
        nope: device.allocate_zeros(row_count, nope_width)?,
        rope: device.allocate_zeros(row_count, QK_ROPE_HEAD_DIM)?,
    })
}

impl BatchOps for MetaDevice {
    type BatchMetadata = MetaBatchMetadata;

    fn upload_batch(
        &self,
        batch: &Batch,
        layout: AttentionLayout,
        max_sequence_length: usize,
    ) -> Result<MetaBatchMetadata> {
        let byte_count = self.get_workspace_bytes(WorkspaceQuery::BatchMetadata { batch, layout, max_sequence_length });
        Ok(MetaBatchMetadata {
            batch: batch.clone(),
            max_sequence_length,
            forward_workspace_bytes: OnceLock::new(),
            backward_workspace_bytes: OnceLock::new(),
            _allocation: self.allocate_bytes(byte_count)?,
        })
    }

    fn update_batch(&self, metadata: &mut MetaBatchMetadata, batch: &Batch) -> Result<()> {
        assert_eq!(batch.tokens.len(), metadata.token_count());
        Ok(())
    }

    fn update_page_table(&self, _: &mut MetaTensor<u32>, entries: &[PageTableEntry]) -> Result<()> {
        self.record_temporary_bytes(size_of_val(entries))
    }
}

impl EmbeddingOps for MetaDevice {
    fn embed_tokens(&self, weights: &Matrix<Self>, metadata: &MetaBatchMetadata, _: f32) -> Result<MetaTensor<f32>> {
        self.allocate_zeros(metadata.token_count(), weights.shape.column_count)
    }

    fn accumulate_embedding_gradient(
        &self,
        _: &mut MetaTensor<f32>,
        _: &MetaTensor<f32>,
        _: &MetaBatchMetadata,
        _: f32,
    ) -> Result<()> {
        Ok(())
    }
}

impl RopeOps for MetaDevice {
    fn apply_rope_and_store_kv(
        &self,
        qkv: &MetaTensor<bf16>,
        rope: &Rope<Self>,
        _: &MetaBatchMetadata,
        _: &mut MetaTensor<bf16>,
    ) -> Result<MetaTensor<bf16>> {
        self.allocate_zeros(qkv.row_count(), rope.config.query_width())
    }

    fn apply_rope_backward(
        &self,
        _: &mut MetaTensor<bf16>,
        _: &MetaTensor<bf16>,
        _: &Rope<Self>,
        _: &MetaBatchMetadata,
    ) -> Result<()> {
        Ok(())
    }

    fn accumulate_qk_norm_gradients(
        &self,
        _: QkNormGradients<Self>,
        _: &MetaTensor<bf16>,
        qkv: &MetaTensor<bf16>,
        rope: &Rope<Self>,
        _: &MetaBatchMetadata,
    ) -> Result<()> {
        let token_count = qkv.row_count();
        self.record_workspace(WorkspaceQuery::NormWeightGradient { token_count, weight_size: rope.config.head_dim })
    }
}

impl AttentionOps for MetaDevice {
    fn attention_forward(&self, inputs: AttentionInputs<Self>) -> Result<AttentionOutput<Self>> {
        let AttentionInputs { config, queries, metadata, .. } = inputs;
        let output = self.allocate_like(queries)?;
        let logsumexp = self.allocate_zeros(queries.row_count(), config.query_head_count)?;
        let query = WorkspaceQuery::AttentionForward {
            batch: &metadata.batch,
            config,
            max_sequence_length: metadata.max_sequence_length,
        };
        self.record_temporary_bytes(*metadata.forward_workspace_bytes.get_or_init(|| self.get_workspace_bytes(query)))?;
        Ok(AttentionOutput { output, logsumexp })
    }

    fn attention_backward(
        &self,
        _: &MetaTensor<bf16>,
        _: &AttentionOutput<Self>,
        inputs: AttentionInputs<Self>,
    ) -> Result<MetaTensor<bf16>> {
        let AttentionInputs { config, queries, metadata, .. } = inputs;
        let gradient = self.allocate_zeros(queries.row_count(), config.query_width() + config.kv_width())?;
        let query = WorkspaceQuery::AttentionBackward { batch: &metadata.batch, config };
        let workspace_bytes = metadata.backward_workspace_bytes.get_or_init(|| self.get_workspace_bytes(query));
        self.record_temporary_bytes(*workspace_bytes)?;
        Ok(gradient)
    }
}

impl MlaOps for MetaDevice {
    fn route_by_head(&self, token_count: usize, head_count: usize) -> Result<Routing<Self>> {
        allocate_routing(self, token_count, head_count, head_count)
    }

    fn split_latents_and_store_kv(
        &self,
        projection: &MetaTensor<bf16>,
        _: LatentNorms<Self>,
        rope: &MlaRope<Self>,
        _: &MetaBatchMetadata,
        _: &mut MetaTensor<bf16>,
    ) -> Result<MetaTensor<bf16>> {
        self.allocate_zeros(projection.row_count(), rope.config.q_lora_rank)
    }

    fn split_latents_backward(
        &self,
        _: &MetaTensor<bf16>,
        _: &NopeRopePair<Self>,
        projection: &MetaTensor<bf16>,
        _: LatentNorms<Self>,
        _: &MlaRope<Self>,
        _: &MetaBatchMetadata,
    ) -> Result<MetaTensor<bf16>> {
        self.allocate_like(projection)
    }

    fn split_queries(
        &self,
        projection: &MetaTensor<bf16>,
        rope: &MlaRope<Self>,
        _: &MetaBatchMetadata,
    ) -> Result<NopeRopePair<Self>> {
        allocate_pair(self, projection.row_count() * rope.config.head_count, rope.config.qk_nope_head_dim)
    }

    fn split_queries_backward(
        &self,
        _: &NopeRopePair<Self>,
        rope: &MlaRope<Self>,
        metadata: &MetaBatchMetadata,
    ) -> Result<MetaTensor<bf16>> {
        let head_dim = rope.config.qk_nope_head_dim + QK_ROPE_HEAD_DIM;
        self.allocate_zeros(metadata.token_count(), rope.config.head_count * head_dim)
    }

    fn select_topk_keys(
        &self,
        inputs: IndexerInputs<Self>,
        metadata: &MetaBatchMetadata,
        _: &MetaTensor<u32>,
        _: &mut MetaTensor<bf16>,
    ) -> Result<MetaTensor<u32>> {
        let config = inputs.config;
        let token_count = metadata.token_count();
        let max_sequence_length = metadata.max_sequence_length.max(metadata.batch.max_sequence_length());
        let topk_keys = self.allocate_zeros(token_count, config.top_k.min(max_sequence_length))?;
        self.record_workspace(WorkspaceQuery::SelectTopkKeys { token_count, max_sequence_length, config })?;
        Ok(topk_keys)
    }

    fn mla_forward(&self, inputs: MlaInputs<Self>) -> Result<AttentionOutput<Self>> {
        Ok(AttentionOutput {
            output: self.allocate_like(&inputs.queries.nope)?,
            logsumexp: self.allocate_zeros(inputs.metadata.token_count(), inputs.config.head_count)?,
        })
    }

    fn mla_backward(
        &self,
        _: &MetaTensor<bf16>,
        _: &AttentionOutput<Self>,
        inputs: MlaInputs<Self>,
    ) -> Result<MlaGradients<Self>> {
        let config = inputs.config;
        let token_count = inputs.metadata.token_count();
        let queries = allocate_pair(self, token_count * config.head_count, config.kv_lora_rank)?;
        let keys = allocate_pair(self, token_count, config.kv_lora_rank)?;
        let selected_key_count = inputs.topk_keys.column_count();
        self.record_workspace(WorkspaceQuery::MlaBackward { token_count, selected_key_count, config })?;
        Ok(MlaGradients { queries, keys })
    }
}
