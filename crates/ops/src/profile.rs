//! The properties of a device type that the engine and the memory planner read without opening a device.

use crate::attention_layout::{AttentionLayout, GqaConfig};
use crate::batch::Batch;
use crate::gemm::WeightGradientShape;
use crate::matrix::{MatrixShape, WeightFormat};
use crate::mla::{IndexerConfig, MlaConfig};

/// The properties of a device type.
#[derive(Clone, Copy, Debug)]
pub struct DeviceProfile {
    /// The batch size in tokens that saturates the device.
    pub default_batch_tokens: usize,
    /// Whether the launch overhead is high enough that decode steps are captured in graphs.
    pub supports_graphs: bool,
    /// Returns the peak size of the temporary buffers of an operation, excluding its operands and results.
    pub get_workspace_bytes: fn(WorkspaceQuery) -> usize,
}

/// An operation that may allocate temporary buffers, with the shapes that determine their size.
///
/// A back end answers with the same functions that size its allocations, and with 0 if it has no such buffer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum WorkspaceQuery<'a> {
    /// `upload_batch`. The answer is the size of the metadata, which stays allocated until it is dropped.
    BatchMetadata {
        /// The batch.
        batch: &'a Batch,
        /// The attention type.
        layout: AttentionLayout,
        /// The argument of `upload_batch`.
        max_sequence_length: usize,
    },
    /// `write_matrix_group` or `read_matrix_group`: the staging buffer of one group.
    MatrixTransfer {
        /// The shape of the matrix.
        shape: MatrixShape,
        /// The format of the matrix.
        format: WeightFormat,
    },
    /// `accumulate_weight_gradient`: the partial sums of a split reduction.
    WeightGradient(WeightGradientShape),
    /// `lora_b_backward`: the partial sums of both of its GEMMs.
    LoraBBackward {
        /// The shape of `weight_gradient_gemm`.
        weight_gradient: WeightGradientShape,
        /// M of `input_gradient_gemm`.
        size_m: usize,
        /// N of `input_gradient_gemm`: the padded LoRA rank.
        size_n: usize,
        /// K of `input_gradient_gemm`: the width of the output gradient.
        size_k: usize,
    },
    /// `accumulate_norm_weight_gradient` or `accumulate_qk_norm_gradients`: the partial sums.
    NormWeightGradient {
        /// The number of tokens.
        token_count: usize,
        /// The number of elements of the norm weight.
        weight_size: usize,
    },
    /// `attention_forward`: the partial results of the KV splits.
    AttentionForward {
        /// The batch that was passed to `upload_batch`.
        batch: &'a Batch,
        /// The shape of the heads.
        config: GqaConfig,
        /// The argument of `upload_batch`.
        max_sequence_length: usize,
    },
    /// `attention_backward`: the task tables and the partial key and value gradients.
    AttentionBackward {
        /// The batch.
        batch: &'a Batch,
        /// The shape of the heads.
        config: GqaConfig,
    },
    /// `select_topk_keys`: the indexer scores. The result is `[token_count, min(top_k, max_sequence_length)]`.
    SelectTopkKeys {
        /// The number of tokens.
        token_count: usize,
        /// The larger of the argument of `upload_batch` and the length of the batch's longest sequence.
        max_sequence_length: usize,
        /// The shape of the indexer.
        config: IndexerConfig,
    },
    /// `mla_backward`: the attention weights, and the terms and accumulators of the key gradients.
    MlaBackward {
        /// The number of tokens.
        token_count: usize,
        /// The number of columns of `topk_keys`.
        selected_key_count: usize,
        /// The shape of the heads.
        config: MlaConfig,
    },
}
