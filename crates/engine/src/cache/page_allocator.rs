//! Reference-counted pages of KV cache slots.
//!
//! Prefixes are shared token by token, so several radix nodes and a request can each own a part of one page. A
//! reference is pinned while a running request depends on it. Evicting nodes frees every page that is not pinned.

use std::ops::Range;

/// The number of slots in a page.
pub const PAGE_SIZE: usize = 16;
/// The slot that padding rows write. Its page is never allocated.
pub const DUMMY_SLOT: u32 = 0;

#[derive(Clone, Copy, Default)]
struct Page {
    reference_count: u32,
    pin_count: u32,
    /// Bit `i` is set once a forward pass has been scheduled that writes slot `i`.
    written_mask: u16,
}

pub struct PageAllocator {
    /// The dummy page, and each page that has ever been allocated.
    pages: Vec<Page>,
    /// Freed pages are reused before new ones, so that a CPU touches as little memory as possible.
    free_pages: Vec<u32>,
    capacity: usize,
    pinned_count: usize,
}

/// Returns the number of slots in a KV cache of `page_count` pages, the dummy page included.
pub fn get_slot_count(page_count: usize) -> usize {
    (page_count + 1) * PAGE_SIZE
}

pub fn get_page_slots(page: u32) -> Range<u32> {
    page * PAGE_SIZE as u32..(page + 1) * PAGE_SIZE as u32
}

fn get_page_index(slot: u32) -> usize {
    slot as usize / PAGE_SIZE
}

/// Returns the page of each run of `slots` that lies within one page.
fn list_pages(slots: &[u32]) -> impl Iterator<Item = usize> {
    slots.chunk_by(|&left, &right| get_page_index(left) == get_page_index(right)).map(|run| get_page_index(run[0]))
}

impl Default for PageAllocator {
    fn default() -> Self {
        Self { pages: vec![Page::default()], free_pages: Vec::new(), capacity: 0, pinned_count: 0 }
    }
}

impl PageAllocator {
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn pinned_count(&self) -> usize {
        self.pinned_count
    }

    pub fn grow_capacity(&mut self, capacity: usize) {
        assert!(capacity >= self.capacity);
        self.capacity = capacity;
    }

    /// Returns the number of pages that have ever been allocated. They are the first pages of the cache.
    pub fn get_touched_count(&self) -> usize {
        self.pages.len() - 1
    }

    /// Returns the number of pages that are free or that eviction can free.
    pub fn get_available_count(&self) -> usize {
        self.capacity - self.pinned_count
    }

    /// Returns the number of pages that only eviction can free.
    pub fn get_evictable_count(&self) -> usize {
        self.get_touched_count() - self.free_pages.len() - self.pinned_count
    }

    /// Returns a free page with one pinned reference.
    pub fn allocate_page(&mut self) -> Option<u32> {
        if self.free_pages.is_empty() && self.get_touched_count() < self.capacity {
            self.free_pages.push(self.pages.len() as u32);
            self.pages.push(Page::default());
        }
        let page = self.free_pages.pop()?;
        self.pages[page as usize] = Page { reference_count: 1, pin_count: 1, written_mask: 0 };
        self.pinned_count += 1;
        Some(page)
    }

    /// Adds an unpinned reference to each page of `slots`.
    pub fn retain_pages(&mut self, slots: &[u32]) {
        list_pages(slots).for_each(|page| self.pages[page].reference_count += 1);
    }

    /// Removes an unpinned reference from each page of `slots`.
    pub fn release_pages(&mut self, slots: &[u32]) {
        for page in list_pages(slots) {
            self.pages[page].reference_count -= 1;
            if self.pages[page].reference_count == 0 {
                self.free_pages.push(page as u32);
            }
        }
    }

    pub fn pin_pages(&mut self, slots: &[u32]) {
        for page in list_pages(slots) {
            self.pinned_count += usize::from(self.pages[page].pin_count == 0);
            self.pages[page].pin_count += 1;
        }
    }

    pub fn unpin_pages(&mut self, slots: &[u32]) {
        for page in list_pages(slots) {
            self.pages[page].pin_count -= 1;
            self.pinned_count -= usize::from(self.pages[page].pin_count == 0);
        }
    }

    pub fn is_written(&self, slot: u32) -> bool {
        self.pages[get_page_index(slot)].written_mask >> (slot as usize % PAGE_SIZE) & 1 == 1
    }

    pub fn mark_written(&mut self, slots: &[u32]) {
        slots
            .iter()
            .for_each(|&slot| self.pages[get_page_index(slot)].written_mask |= 1 << (slot as usize % PAGE_SIZE));
    }

    /// Checks the counts against the slots of all `owners`, each with whether it is pinned.
    #[cfg(test)]
    pub fn check_integrity<'a>(&self, owners: impl Iterator<Item = (&'a [u32], bool)>) {
        let mut expected = vec![(0, 0); self.pages.len()];
        for (slots, is_pinned) in owners {
            for page in list_pages(slots) {
                expected[page].0 += 1;
                expected[page].1 += u32::from(is_pinned);
            }
        }
        let actual: Vec<_> = self.pages.iter().map(|page| (page.reference_count, page.pin_count)).collect();
        assert_eq!(actual, expected, "reference and pin counts");
        assert_eq!(expected[0], (0, 0), "the dummy page has no owner");
        assert_eq!(self.pinned_count, expected.iter().filter(|(_, pin_count)| *pin_count > 0).count());
        let mut free_pages = self.free_pages.clone();
        free_pages.sort_unstable();
        let unreferenced_pages = (1..self.pages.len() as u32).filter(|&page| expected[page as usize].0 == 0);
        assert_eq!(free_pages, unreferenced_pages.collect::<Vec<_>>());
        assert!(self.get_touched_count() <= self.capacity);
    }
}
