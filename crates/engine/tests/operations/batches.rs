//! Batches with their page tables.

use common::common_prefix_length;
use ops::{Batch, Segment};

pub struct PagedBatch {
    pub batch: Batch,
    pub page_table: Vec<u32>,
}

impl PagedBatch {
    /// Builds a training batch from the token count and the parent of each node, in depth-first order.
    pub fn from_tree(nodes: &[(usize, Option<usize>)]) -> Self {
        let mut batch = Batch::default();
        nodes.iter().for_each(|&(token_count, parent)| batch.push_tree_node(&vec![0; token_count], parent));
        Self { page_table: batch.build_page_table(), batch }
    }

    /// Builds a tree of `293 * scale` rows: a root with two children and one grandchild, and a second root.
    pub fn from_default_tree(scale: usize) -> Self {
        let nodes = [(70, None), (65, Some(0)), (5, Some(1)), (150, Some(0)), (3, None)];
        Self::from_tree(&nodes.map(|(token_count, parent)| (scale * token_count, parent)))
    }

    pub fn token_count(&self) -> usize {
        self.batch.tokens.len()
    }

    pub fn list_all_rows(&self) -> Vec<u32> {
        (0..self.token_count() as u32).collect()
    }

    fn find_segment(&self, row: usize) -> &Segment {
        self.batch.segments.iter().find(|segment| segment.rows.contains(&row)).unwrap()
    }

    /// Returns the slots of the positions to which `row` attends.
    pub fn get_causal_slots(&self, row: usize) -> &[u32] {
        let segment = self.find_segment(row);
        &self.page_table[segment.table_offset..][..=segment.first_position + row - segment.rows.start]
    }

    /// Returns a decode step that recomputes `rows`, with the same page table.
    pub fn create_decode_step(&self, rows: &[u32]) -> Self {
        let mut batch = Batch::default();
        let mut previous_slots: &[u32] = &[];
        for row in rows.iter().map(|&row| row as usize) {
            let slots = self.get_causal_slots(row);
            let position = slots.len() - 1;
            let shared_length = common_prefix_length(previous_slots, slots);
            batch.push_segment(&[0], &slots[position..], position, self.find_segment(row).table_offset, shared_length);
            previous_slots = slots;
        }
        Self { batch, page_table: self.page_table.clone() }
    }
}
