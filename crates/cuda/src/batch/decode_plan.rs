//! The task list of decode attention.
//!
//! Its size is proportional to the total context length, so the kernels of `attention/decode_plan.cu` build it on the
//! device, from one [`DecodeRow`] per row.

use ops::{Batch, GqaConfig, Result, Segment, TensorOps};

use super::tile_sizes::{SPLIT_KEYS, TILE_KEYS};
use crate::device::{Cuda, Tensor};
use crate::runtime::{DevicePointer, DevicePointerMut, LaunchConfig, Program, ProgramSource, Target, kernel_struct};

/// The maximum number of packed query rows in a task: its members times the group size.
const MAX_TASK_ROWS: usize = 32;
const MAX_TASK_STEPS: usize = 32;
/// The number of partitions that the kernels compare.
const CANDIDATE_COUNT: usize = 32;
const PLAN_THREAD_COUNT: usize = CANDIDATE_COUNT * MAX_TASK_STEPS;

/// One KV split of some consecutive rows; see `attention/decode_task.cuh`.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct DecodeTask {
    first_row: u32,
    member_count: u32,
    split: u32,
    step_count: u32,
    table_indices: [u32; MAX_TASK_STEPS],
    masks: [u32; MAX_TASK_STEPS],
}

/// The input of the planning kernels for one row.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
pub struct DecodeRow {
    table_offset: u32,
    sequence_length: u32,
    /// The number of leading full tiles that have the same slots as in the previous row.
    shared_tile_count: u32,
}

/// Returns one [`DecodeRow`] per segment.
pub fn build_decode_rows(segments: &[Segment]) -> Vec<DecodeRow> {
    let previous_segments = std::iter::once(None).chain(segments.iter().map(Some));
    let build_row = |(segment, previous_segment): (&Segment, Option<&Segment>)| {
        let shared_length = previous_segment.map_or(0, |previous| {
            let common_length = previous.sequence_length().min(segment.sequence_length());
            // A padding row reads the same page table entries as the previous row.
            let is_same_sequence = previous.table_offset == segment.table_offset;
            if is_same_sequence { common_length } else { segment.shared_prefix_length.min(common_length) }
        });
        DecodeRow {
            table_offset: segment.table_offset as u32,
            sequence_length: segment.sequence_length() as u32,
            shared_tile_count: (shared_length / TILE_KEYS) as u32,
        }
    };
    segments.iter().zip(previous_segments).map(build_row).collect()
}

/// Returns, for each segment, the number of KV splits in the preceding segments, followed by the total.
pub fn build_split_offsets(segments: &[Segment]) -> Vec<u32> {
    let ends = segments.iter().scan(0, |end, segment| {
        *end += segment.sequence_length().div_ceil(SPLIT_KEYS) as u32;
        Some(*end)
    });
    std::iter::once(0).chain(ends).collect()
}

/// The bounds that size the buffers of decode attention.
#[derive(Clone, Copy)]
pub struct DecodeCapacity {
    config: GqaConfig,
    row_count: usize,
    max_splits_per_row: usize,
    /// The maximum number of KV splits in all rows, which also bounds the number of tasks.
    pub max_split_count: usize,
}

impl DecodeCapacity {
    /// Returns the capacity for each segment to grow to `max_sequence_length`, or `None` if the decode kernel does not
    /// support `batch` and `config`.
    pub fn for_batch(batch: &Batch, config: GqaConfig, max_sequence_length: usize) -> Option<Self> {
        let row_count = batch.tokens.len();
        let split_counts = batch
            .segments
            .iter()
            .map(|segment| segment.sequence_length().max(max_sequence_length).div_ceil(SPLIT_KEYS));
        (row_count == batch.segments.len() && config.group_size() <= MAX_TASK_ROWS).then(|| Self {
            config,
            row_count,
            max_splits_per_row: split_counts.clone().max().unwrap_or(0),
            max_split_count: split_counts.sum(),
        })
    }

    fn count_shapes(self) -> usize {
        self.max_splits_per_row * self.row_count * CANDIDATE_COUNT
    }

    fn count_histogram_buckets(self) -> usize {
        self.max_splits_per_row * CANDIDATE_COUNT * MAX_TASK_STEPS
    }

