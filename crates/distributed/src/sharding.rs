//! Global tensors, and the shard of them that each rank holds. Weights, adapters and optimizer state are all sliced
//! through these specs.

use std::ops::Range;
use std::sync::Arc;

use ops::Shard;

use crate::process_group::ParallelRank;

/// Consecutive rows of a stored tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorSlice {
    /// The name of the stored tensor.
    pub tensor_name: String,
    /// The module name of these rows in an NVFP4 checkpoint, which stores every expert separately.
    pub module_name: String,
    /// The shape of the stored tensor.
    pub tensor_shape: Vec<usize>,
    /// The rows, with all dimensions but the last flattened.
    pub rows: Range<usize>,
}

impl TensorSlice {
    /// Returns the slice that covers the whole matrix `tensor_name`.
    pub fn from_matrix(tensor_name: String, row_count: usize, column_count: usize) -> Self {
        let module_name = tensor_name.trim_end_matches(".weight").to_owned();
        Self { tensor_name, module_name, tensor_shape: vec![row_count, column_count], rows: 0..row_count }
    }

    /// Returns the slice that covers the one-dimensional tensor `tensor_name`, as a single row.
    pub fn from_vector(tensor_name: String, length: usize) -> Self {
        Self { tensor_shape: vec![length], ..Self::from_matrix(tensor_name, 1, length) }
    }

    /// Returns the length of a row.
    pub fn column_count(&self) -> usize {
        self.tensor_shape[self.tensor_shape.len() - 1]
    }

    /// Returns the range of the slice's elements within the stored tensor.
    pub fn element_range(&self) -> Range<usize> {
        self.locate_rows(0..self.rows.len())
    }

    /// Returns the elements of the stored tensor that hold `rows`, which are relative to the slice.
    pub fn locate_rows(&self, rows: Range<usize>) -> Range<usize> {
        (self.rows.start + rows.start) * self.column_count()..(self.rows.start + rows.end) * self.column_count()
    }
}

/// The dimension of each slice that tensor parallelism splits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShardDimension {
    /// No dimension is split.
    Replicated,
    /// The output features are split, as in Megatron's column-parallel linear layer.
    Outputs,
    /// The input features are split, as in Megatron's row-parallel linear layer.
    Inputs,
}

/// The rows and columns of a [`TensorSlice`] that one rank holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SliceRegion {
    /// The rows, relative to the slice.
    pub rows: Range<usize>,
    /// The columns.
    pub columns: Range<usize>,
}

/// The unpadded shape of a stack of matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupedShape {
    /// The number of matrices.
    pub group_count: usize,
    /// The number of rows of each matrix.
    pub row_count: usize,
    /// The number of columns.
    pub column_count: usize,
}

impl GroupedShape {
    /// Returns the number of elements of all groups.
    pub fn element_count(self) -> usize {
        self.group_count * self.row_count * self.column_count
    }
}

/// A global tensor and its sharding.
///
/// The tensor is a stack of equally shaped groups (experts or heads), and the rows of each group are the concatenation
/// of some [`TensorSlice`]s. Slices are built on demand, because a large MoE model has over 50,000 of them.
#[derive(Clone)]
pub struct ShardedTensorSpec {
    group_count: usize,
    build_slices: Arc<dyn Fn(usize) -> Vec<TensorSlice> + Send + Sync>,
    first_group: Vec<TensorSlice>,
    shard_dimension: ShardDimension,
    is_routed: bool,
}

impl ShardedTensorSpec {
    /// Describes a tensor whose group `g` consists of `build_slices(g)`.
    ///
    /// If `is_routed`, the groups are routed experts: EP splits them, and ETP splits `shard_dimension`. Otherwise TP
    /// splits both.
    pub fn new(
        group_count: usize,
        shard_dimension: ShardDimension,
        is_routed: bool,
        build_slices: impl Fn(usize) -> Vec<TensorSlice> + Send + Sync + 'static,
    ) -> Self {
        let first_group = build_slices(0);
        Self { group_count, build_slices: Arc::new(build_slices), first_group, shard_dimension, is_routed }
    }

    /// Describes a tensor of one group that every rank holds in full.
    pub fn new_replicated(slices: Vec<TensorSlice>) -> Self {
        Self::new(1, ShardDimension::Replicated, false, move |_| slices.clone())
    }

    /// Returns the global number of groups.
    pub fn group_count(&self) -> usize {
        self.group_count
    }

    /// Returns whether the groups are routed experts.
    pub fn is_routed(&self) -> bool {
        self.is_routed
    }

    /// Returns the slices of group 0. Those of the other groups have the same shapes.
    pub fn first_group(&self) -> &[TensorSlice] {
        &self.first_group
    }

    /// Returns the first slice of group 0.
    pub fn first_slice(&self) -> &TensorSlice {
        &self.first_group[0]
    }

    /// Returns the slices of the global group `group`.
    pub fn get_group_slices(&self, group: usize) -> Vec<TensorSlice> {
        (self.build_slices)(group)
    }

    /// Iterates over all slices. Their concatenation is the global tensor.
    pub fn iter_slices(&self) -> impl Iterator<Item = TensorSlice> {
        (0..self.group_count).flat_map(|group| self.get_group_slices(group))
    }

