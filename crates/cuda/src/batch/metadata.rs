//! A batch on the device, as the tables that the kernels read.

use std::sync::OnceLock;

use ops::{AttentionLayout, Batch, GqaConfig, Result, Segment, TensorOps};

use super::backward_plan::{BackwardPlan, BackwardTables, get_backward_warp_count};
use super::decode_plan::{DecodeCapacity, DecodePlan, DecodeRow, build_decode_rows, build_split_offsets};
use super::query_blocks::{QueryBlock, build_query_blocks, count_query_blocks};
use crate::device::{Cuda, Tensor};
use crate::runtime::DevicePointer;

/// The number of arrays with one element per token that precede the tables of the [`AttentionSchedule`].
const TOKEN_ARRAY_COUNT: usize = 3;

/// The kernel that computes the forward pass of attention, and the partition of its work.
///
/// `Plan` is [`DecodeCapacity`] before device memory is allocated.
pub enum AttentionSchedule<Plan = DecodePlan> {
    /// The prefill kernel. Its table has `block_count` query blocks.
    Prefill { group_size: usize, warp_count: usize, block_count: usize },
    /// The decode kernel. Its tables are the split offsets and the decode rows.
    Decode(Plan),
    /// The MLA kernels. Their table has the page table offset of each token.
    Mla,
}

impl AttentionSchedule<DecodeCapacity> {
    fn new(batch: &Batch, layout: AttentionLayout, max_sequence_length: usize) -> Self {
        let AttentionLayout::Gqa(config) = layout else { return Self::Mla };
        if let Some(capacity) = DecodeCapacity::for_batch(batch, config, max_sequence_length) {
            return Self::Decode(capacity);
        }
        let group_size = config.group_size();
        let warp_count = if batch.tokens.len() * group_size >= 128 * batch.segments.len() { 8 } else { 4 };
        Self::Prefill {
            group_size,
            warp_count,
            block_count: count_query_blocks(&batch.segments, group_size, warp_count),
        }
    }

    /// Returns the length of [`BatchMetadata::arrays`].
    fn count_array_elements(&self, token_count: usize) -> usize {
        let table_length = match self {
            Self::Prefill { block_count, .. } => block_count * size_of::<QueryBlock>() / size_of::<u32>(),
            Self::Decode(_) => token_count + 1 + token_count * size_of::<DecodeRow>() / size_of::<u32>(),
            Self::Mla => token_count,
        };
        TOKEN_ARRAY_COUNT * token_count + table_length
    }
}

/// A [`Batch`] on the device.
pub struct BatchMetadata {
    /// The token ids, the positions, the slot mapping and the tables of `schedule`. They share one buffer, so that an
    /// update is one copy, whose size does not depend on the context length.
    arrays: Tensor<u32>,
    token_count: usize,
    max_sequence_length: usize,
    schedule: AttentionSchedule,
    segments: Vec<Segment>,
    /// Built by the first backward pass of attention, and reused by the other layers.
    backward_tables: OnceLock<BackwardTables>,
}

impl BatchMetadata {
    /// Uploads `batch`, with capacity for each segment to grow to `max_sequence_length`.
    pub(crate) fn new(
        device: &Cuda,
        batch: &Batch,
        layout: AttentionLayout,
        max_sequence_length: usize,
    ) -> Result<Self> {
        let token_count = batch.tokens.len();
        let schedule = AttentionSchedule::new(batch, layout, max_sequence_length);
        let arrays = device.allocate_uninitialized(1, schedule.count_array_elements(token_count))?;
        let schedule = match schedule {
            AttentionSchedule::Prefill { group_size, warp_count, block_count } => {
                AttentionSchedule::Prefill { group_size, warp_count, block_count }
            }
            AttentionSchedule::Decode(capacity) => AttentionSchedule::Decode(DecodePlan::new(device, capacity)?),
            AttentionSchedule::Mla => AttentionSchedule::Mla,
        };
        let mut metadata = Self {
            arrays,
            token_count,
            max_sequence_length: batch.max_sequence_length().max(max_sequence_length),
            schedule,
            segments: Vec::new(),
            backward_tables: OnceLock::new(),
        };
        metadata.write_batch(device, batch)?;
        Ok(metadata)
    }

