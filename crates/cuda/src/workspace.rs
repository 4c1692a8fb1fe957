//! The [`DeviceProfile`] of GPUs, including the sizes of temporary buffers.

use ops::{Device, DeviceProfile, WorkspaceQuery};

use crate::batch::BatchMetadata;
use crate::device::Cuda;
use crate::{attention, gemm, matrix, mla, norm};

impl Device for Cuda {
    const PROFILE: DeviceProfile =
        DeviceProfile { default_batch_tokens: 10_240, supports_graphs: true, get_workspace_bytes };
}

fn get_workspace_bytes(query: WorkspaceQuery) -> usize {
    match query {
        WorkspaceQuery::BatchMetadata { batch, layout, max_sequence_length } => {
            BatchMetadata::get_allocation_bytes(batch, layout, max_sequence_length)
        }
        WorkspaceQuery::MatrixTransfer { shape, format } => matrix::get_transfer_bytes(shape, format),
        WorkspaceQuery::WeightGradient(shape) => gemm::get_weight_gradient_workspace_bytes(shape),
        WorkspaceQuery::LoraBBackward { weight_gradient, size_m, size_n, size_k } => {
            gemm::get_lora_b_backward_workspace_bytes(weight_gradient, size_m, size_n, size_k)
        }
        WorkspaceQuery::NormWeightGradient { token_count, weight_size } => {
            norm::get_norm_partial_count(token_count) * weight_size * size_of::<f32>()
        }
        WorkspaceQuery::AttentionForward { batch, config, max_sequence_length } => {
            attention::get_forward_workspace_bytes(batch, config, max_sequence_length)
        }
        WorkspaceQuery::AttentionBackward { batch, config } => attention::get_backward_workspace_bytes(batch, config),
        WorkspaceQuery::SelectTopkKeys { token_count, max_sequence_length, config } => {
            mla::get_indexer_workspace_bytes(token_count, max_sequence_length, config)
        }
        WorkspaceQuery::MlaBackward { token_count, selected_key_count, config } => {
            mla::get_backward_workspace_bytes(token_count, selected_key_count, config)
        }
        _ => 0,
    }
}