    /// Returns the size of a [`DecodePlan`].
    pub fn get_plan_bytes(self) -> usize {
        self.max_split_count * size_of::<DecodeTask>()
            + (1 + self.count_shapes() + self.count_histogram_buckets()) * size_of::<u32>()
    }
}

kernel_struct! {
    #[derive(Clone, Copy)]
    struct DecodePlanOperands<'a> {
        tasks: DevicePointerMut<'a>,
        task_count: DevicePointerMut<'a>,
        shapes: DevicePointerMut<'a>,
        histograms: DevicePointerMut<'a>,
        rows: DevicePointer<'a>,
        row_count: usize,
        max_member_count: usize,
        kv_head_count: usize,
        saturating_block_count: usize,
    }
}

kernel_struct! {
    #[kernel(plan_decode_candidates)]
    struct PlanDecodeCandidatesArguments<'a> {
        plan: DecodePlanOperands<'a>,
    }
}

kernel_struct! {
    #[kernel(write_decode_tasks)]
    struct WriteDecodeTasksArguments<'a> {
        plan: DecodePlanOperands<'a>,
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DecodePlanProgram;

impl Program for DecodePlanProgram {
    fn create_source(self, _target: Target) -> ProgramSource {
        ProgramSource::new("attention/decode_plan.cu")
            .with_kernel::<PlanDecodeCandidatesArguments>()
            .with_kernel::<WriteDecodeTasksArguments>()
            .with_define("TILE_KEYS", TILE_KEYS)
            .with_define("SPLIT_KEYS", SPLIT_KEYS)
            .with_define("DECODE_TASK_BYTES", size_of::<DecodeTask>())
    }
}

/// The tasks of one decode step, and the workspace for building them.
pub struct DecodePlan {
    pub capacity: DecodeCapacity,
    /// The first `task_count` tasks are valid, by descending step count.
    pub tasks: Tensor<DecodeTask>,
    pub task_count: Tensor<u32>,
    shapes: Tensor<u32>,
    histograms: Tensor<u32>,
}

impl DecodePlan {
    pub fn new(device: &Cuda, capacity: DecodeCapacity) -> Result<Self> {
        Ok(Self {
            capacity,
            tasks: device.allocate_uninitialized(capacity.max_split_count, 1)?,
            task_count: device.allocate_uninitialized(1, 1)?,
            shapes: device.allocate_uninitialized(capacity.count_shapes(), 1)?,
            histograms: device.allocate_uninitialized(capacity.count_histogram_buckets(), 1)?,
        })
    }

    /// Rebuilds the tasks for `batch`. `rows` points to the result of [`build_decode_rows`], and
    /// `saturating_block_count` is the number of concurrent attention blocks that saturates the memory system.
    pub fn build_tasks(
        &self,
        device: &Cuda,
        batch: &Batch,
        rows: DevicePointer,
        saturating_block_count: usize,
    ) -> Result<()> {
        let config = self.capacity.config;
        let required = DecodeCapacity::for_batch(batch, config, 0).expect("every segment has one row");
        assert_eq!(required.row_count, self.capacity.row_count);
        assert!(required.max_splits_per_row <= self.capacity.max_splits_per_row);
        assert!(required.max_split_count <= self.capacity.max_split_count);
        let plan = DecodePlanOperands {
            tasks: DevicePointerMut::new(&self.tasks),
            task_count: DevicePointerMut::new(&self.task_count),
            shapes: DevicePointerMut::new(&self.shapes),
            histograms: DevicePointerMut::new(&self.histograms),
            rows,
            row_count: required.row_count,
            max_member_count: MAX_TASK_ROWS / config.group_size(),
            kv_head_count: config.kv_head_count,
            saturating_block_count,
        };
        let launch = LaunchConfig::new(required.max_splits_per_row, PLAN_THREAD_COUNT);
        device.launch_kernel(DecodePlanProgram, launch, PlanDecodeCandidatesArguments { plan })?;
        device.launch_kernel(DecodePlanProgram, launch, WriteDecodeTasksArguments { plan })?;
        // The attention kernel reads the tasks before it waits for its predecessor.
        device.disable_next_launch_overlap();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use common::RngKey;

    use super::*;

    const ALL_MEMBERS: u32 = 255;
    const CONFIG: GqaConfig = GqaConfig { query_head_count: 12, kv_head_count: 2, head_dim: 64, softmax_scale: 1.0 };

    /// Returns a decode batch and its page table. Most rows share a prefix with the previous row, as in a group of
    /// samples.
    fn create_random_batch(seed: u64, row_count: u64) -> (Batch, Vec<u32>) {
        let mut batch = Batch::default();
        let mut page_table = Vec::new();
        let mut slots: Vec<u32> = Vec::new();
        for key in (0..row_count).map(|row| RngKey::new(seed).fold_in(row)) {
            let is_new_group = key.sample_below(9) == 0;
            slots.truncate(if is_new_group {
                key.fold_in(0).sample_below(2500) as usize
            } else {
                slots.len().saturating_sub(150)
            });
            let shared_prefix_length = slots.len();
            slots.extend((page_table.len() as u32..).take(1 + key.fold_in(1).sample_below(400) as usize));
            let position = slots.len() - 1;
            batch.push_segment(&[0], &slots[position..], position, page_table.len(), shared_prefix_length);
            page_table.extend_from_slice(&slots);
        }
        (batch, page_table)
    }

    /// Returns the slots that each row attends to, in the order in which their contributions are accumulated.
    fn list_attended_slots(mut tasks: Vec<DecodeTask>, page_table: &[u32], row_count: usize) -> Vec<Vec<u32>> {
        tasks.sort_by_key(|task| task.split);
        let mut attended_slots = vec![Vec::new(); row_count];
        for task in tasks {
            for (&table_index, &mask) in task.table_indices[..task.step_count as usize].iter().zip(&task.masks) {
                let tile_slots = &page_table[table_index as usize..][..=mask as usize % 256];
                for member in (0..task.member_count).filter(|&member| [member, ALL_MEMBERS].contains(&(mask / 256))) {
                    attended_slots[(task.first_row + member) as usize].extend_from_slice(tile_slots);
                }
            }
        }
        attended_slots
    }

    #[test]
    fn rows_share_only_full_tiles_that_both_have() {
        let mut batch = Batch::default();
        batch.push_segment(&[0], &[0], 199, 0, 128);
        batch.push_segment(&[0], &[0], 999, 1000, 640);
        batch.push_segment(&[0], &[0], 999, 2000, 127);
        // A padding row.
        batch.push_segment(&[0], &[0], 999, 2000, 0);
        let shared_tile_counts: Vec<_> =
            build_decode_rows(&batch.segments).iter().map(|row| row.shared_tile_count).collect();
        assert_eq!(shared_tile_counts, [0, 3, 1, 15]);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn gpu_every_row_attends_to_each_of_its_keys_once_and_in_order() -> Result<()> {
        let device = Cuda::new()?;
        for (seed, row_count) in (0..40).flat_map(|seed| [(seed, 60), (seed, 515)]) {
            let (batch, page_table) = create_random_batch(seed, row_count);
            let capacity = DecodeCapacity::for_batch(&batch, CONFIG, 100 * seed as usize).unwrap();
            let plan = DecodePlan::new(&device, capacity)?;
            let rows = device.upload(&build_decode_rows(&batch.segments), 1)?;
            plan.build_tasks(&device, &batch, DevicePointer::new(&rows), 1 + 9 * seed as usize)?;
            let mut tasks = device.download(&plan.tasks)?;
            tasks.truncate(device.download(&plan.task_count)?[0] as usize);

            assert!(tasks.iter().any(|task| task.member_count > 1));
            assert!(tasks.iter().all(|task| task.member_count as usize * CONFIG.group_size() <= MAX_TASK_ROWS));
            assert!(tasks.is_sorted_by(|first, second| first.step_count >= second.step_count));
            for (slots, segment) in
                list_attended_slots(tasks, &page_table, batch.tokens.len()).iter().zip(&batch.segments)
            {
                assert_eq!(*slots, page_table[segment.table_range()], "seed {seed}, rows {:?}", segment.rows);
            }
        }
        Ok(())
    }
}
