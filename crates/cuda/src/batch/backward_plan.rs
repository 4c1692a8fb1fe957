//! The partition of the backward pass of GQA into tasks of similar length.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use ops::{GqaConfig, Result, Segment, TensorOps};

use super::query_blocks::{QueryBlock, build_query_blocks};
use super::tile_sizes::{TILE_KEYS, WARP_ROWS};
use crate::device::{Cuda, Tensor};
use crate::runtime::Target;

/// The number of warps that are assumed to run concurrently. It is an H100's on every GPU, because the partition
/// determines the summation order.
const CONCURRENT_WARP_COUNT: usize = 132 * 8;
/// The cost of starting a task and storing its partial sums, in packed query rows.
const TASK_OVERHEAD_ROWS: u32 = 6 * TILE_KEYS as u32;
/// The keys of a task are not split further if at most this many packed query rows attend to them.
const MIN_SPLIT_ROWS: usize = 16 * TILE_KEYS;

/// Returns the number of warps in a block of the backward kernels. Larger blocks load each tile fewer times.
pub fn get_backward_warp_count(target: Target) -> usize {
    if target.is_hopper { 8 } else { 4 }
}

/// Some keys of one segment, and a range of the packed query rows that attend to them; see `attention/backward_dkv.cu`.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct KeyTask {
    first_key: u32,
    end_key: u32,
    first_packed_row: u32,
    end_packed_row: u32,
    /// The total number of keys in all preceding tasks.
    preceding_key_count: u32,
}

impl KeyTask {
    fn packed_row_count(&self) -> u32 {
        self.end_packed_row - self.first_packed_row
    }
}

/// The tasks of the backward kernels, on the host.
pub struct BackwardPlan {
    query_blocks: Vec<QueryBlock>,
    key_tasks: Vec<KeyTask>,
}

/// A [`BackwardPlan`] on the device, with one row per block or task.
pub struct BackwardTables {
    pub query_blocks: Tensor<QueryBlock>,
    pub key_tasks: Tensor<KeyTask>,
    /// The indices of `key_tasks`, longest first.
    pub launch_order: Tensor<u32>,
    /// The result of [`BackwardPlan::count_partial_rows`].
    pub partial_row_count: usize,
}

impl BackwardPlan {
    /// Selects, among a few partitions, the one with the lowest estimated duration.
    pub fn new(segments: &[Segment], config: GqaConfig, warp_count: usize) -> Self {
        let concurrent_task_count = (CONCURRENT_WARP_COUNT / warp_count).div_ceil(config.kv_head_count);
        let key_tasks = (1..=4)
            .map(|wave_count| {
                build_key_tasks(
                    segments,
                    config.group_size(),
                    warp_count * WARP_ROWS,
                    wave_count * concurrent_task_count,
                )
            })
            .min_by_key(|tasks| estimate_duration(tasks, concurrent_task_count))
            .expect("there are four candidates");
        Self { query_blocks: build_query_blocks(segments, config.group_size(), warp_count), key_tasks }
    }

    /// Returns the total number of keys in all tasks, each of which has a row of partial sums.
    pub fn count_partial_rows(&self) -> usize {
        self.key_tasks.last().map_or(0, |task| (task.preceding_key_count + task.end_key - task.first_key) as usize)
    }

    /// Returns the size of the result of [`Self::upload_tables`].
    pub fn get_table_bytes(&self) -> usize {
        size_of_val(&self.query_blocks[..]) + self.key_tasks.len() * (size_of::<KeyTask>() + size_of::<u32>())
    }

    pub fn upload_tables(&self, device: &Cuda) -> Result<BackwardTables> {
        let mut launch_order: Vec<u32> = (0..self.key_tasks.len() as u32).collect();
        launch_order.sort_by_key(|&index| Reverse(self.key_tasks[index as usize].packed_row_count()));
        Ok(BackwardTables {
            query_blocks: device.upload(&self.query_blocks, 1)?,
            key_tasks: device.upload(&self.key_tasks, 1)?,
            launch_order: device.upload(&launch_order, 1)?,
            partial_row_count: self.count_partial_rows(),
        })
    }
}

/// Partitions the work into tasks of up to `block_key_count` keys, none of which is much longer than the total divided
/// by `target_task_count`.
fn build_key_tasks(
    segments: &[Segment],
    group_size: usize,
    block_key_count: usize,
    target_task_count: usize,
) -> Vec<KeyTask> {
    let key_blocks = segments
        .iter()
        .flat_map(|segment| segment.rows.clone().step_by(block_key_count).map(move |first_key| (first_key, segment)));
    let total_row_count: usize =
        key_blocks.clone().map(|(first_key, segment)| (segment.subtree_end - first_key) * group_size).sum();
    let max_row_count = (total_row_count / target_task_count).max(MIN_SPLIT_ROWS);
    let mut tasks = Vec::new();
    let mut preceding_key_count = 0;
    for (first_key, segment) in key_blocks {
        let end_key = segment.rows.end.min(first_key + block_key_count);
        let packed_rows = first_key * group_size..segment.subtree_end * group_size;
        let split_count = packed_rows.len().div_ceil(max_row_count);
        let rows_per_task = packed_rows.len().div_ceil(split_count).next_multiple_of(TILE_KEYS);
        for first_packed_row in packed_rows.clone().step_by(rows_per_task) {
            tasks.push(KeyTask {
                first_key: first_key as u32,
                end_key: end_key as u32,
                first_packed_row: first_packed_row as u32,
                end_packed_row: packed_rows.end.min(first_packed_row + rows_per_task) as u32,
                preceding_key_count,
            });
            preceding_key_count += (end_key - first_key) as u32;
        }
    }
    tasks
}

/// Simulates longest-first scheduling of `tasks`, and returns the time at which the last one ends, in packed rows.
fn estimate_duration(tasks: &[KeyTask], concurrent_task_count: usize) -> u64 {
    let mut costs: Vec<_> = tasks.iter().map(|task| u64::from(task.packed_row_count() + TASK_OVERHEAD_ROWS)).collect();
    costs.sort_unstable();
    let mut end_times = BinaryHeap::from(vec![Reverse(0); concurrent_task_count]);
    for cost in costs.into_iter().rev() {
        end_times.peek_mut().expect("concurrent_task_count is positive").0 += cost;
    }
    end_times.into_iter().map(|Reverse(end_time)| end_time).max().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use ops::Batch;

    use super::*;

    #[test]
    fn short_segments_need_one_partial_row_per_token() {
        let mut batch = Batch::default();
        for _ in 0..1000 {
            batch.push_tree_node(&[0, 0], None);
        }
        let config = GqaConfig { query_head_count: 32, kv_head_count: 4, head_dim: 128, softmax_scale: 1.0 };
        assert_eq!(BackwardPlan::new(&batch.segments, config, 8).count_partial_rows(), 2000);
    }
}
