//! Batch metadata, which on the CPU is the batch itself, and KV cache writes.

use half::bf16;
use ops::{AttentionLayout, Batch, BatchOps, PageTableEntry, Result};

use crate::device::Cpu;
use crate::tensor::Tensor;

impl BatchOps for Cpu {
    type BatchMetadata = Batch;

    fn upload_batch(&self, batch: &Batch, _: AttentionLayout, _: usize) -> Result<Batch> {
        Ok(batch.clone())
    }

    fn update_batch(&self, metadata: &mut Batch, batch: &Batch) -> Result<()> {
        metadata.clone_from(batch);
        Ok(())
    }

    fn update_page_table(&self, page_table: &mut Tensor<u32>, entries: &[PageTableEntry]) -> Result<()> {
        for entry in entries {
            page_table.buffer[entry.index as usize] = entry.slot;
        }
        Ok(())
    }
}

/// Copies each row of `entries` to that row's slot of `kv_cache`, starting at `first_column`.
pub fn store_kv(kv_cache: &mut Tensor<bf16>, first_column: usize, entries: &Tensor<bf16>, batch: &Batch) {
    let slot_width = kv_cache.column_count();
    for (entry, &slot) in entries.buffer.chunks(entries.column_count()).zip(&batch.slot_mapping) {
        kv_cache.buffer[slot as usize * slot_width + first_column..][..entry.len()].copy_from_slice(entry);
    }
}
