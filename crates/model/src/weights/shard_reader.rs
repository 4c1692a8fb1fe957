//! Reading one rank's shard of a global tensor from safetensors files.

use std::ops::Range;

use checkpoint::TensorReader;
use distributed::{ParallelRank, ShardedTensorSpec, TensorSlice};
use rayon::prelude::*;

use crate::error::Result;

/// Returns the number of slices or groups to read in parallel, which bounds the host memory.
pub(crate) fn get_read_chunk_size() -> usize {
    4 * rayon::current_num_threads()
}

/// Reads `rows`, which are relative to `slice`. The values must be finite.
pub(crate) fn read_slice_rows(reader: &TensorReader, slice: &TensorSlice, rows: Range<usize>) -> Result<Vec<f32>> {
    Ok(reader.read_elements(&slice.tensor_name, &slice.tensor_shape, slice.locate_rows(rows))?)
}

/// Reads the shard of `spec` that `rank` holds, without reading the rows of other ranks.
pub(crate) fn read_local_values(
    reader: &TensorReader,
    spec: &ShardedTensorSpec,
    rank: ParallelRank,
) -> Result<Vec<f32>> {
    let regions = spec.get_local_regions(rank);
    let local_slices = spec.get_local_groups(rank).flat_map(|group| spec.get_group_slices(group));
    let slice_regions = Vec::from_iter(local_slices.zip(regions.iter().cycle()));
    let mut values = Vec::with_capacity(spec.get_local_shape(rank).element_count());
    for chunk in slice_regions.chunks(get_read_chunk_size()) {
        let results: Vec<_> =
            chunk.par_iter().map(|(slice, region)| read_slice_rows(reader, slice, region.rows.clone())).collect();
        for ((slice, region), rows) in chunk.iter().zip(results) {
            for row in rows?.chunks(slice.column_count()) {
                values.extend_from_slice(&row[region.columns.clone()]);
            }
        }
    }
    Ok(values)
}

/// Marks the tensors of the groups that `rank` does not hold as read. The ranks that hold them validate them.
pub(crate) fn mark_remote_groups_as_read(reader: &TensorReader, spec: &ShardedTensorSpec, rank: ParallelRank) {
    let local_groups = spec.get_local_groups(rank);
    let remote_groups = (0..local_groups.start).chain(local_groups.end..spec.group_count());
    for slice in remote_groups.flat_map(|group| spec.get_group_slices(group)) {
        reader.mark_as_read(&slice.tensor_name);
    }
}