    /// Returns the shard of the split dimension that `rank` holds.
    pub fn get_dimension_shard(&self, rank: ParallelRank) -> Shard {
        match self.shard_dimension {
            ShardDimension::Replicated => Shard::UNSHARDED,
            _ if self.is_routed => rank.etp_rank(),
            _ => rank.tp_rank(),
        }
    }

    fn get_group_shard(&self, rank: ParallelRank) -> Shard {
        match self.group_count {
            1 => Shard::UNSHARDED,
            _ if self.is_routed => rank.ep_rank(),
            _ => rank.tp_rank(),
        }
    }

    /// Returns whether `rank` holds only a part of the tensor.
    pub fn is_sharded(&self, rank: ParallelRank) -> bool {
        self.get_group_shard(rank).count > 1 || self.get_dimension_shard(rank).count > 1
    }

    /// Iterates over the global ranks that hold the same values as `rank`, in ascending order.
    pub fn iter_replicas(&self, rank: ParallelRank) -> impl Iterator<Item = usize> {
        let get_shards = |rank| (self.get_group_shard(rank), self.get_dimension_shard(rank));
        let local_shards = get_shards(rank);
        rank.iter_ranks().filter(move |&other| get_shards(other) == local_shards).map(|other| other.index)
    }

    /// Returns whether `rank` is the lowest of the ranks that hold its values.
    pub fn is_first_replica(&self, rank: ParallelRank) -> bool {
        self.iter_replicas(rank).next() == Some(rank.index)
    }

    /// Returns the global indices of the groups that `rank` holds.
    pub fn get_local_groups(&self, rank: ParallelRank) -> Range<usize> {
        self.get_group_shard(rank).get_range(self.group_count)
    }

    /// Returns the region that `rank` holds of each slice of a group.
    pub fn get_local_regions(&self, rank: ParallelRank) -> Vec<SliceRegion> {
        let shard = self.get_dimension_shard(rank);
        let split_length =
            |dimension, length| if self.shard_dimension == dimension { shard.get_range(length) } else { 0..length };
        let get_region = |slice: &TensorSlice| SliceRegion {
            rows: split_length(ShardDimension::Outputs, slice.rows.len()),
            columns: split_length(ShardDimension::Inputs, slice.column_count()),
        };
        self.first_group.iter().map(get_region).collect()
    }

    /// Returns the shape of the shard that `rank` holds.
    pub fn get_local_shape(&self, rank: ParallelRank) -> GroupedShape {
        let regions = self.get_local_regions(rank);
        GroupedShape {
            group_count: self.get_local_groups(rank).len(),
            row_count: regions.iter().map(|region| region.rows.len()).sum(),
            column_count: regions[0].columns.len(),
        }
    }

    /// Returns the shape of the global tensor.
    pub fn get_global_shape(&self) -> GroupedShape {
        self.get_local_shape(ParallelRank::SINGLE_RANK)
    }

    /// Returns the ranges of the flattened global tensor whose concatenation is the shard of `rank`.
    pub fn get_local_element_ranges(&self, rank: ParallelRank) -> Vec<Range<usize>> {
        let regions = self.get_local_regions(rank);
        let GroupedShape { row_count, column_count, .. } = self.get_global_shape();
        let mut ranges = Vec::new();
        for group in self.get_local_groups(rank) {
            let mut first_row = group * row_count;
            for (slice, SliceRegion { rows, columns }) in self.first_group.iter().zip(&regions) {
                let elements = (first_row + rows.start) * column_count..(first_row + rows.end) * column_count;
                if columns.len() == column_count {
                    ranges.push(elements);
                } else {
                    let row_offsets = elements.step_by(column_count);
                    ranges.extend(row_offsets.map(|offset| offset + columns.start..offset + columns.end));
                }
                first_row += slice.rows.len();
            }
        }
        ranges
    }

    /// Returns the shard of `global_values` that `rank` holds.
    pub fn extract_shard(&self, global_values: Vec<f32>, rank: ParallelRank) -> Vec<f32> {
        if !self.is_sharded(rank) {
            return global_values;
        }
        let ranges = self.get_local_element_ranges(rank);
        Vec::from_iter(ranges.into_iter().map(|range| &global_values[range])).concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::parallel_config::ParallelConfig;

    #[test]
    fn first_replicas_cover_every_element_once() {
        let config = ParallelConfig { world_size: 8, tp_size: 2, ep_size: 2, etp_size: 2 };
        let build_slices = |group: usize| {
            vec![
                TensorSlice::from_matrix(format!("{group}.gate.weight"), 4, 6),
                TensorSlice::from_matrix(format!("{group}.up.weight"), 2, 6),
            ]
        };
        for shard_dimension in [ShardDimension::Replicated, ShardDimension::Outputs, ShardDimension::Inputs] {
            for (group_count, is_routed) in [(1, false), (1, true), (4, true)] {
                let spec = ShardedTensorSpec::new(group_count, shard_dimension, is_routed, build_slices);
                let mut indices = Vec::new();
                for rank in (ParallelRank { config, index: 0 }).iter_ranks().filter(|&rank| spec.is_first_replica(rank))
                {
                    let local_indices = Vec::from_iter(spec.get_local_element_ranges(rank).into_iter().flatten());
                    assert_eq!(local_indices.len(), spec.get_local_shape(rank).element_count());
                    indices.extend(local_indices);
                }
                indices.sort_unstable();
                assert_eq!(indices, Vec::from_iter(0..group_count * 36), "{shard_dimension:?}, {group_count} groups");
            }
        }
    }
}
