//! The device profile of the CPU.

use ops::{Device, DeviceProfile, WorkspaceQuery};

use crate::device::Cpu;
use crate::{attention, mla};

impl Device for Cpu {
    const PROFILE: DeviceProfile =
        DeviceProfile { default_batch_tokens: 512, supports_graphs: false, get_workspace_bytes };
}

/// Returns the size of the buffers that grow with the batch. The packed panels of each thread are not counted.
fn get_workspace_bytes(query: WorkspaceQuery) -> usize {
    match query {
        WorkspaceQuery::BatchMetadata { batch, .. } => {
            size_of_val(&*batch.tokens) + size_of_val(&*batch.slot_mapping) + size_of_val(&*batch.segments)
        }
        WorkspaceQuery::AttentionForward { batch, config, .. } => {
            attention::get_forward_workspace_bytes(batch.tokens.len(), config)
        }
        WorkspaceQuery::AttentionBackward { batch, config } => {
            attention::get_backward_workspace_bytes(batch.tokens.len(), config)
        }
        WorkspaceQuery::MlaBackward { token_count, selected_key_count, config } => {
            mla::get_backward_workspace_bytes(token_count, selected_key_count, config)
        }
        _ => 0,
    }
}
