//! Host bookkeeping of the KV cache. A slot holds the keys and values of one token in every layer.

mod page_allocator;
mod page_table;
mod radix_cache;

pub use page_allocator::{DUMMY_SLOT, PAGE_SIZE, PageAllocator, get_page_slots, get_slot_count};
pub use page_table::{DUMMY_TABLE_OFFSET, PageTable, PageTableShape};
pub use radix_cache::{NodeId, RadixCache};
