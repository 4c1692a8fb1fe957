//! A batch is a prefix tree of tokens. Prefill, decode and training all use this structure.
//!
//! A row writes its key and value to the KV cache slot in [`Batch::slot_mapping`]. Attention reads through the page
//! table, a flat device tensor with one slot per token position (SGLang's `req_to_token`). The table is updated
//! incrementally, so the size of a batch does not depend on the context length.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::attention_layout::AttentionLayout;
use crate::error::Result;
use crate::tensor::{Tensor, TensorOps};

/// The tokens of one forward pass.
///
/// In training, the sequences `[a, b, c]` and `[a, b, d]` are the rows `a b c d` in three segments. Row `r` has slot
/// `r`, so the page table ranges of the segments hold `[0, 1]`, `[0, 1, 2]` and `[0, 1, 3]`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Batch {
    /// The token id of each row.
    pub tokens: Vec<u32>,
    /// The KV cache slot that each row writes. It equals the row's page table entry, except that padding rows write
    /// a dummy slot.
    pub slot_mapping: Vec<u32>,
    /// The segments, which cover the rows in order.
    pub segments: Vec<Segment>,
}

/// Consecutive rows of a [`Batch`] that are consecutive positions of one sequence.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    /// The rows of the batch.
    pub rows: Range<usize>,
    /// The position of the first row in its sequence.
    pub first_position: usize,
    /// Position `p` of the sequence is read from the slot `page_table[table_offset + p]`.
    pub table_offset: usize,
    /// A lower bound on the number of leading positions that have the same slots as in the previous segment. It
    /// affects only speed.
    pub shared_prefix_length: usize,
    /// In training, the index of the segment that holds position `first_position - 1`.
    pub parent: Option<usize>,
    /// In training, the rows `rows.start..subtree_end` attend to this segment. Only the backward pass reads this.
    pub subtree_end: usize,
}

impl Segment {
    /// Returns the number of positions up to and including the last row.
    pub fn sequence_length(&self) -> usize {
        self.first_position + self.rows.len()
    }

    /// Returns the range of the page table that holds the slots of positions `0..sequence_length()`.
    pub fn table_range(&self) -> Range<usize> {
        self.table_offset..self.table_offset + self.sequence_length()
    }
}

impl Batch {
    /// Appends a sampling segment whose `tokens` start at `first_position` and write the KV cache `slots`.
    pub fn push_segment(
        &mut self,
        tokens: &[u32],
        slots: &[u32],
        first_position: usize,
        table_offset: usize,
        shared_prefix_length: usize,
    ) {
        assert!(!tokens.is_empty());
        assert_eq!(tokens.len(), slots.len());
        let rows = self.tokens.len()..self.tokens.len() + tokens.len();
        self.tokens.extend_from_slice(tokens);
        self.slot_mapping.extend_from_slice(slots);
        let subtree_end = rows.end;
        self.segments.push(Segment {
            rows,
            first_position,
            table_offset,
            shared_prefix_length,
            parent: None,
            subtree_end,
        });
    }

    /// Appends a node of a training prefix tree, as a child of the segment `parent`.
    ///
    /// Nodes must be pushed in depth-first order. Row `r` gets slot `r`.
    pub fn push_tree_node(&mut self, tokens: &[u32], parent: Option<usize>) {
        assert!(!tokens.is_empty());
        let rows = self.tokens.len()..self.tokens.len() + tokens.len();
        let mut ancestor = parent;
        while let Some(index) = ancestor {
            let segment = &mut self.segments[index];
            assert_eq!(segment.subtree_end, rows.start, "tree nodes must be pushed in depth-first order");
            segment.subtree_end = rows.end;
            ancestor = segment.parent;
        }
        let first_position = parent.map_or(0, |index| self.segments[index].sequence_length());
        let table_offset = self.segments.last().map_or(0, |segment| segment.table_range().end);
        self.tokens.extend_from_slice(tokens);
        self.slot_mapping.extend(rows.start as u32..rows.end as u32);
        self.segments.push(Segment {
            subtree_end: rows.end,
            rows,
            first_position,
            table_offset,
            // In depth-first order, the previous segment is the parent or one of its descendants.
            shared_prefix_length: first_position,
            parent,
        });
    }

    /// Builds the page table of a batch that was made by [`Batch::push_tree_node`].
    pub fn build_page_table(&self) -> Vec<u32> {
        let entry_count = self.segments.last().map_or(0, |segment| segment.table_range().end);
        let mut page_table = Vec::with_capacity(entry_count);
        for segment in &self.segments {
            if let Some(parent) = segment.parent {
                page_table.extend_from_within(self.segments[parent].table_range());
            }
            page_table.extend_from_slice(&self.slot_mapping[segment.rows.clone()]);
            assert_eq!(page_table.len(), segment.table_range().end, "the batch must be made by push_tree_node");
        }
        page_table
    }

    /// Iterates over the position of each row.
    pub fn iter_positions(&self) -> impl Iterator<Item = usize> {
        self.segments.iter().flat_map(|segment| segment.first_position..segment.sequence_length())
    }

    /// Returns the largest [`Segment::sequence_length`].
    pub fn max_sequence_length(&self) -> usize {
        self.segments.iter().map(Segment::sequence_length).max().unwrap_or(0)
    }
}

/// The assignment `page_table[index] = slot`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable, Serialize, Deserialize)]
pub struct PageTableEntry {
    /// The index into the page table.
    pub index: u32,
    /// The KV cache slot.
    pub slot: u32,
}

/// Transfers of batches and page table updates to the device.
pub trait BatchOps: TensorOps {
    /// A [`Batch`] on the device, with the tables that the attention kernels read.
    type BatchMetadata: Send + Sync;

    /// Copies `batch` to the device, with capacity for each segment to grow to `max_sequence_length` positions.
    ///
    /// A segment that is already longer keeps its length, so 0 requests no extra capacity.
    fn upload_batch(
        &self,
        batch: &Batch,
        layout: AttentionLayout,
        max_sequence_length: usize,
    ) -> Result<Self::BatchMetadata>;

    /// Overwrites `metadata` in place with a `batch` whose segments cover the same rows.
    fn update_batch(&self, metadata: &mut Self::BatchMetadata, batch: &Batch) -> Result<()>;

    /// Writes `entries` to `page_table`. `entries` may be empty, and its indices are distinct.
    fn update_page_table(&self, page_table: &mut Tensor<Self, u32>, entries: &[PageTableEntry]) -> Result<()>;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tree_nodes_inherit_slots_and_extend_subtrees() {
        let mut batch = Batch::default();
        batch.push_tree_node(&[7, 8], None);
        batch.push_tree_node(&[9], Some(0));
        batch.push_tree_node(&[5], Some(1));
        batch.push_tree_node(&[6], Some(0));
        batch.push_tree_node(&[4], None);
        assert_eq!(batch.build_page_table(), [0, 1, 0, 1, 2, 0, 1, 2, 3, 0, 1, 4, 5]);
        assert_eq!(batch.iter_positions().collect::<Vec<_>>(), [0, 1, 2, 3, 2, 0]);
        let subtree_ends: Vec<_> = batch.segments.iter().map(|segment| segment.subtree_end).collect();
        assert_eq!(subtree_ends, [5, 4, 4, 5, 6]);
    }
}
