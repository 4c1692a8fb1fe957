//! The shared prefixes of a set of token sequences.

use std::ops::Range;

use common::common_prefix_length;

/// A maximal run of tokens that the same sequences contain.
pub struct PrefixNode<'a> {
    pub parent: Option<usize>,
    pub tokens: &'a [u32],
}

pub struct PrefixTree<'a> {
    /// In depth-first order, so each node is followed by its subtree.
    pub nodes: Vec<PrefixNode<'a>>,
    /// For each sequence, the node at which it ends, or `None` if it is empty.
    pub last_nodes: Vec<Option<usize>>,
}

/// Sorted sequences that agree on their first `depth` tokens, which end at the node `parent`.
struct Subtree {
    sequences: Range<usize>,
    depth: usize,
    parent: Option<usize>,
}

/// Returns the indices of `sequences` in lexicographic order, in which shared prefixes are adjacent.
pub fn argsort_sequences(sequences: &[&[u32]]) -> Vec<usize> {
    let mut indices: Vec<usize> = (0..sequences.len()).collect();
    indices.sort_by_key(|&index| sequences[index]);
    indices
}

impl<'a> PrefixTree<'a> {
    pub fn new(sequences: &[&'a [u32]]) -> Self {
        let sorted_indices = argsort_sequences(sequences);
        let mut tree = Self { nodes: Vec::new(), last_nodes: vec![None; sequences.len()] };
        let mut stack = vec![Subtree { sequences: 0..sequences.len(), depth: 0, parent: None }];
        while let Some(Subtree { sequences: range, depth, parent }) = stack.pop() {
            let indices = &sorted_indices[range.clone()];
            let Some(&first) = indices.first() else { continue };
            let Some(&token) = sequences[first].get(depth) else {
                tree.last_nodes[first] = parent;
                stack.push(Subtree { sequences: range.start + 1..range.end, depth, parent });
                continue;
            };
            let branch_size = indices.partition_point(|&index| sequences[index][depth] == token);
            let suffix = &sequences[first][depth..];
            let tokens = &suffix[..common_prefix_length(suffix, &sequences[indices[branch_size - 1]][depth..])];
            let branch = range.start..range.start + branch_size;
            stack.push(Subtree { sequences: branch.end..range.end, depth, parent });
            stack.push(Subtree { sequences: branch, depth: depth + tokens.len(), parent: Some(tree.nodes.len()) });
            tree.nodes.push(PrefixNode { parent, tokens });
        }
        tree
    }
}

#[test]
fn prefixes_duplicates_and_empty_sequences_map_to_their_nodes() {
    let tree = PrefixTree::new(&[&[1, 2, 4], &[], &[1, 2], &[7], &[1, 2, 3, 5], &[1, 2, 4]]);
    let nodes: Vec<_> = tree.nodes.iter().map(|node| (node.parent, node.tokens)).collect();
    assert_eq!(nodes, [(None, &[1, 2][..]), (Some(0), &[3, 5]), (Some(0), &[4]), (None, &[7])]);
    assert_eq!(tree.last_nodes, [Some(2), None, Some(0), Some(3), Some(1), Some(2)]);
}
