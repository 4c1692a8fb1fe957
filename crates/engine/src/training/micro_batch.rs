//! Partitioning data into prefix trees that each fit one forward pass.

use std::sync::Arc;

use common::common_prefix_length;
use ops::Batch;
use serde::{Deserialize, Serialize};

use super::datum::Datum;
use super::prefix_tree::{PrefixTree, argsort_sequences};

/// A log-probability to compute: that of `token`, from the hidden state in `row`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogprobTarget {
    pub row: u32,
    pub token: u32,
    /// The bits of an `f32`, so that targets have a total order.
    pub temperature_bits: u32,
}

/// One datum of a micro-batch.
pub struct MicroBatchMember {
    pub datum_index: usize,
    /// For each of its targets, the index in [`MicroBatch::targets`].
    pub target_indices: Vec<usize>,
}

pub struct MicroBatch {
    pub batch: Arc<Batch>,
    /// Distinct and ascending. Data that share a prefix share its targets.
    pub targets: Vec<LogprobTarget>,
    pub members: Vec<MicroBatchMember>,
}

/// How a sequence extends the one before it in sorted order.
#[derive(Clone, Copy)]
pub struct SequenceDelta {
    pub shared_count: usize,
    pub added_count: usize,
}

#[derive(Clone, Copy, Default)]
pub struct MicroBatchSize {
    pub sequence_count: usize,
    pub token_count: usize,
}

/// Returns the datum indices of each micro-batch. A micro-batch has at most `max_tokens` tokens, or is one sequence.
///
/// With several data-parallel ranks, micro-batches are made as small as they can be without adding a step.
pub fn partition_data<I>(data: &[Datum<I>], max_tokens: usize, dp_size: usize) -> Vec<Vec<usize>> {
    let inputs: Vec<&[u32]> = data.iter().map(Datum::get_input_tokens).collect();
    let mut sorted_indices = argsort_sequences(&inputs);
    sorted_indices.retain(|&index| !inputs[index].is_empty());
    let compute_delta = |pair: &[usize]| {
        let shared_count = common_prefix_length(inputs[pair[0]], inputs[pair[1]]);
        SequenceDelta { shared_count, added_count: inputs[pair[1]].len() - shared_count }
    };
    let deltas: Vec<_> = sorted_indices.windows(2).map(compute_delta).collect();
    let partition_with_limit = |max_tokens| {
        let mut groups = Vec::new();
        let mut start = 0;
        while let Some(&first) = sorted_indices.get(start) {
            let size = find_first_micro_batch(inputs[first].len(), deltas[start..].iter().copied(), max_tokens);
            groups.push(sorted_indices[start..start + size.sequence_count].to_vec());
            start += size.sequence_count;
        }
        groups
    };

    let mut groups = partition_with_limit(max_tokens);
    let max_group_count = groups.len().next_multiple_of(dp_size);
    let mut too_small = 0;
    let mut large_enough = max_tokens;
    while dp_size > 1 && large_enough - too_small > 1 + large_enough / 64 {
        let limit = too_small.midpoint(large_enough);
        let candidate = partition_with_limit(limit);
        if candidate.len() <= max_group_count {
            groups = candidate;
            large_enough = limit;
        } else {
            too_small = limit;
        }
    }
    groups
}

/// Returns the size of the first micro-batch of sorted sequences, of which the first has `first_length` tokens.
pub fn find_first_micro_batch(
    first_length: usize,
    deltas: impl Iterator<Item = SequenceDelta>,
    max_tokens: usize,
) -> MicroBatchSize {
    let mut size = MicroBatchSize { sequence_count: 1, token_count: first_length };
    // A split repeats the prefix that it separates. So once the batch is 3/4 full, the shortest such prefix wins.
    let mut best_split = MicroBatchSize::default();
    let mut min_repeated_count = usize::MAX;
    for SequenceDelta { shared_count, added_count } in deltas {
        let overflows = added_count > 0 && size.token_count + added_count > max_tokens;
        if (overflows || 4 * size.token_count >= 3 * max_tokens) && shared_count <= min_repeated_count {
            best_split = size;
            min_repeated_count = shared_count;
        }
        if overflows {
            return best_split;
        }
        size.sequence_count += 1;
        size.token_count += added_count;
    }
    size
}

impl MicroBatch {
    pub fn new<I>(data: &[Datum<I>], datum_indices: &[usize]) -> Self {
        let inputs: Vec<&[u32]> = datum_indices.iter().map(|&index| data[index].get_input_tokens()).collect();
        let tree = PrefixTree::new(&inputs);
        let mut batch = Batch::default();
        tree.nodes.iter().for_each(|node| batch.push_tree_node(node.tokens, node.parent));
        // In a training batch, the slot of a position is also its row.
        let page_table = batch.build_page_table();
        let list_targets = |(&index, last_node): (&usize, &Option<usize>)| -> Vec<_> {
            let datum = &data[index];
            let rows = &page_table[batch.segments[last_node.expect("partitioned data are not empty")].table_offset..];
            let temperature_bits = datum.temperature.to_bits();
            let create_target = |&position: &usize| LogprobTarget {
                row: rows[position - 1],
                token: datum.tokens[position],
                temperature_bits,
            };
            datum.targets.iter().map(create_target).collect()
        };
        let datum_targets: Vec<_> = datum_indices.iter().zip(&tree.last_nodes).map(list_targets).collect();
        let mut targets = datum_targets.concat();
        targets.sort_unstable();
        targets.dedup();
        let create_member = |(&datum_index, member_targets): (&usize, &Vec<LogprobTarget>)| MicroBatchMember {
            datum_index,
            target_indices: member_targets
                .iter()
                .map(|target| targets.partition_point(|other| other < target))
                .collect(),
        };
        let members = datum_indices.iter().zip(&datum_targets).map(create_member).collect();
        Self { batch: Arc::new(batch), targets, members }
    }

    /// Returns the input of a data-parallel rank without data. Its experts still serve the other ranks' tokens, so it
    /// runs one token on which no loss depends.
    pub fn create_dummy() -> Self {
        let mut batch = Batch::default();
        batch.push_tree_node(&[0], None);
        Self { batch: Arc::new(batch), targets: Vec::new(), members: Vec::new() }
    }
}

#[test]
fn groups_share_their_prompt_and_are_not_split_to_fill_a_batch() {
    let create_datum = |index: u32| Datum::new([vec![index / 16; 512], vec![index % 16 + 8; 256]].concat(), 512);
    let data: Vec<_> = (0..128).map(create_datum).collect();
    let list_sizes = |max_tokens, dp_size| -> Vec<usize> {
        let groups = partition_data(&data, max_tokens, dp_size);
        groups.iter().map(|group| MicroBatch::new(&data, group).batch.tokens.len()).collect()
    };
    // The last token of a completion is predicted but never read.
    let group_size = 512 + 16 * 255;
    assert_eq!(list_sizes(usize::MAX / 4, 1), [8 * group_size]);
    assert_eq!(list_sizes(10_240, 1), [2 * group_size; 4]);
    assert_eq!(list_sizes(10_240, 8), [group_size; 8]);
    assert_eq!(list_sizes(1, 1), [767; 128]);
}
