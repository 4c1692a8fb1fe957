//! Transfers of batches and page table updates.

use ops::{AttentionLayout, Batch, BatchOps, PageTableEntry, Result, TensorOps};

use super::decode_plan::DecodePlanProgram;
use super::metadata::BatchMetadata;
use crate::device::{Cuda, Tensor};
use crate::runtime::{LaunchConfig, Program, ProgramSource, Target, kernel_struct};

kernel_struct! {
    #[kernel(update_page_table)]
    struct UpdatePageTableArguments<'a> {
        page_table: &'a mut Tensor<u32>,
        entries: &'a Tensor<PageTableEntry>,
        entry_count: usize,
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct PageTableProgram;

impl Program for PageTableProgram {
    fn create_source(self, _target: Target) -> ProgramSource {
        ProgramSource::new("attention/page_table.cu").with_kernel::<UpdatePageTableArguments>()
    }
}

pub fn list_programs(target: Target) -> Vec<ProgramSource> {
    vec![PageTableProgram.create_source(target), DecodePlanProgram.create_source(target)]
}

impl BatchOps for Cuda {
    type BatchMetadata = BatchMetadata;

    fn upload_batch(
        &self,
        batch: &Batch,
        layout: AttentionLayout,
        max_sequence_length: usize,
    ) -> Result<BatchMetadata> {
        BatchMetadata::new(self, batch, layout, max_sequence_length)
    }

    fn update_batch(&self, metadata: &mut BatchMetadata, batch: &Batch) -> Result<()> {
        metadata.write_batch(self, batch)
    }

    fn update_page_table(&self, page_table: &mut Tensor<u32>, entries: &[PageTableEntry]) -> Result<()> {
        let Some(max_index) = entries.iter().map(|entry| entry.index as usize).max() else { return Ok(()) };
        let table_length = page_table.element_count();
        assert!(max_index < table_length, "index {max_index} is outside the page table of length {table_length}");
        let entry_count = entries.len();
        let mut device_entries = self.allocate_uninitialized(entry_count, 1)?;
        self.write_tensor(&mut device_entries, entries)?;
        let arguments = UpdatePageTableArguments { page_table, entries: &device_entries, entry_count };
        self.launch_labeled_kernel(PageTableProgram, LaunchConfig::per_element(entry_count), arguments, String::new)?;
        // The attention kernels read the page table before they wait for their predecessor.
        self.disable_next_launch_overlap();
        Ok(())
    }
}