    /// Returns the device memory that [`Self::new`] allocates.
    pub(crate) fn get_allocation_bytes(batch: &Batch, layout: AttentionLayout, max_sequence_length: usize) -> usize {
        let schedule = AttentionSchedule::new(batch, layout, max_sequence_length);
        let plan_bytes = if let AttentionSchedule::Decode(capacity) = schedule { capacity.get_plan_bytes() } else { 0 };
        schedule.count_array_elements(batch.tokens.len()) * size_of::<u32>() + plan_bytes
    }

    /// Overwrites the metadata in place with a `batch` whose segments cover the same rows.
    pub(crate) fn write_batch(&mut self, device: &Cuda, batch: &Batch) -> Result<()> {
        assert_eq!(batch.tokens.len(), self.token_count);
        assert!(batch.max_sequence_length() <= self.max_sequence_length);
        let segments = &batch.segments;
        let mut arrays = Vec::with_capacity(self.arrays.element_count());
        arrays.extend_from_slice(&batch.tokens);
        arrays.extend(batch.iter_positions().map(|position| position as u32));
        arrays.extend_from_slice(&batch.slot_mapping);
        match self.schedule {
            AttentionSchedule::Prefill { group_size, warp_count, .. } => {
                arrays.extend_from_slice(bytemuck::cast_slice(&build_query_blocks(segments, group_size, warp_count)));
            }
            AttentionSchedule::Decode(_) => {
                arrays.extend(build_split_offsets(segments));
                arrays.extend_from_slice(bytemuck::cast_slice(&build_decode_rows(segments)));
            }
            AttentionSchedule::Mla => {
                arrays.extend(
                    segments.iter().flat_map(|segment| segment.rows.clone().map(|_| segment.table_offset as u32)),
                );
            }
        }
        self.segments.clone_from(segments);
        self.backward_tables.take();
        device.write_tensor(&mut self.arrays, &arrays)?;
        if let AttentionSchedule::Decode(plan) = &self.schedule {
            let rows = DevicePointer::at_element(&self.arrays, (TOKEN_ARRAY_COUNT + 1) * self.token_count + 1);
            plan.build_tasks(device, batch, rows, device.sm_count() * 3 / 2)?;
        }
        Ok(())
    }

    pub(crate) fn token_count(&self) -> usize {
        self.token_count
    }

    /// Returns the length up to which a segment may grow.
    pub(crate) fn max_sequence_length(&self) -> usize {
        self.max_sequence_length
    }

    pub(crate) fn schedule(&self) -> &AttentionSchedule {
        &self.schedule
    }

    /// Returns whether every segment has one row.
    pub(crate) fn is_decode(&self) -> bool {
        self.token_count == self.segments.len()
    }

    pub(crate) fn token_ids(&self) -> DevicePointer<'_> {
        DevicePointer::new(&self.arrays)
    }

    pub(crate) fn positions(&self) -> DevicePointer<'_> {
        DevicePointer::at_element(&self.arrays, self.token_count)
    }

    pub(crate) fn slot_mapping(&self) -> DevicePointer<'_> {
        DevicePointer::at_element(&self.arrays, 2 * self.token_count)
    }

    /// Returns the first table of the schedule: the query blocks, the split offsets or the page table offsets.
    pub(crate) fn schedule_table(&self) -> DevicePointer<'_> {
        DevicePointer::at_element(&self.arrays, TOKEN_ARRAY_COUNT * self.token_count)
    }

    pub(crate) fn get_or_upload_backward_tables(&self, device: &Cuda, config: GqaConfig) -> Result<&BackwardTables> {
        if let Some(tables) = self.backward_tables.get() {
            return Ok(tables);
        }
        let plan = BackwardPlan::new(&self.segments, config, get_backward_warp_count(device.target()));
        let tables = plan.upload_tables(device)?;
        Ok(self.backward_tables.get_or_init(|| tables))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decode_upload_size_is_independent_of_context_length() {
        let config = GqaConfig { query_head_count: 32, kv_head_count: 4, head_dim: 128, softmax_scale: 1.0 };
        let count_uploaded_elements = |layout, position| {
            let mut batch = Batch::default();
            for row in 0..512 {
                batch.push_segment(&[0], &[0], position, row << 15, 0);
            }
            AttentionSchedule::new(&batch, layout, 0).count_array_elements(batch.tokens.len())
        };
        for layout in [AttentionLayout::Gqa(config), AttentionLayout::Mla] {
            assert_eq!(count_uploaded_elements(layout, 32_767), count_uploaded_elements(layout, 0));
        }
    }
}
