//! Captured decode steps, cached by adapter and batch size bucket.
//!
//! All ranks see the same sequence of [`DecodeShape`]s, so they all select graphs with the same padding.

use serde::{Deserialize, Serialize};

use crate::adapter_id::AdapterId;

/// Each graph keeps its own activations and logits, so the cache is limited by its total number of rows.
const MAX_CACHED_ROWS: usize = 1024;
const MAX_CACHED_GRAPHS: usize = 32;
/// Shorter sequences all share one length bucket.
const MIN_LENGTH_BUCKET: usize = 1024;

/// The sequence lengths of a step in which every row samples, over all data-parallel ranks.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct DecodeLengths {
    /// The length of the longest sequence.
    pub current: usize,
    /// The length that any of the sequences can reach.
    pub max: usize,
}

/// A decode step to run.
pub struct DecodeShape<'a> {
    pub adapter: AdapterId,
    /// The batch size of each data-parallel rank; 0 for an idle one.
    pub dp_batch_sizes: &'a [usize],
    pub lengths: DecodeLengths,
}

/// The steps that one graph can run.
pub struct GraphKey {
    adapter: AdapterId,
    /// The padded batch size of each data-parallel rank.
    pub dp_batch_sizes: Vec<usize>,
    pub max_sequence_length: usize,
}

impl DecodeShape<'_> {
    fn get_max_batch_size(&self) -> usize {
        self.dp_batch_sizes.iter().copied().max().unwrap_or(0)
    }

    fn get_batch_size_bucket(&self) -> usize {
        let size = self.get_max_batch_size();
        if size < 8 { size.next_power_of_two() } else { size.next_multiple_of(8) }
    }

    fn create_key(&self) -> GraphKey {
        let bucket = self.get_batch_size_bucket();
        GraphKey {
            adapter: self.adapter,
            dp_batch_sizes: self.dp_batch_sizes.iter().map(|&size| if size == 0 { 1 } else { bucket }).collect(),
            max_sequence_length: self.lengths.current.next_power_of_two().max(MIN_LENGTH_BUCKET).min(self.lengths.max),
        }
    }
}

impl GraphKey {
    fn get_max_batch_size(&self) -> usize {
        self.dp_batch_sizes.iter().copied().max().unwrap_or(0)
    }

    /// A graph of a larger bucket is reused until a quarter of its rows would be padding.
    fn can_run(&self, shape: &DecodeShape) -> bool {
        let size = self.get_max_batch_size();
        let length = shape.lengths.current;
        self.adapter == shape.adapter
            && shape.dp_batch_sizes.iter().zip(&self.dp_batch_sizes).all(|(actual, padded)| actual <= padded)
            && (size == shape.get_batch_size_bucket() || 4 * shape.get_max_batch_size() > 3 * size)
            && (length..4 * length.max(MIN_LENGTH_BUCKET)).contains(&self.max_sequence_length)
    }
}

pub struct GraphCache<G> {
    /// The most recently used one is last.
    entries: Vec<(GraphKey, G)>,
}

impl<G> Default for GraphCache<G> {
    fn default() -> Self {
        Self { entries: Vec::new() }
    }
}

impl<G> GraphCache<G> {
    /// Returns the smallest graph that can run `shape`. If there is none, it calls `capture` for a new one.
    pub fn get_or_capture<E>(
        &mut self,
        shape: &DecodeShape,
        capture: impl FnOnce(&GraphKey) -> Result<G, E>,
    ) -> Result<&mut (GraphKey, G), E> {
        let candidates = (0..self.entries.len()).filter(|&index| self.entries[index].0.can_run(shape));
        let entry = match candidates.min_by_key(|&index| self.entries[index].0.get_max_batch_size()) {
            Some(index) => self.entries.remove(index),
            None => {
                let key = shape.create_key();
                self.evict_for(key.get_max_batch_size());
                let graph = capture(&key)?;
                (key, graph)
            }
        };
        Ok(self.entries.push_mut(entry))
    }

    fn evict_for(&mut self, new_row_count: usize) {
        let count_rows =
            |entries: &[(GraphKey, G)]| entries.iter().map(|(key, _)| key.get_max_batch_size()).sum::<usize>();
        while self.entries.len() >= MAX_CACHED_GRAPHS
            || (!self.entries.is_empty() && count_rows(&self.entries) + new_row_count > MAX_CACHED_ROWS)
        {
            self.entries.remove(0);
        }
    }

    /// Drops the graphs that read the weights of `adapter`.
    pub fn remove_adapter(&mut self, adapter: AdapterId) {
        self.entries.retain(|(key, _)| key.adapter != adapter);
    }
}

#[test]
fn graphs_are_reused_within_a_bucket_and_evicted_in_lru_order() {
    let mut cache = GraphCache::default();
    let mut capture_count = 0;
    let mut run_step = |adapter: u64, batch_size: usize, length: usize| {
        let lengths = DecodeLengths { current: length, max: 1 << 20 };
        let shape = DecodeShape { adapter: AdapterId(adapter), dp_batch_sizes: &[batch_size, 0], lengths };
        let capture = |_: &GraphKey| {
            capture_count += 1;
            Ok::<_, ()>(capture_count)
        };
        let (key, graph_index) = cache.get_or_capture(&shape, capture).unwrap();
        assert_eq!(key.dp_batch_sizes[1], 1);
        (*graph_index, key.dp_batch_sizes[0], key.max_sequence_length)
    };
    assert_eq!(run_step(0, 125, 600), (1, 128, 1024));
    assert_eq!(run_step(0, 97, 1024), (1, 128, 1024));
    assert_eq!(run_step(0, 96, 600), (2, 96, 1024));
    assert_eq!(run_step(1, 3, 600), (3, 4, 1024));
    assert_eq!(run_step(0, 128, 1025), (4, 128, 2048));
    assert_eq!(run_step(1, 4, 10), (3, 4, 1024));
    assert_eq!(run_step(0, 1020, 10), (5, 1024, 1024));
    assert_eq!(run_step(1, 4, 10), (6, 4, 1024));
}
