//! Counters of allocated bytes.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// The current and the peak number of allocated bytes.
#[derive(Default)]
pub struct MemoryTracker {
    allocated_bytes: AtomicUsize,
    peak_bytes: AtomicUsize,
}

/// A number of bytes that count as allocated until the value is dropped.
pub struct Allocation {
    byte_count: usize,
    tracker: Arc<MemoryTracker>,
}

impl MemoryTracker {
    pub fn allocate_bytes(self: &Arc<Self>, byte_count: usize) -> Allocation {
        let allocated_bytes = self.allocated_bytes.fetch_add(byte_count, Relaxed) + byte_count;
        self.raise_peak_bytes(allocated_bytes);
        Allocation { byte_count, tracker: Arc::clone(self) }
    }

    pub fn allocated_bytes(&self) -> usize {
        self.allocated_bytes.load(Relaxed)
    }

    pub fn peak_bytes(&self) -> usize {
        self.peak_bytes.load(Relaxed)
    }

    /// Sets the peak to at least `byte_count`.
    pub fn raise_peak_bytes(&self, byte_count: usize) {
        self.peak_bytes.fetch_max(byte_count, Relaxed);
    }

    pub fn reset_peak_bytes(&self) {
        self.peak_bytes.store(self.allocated_bytes(), Relaxed);
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.tracker.allocated_bytes.fetch_sub(self.byte_count, Relaxed);
    }
}
