//! The partition of the queries among the blocks of the prefill and query gradient kernels.

use std::cmp::Reverse;

use ops::Segment;

use super::tile_sizes::WARP_ROWS;

/// Consecutive packed rows of one segment; see `attention/gqa.cuh`.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub struct QueryBlock {
    first_packed_row: u32,
    end_packed_row: u32,
    table_offset: u32,
    /// A token's position minus its row in the batch, with wrapping.
    position_offset: u32,
}

/// Returns the length of the result of [`build_query_blocks`].
pub fn count_query_blocks(segments: &[Segment], group_size: usize, warp_count: usize) -> usize {
    segments.iter().map(|segment| (segment.rows.len() * group_size).div_ceil(warp_count * WARP_ROWS)).sum()
}

/// Returns the query blocks by descending key count, so that the blocks that start last are short.
pub fn build_query_blocks(segments: &[Segment], group_size: usize, warp_count: usize) -> Vec<QueryBlock> {
    let block_row_count = warp_count * WARP_ROWS;
    let mut blocks = Vec::new();
    for segment in segments {
        let packed_rows = segment.rows.start * group_size..segment.rows.end * group_size;
        blocks.extend(packed_rows.clone().step_by(block_row_count).map(|first_packed_row| QueryBlock {
            first_packed_row: first_packed_row as u32,
            end_packed_row: packed_rows.end.min(first_packed_row + block_row_count) as u32,
            table_offset: segment.table_offset as u32,
            position_offset: segment.first_position.wrapping_sub(segment.rows.start) as u32,
        }));
    }
    blocks.sort_by_key(|block| Reverse((block.end_packed_row / group_size as u32).wrapping_add(block.position_offset)));
    blocks
}
