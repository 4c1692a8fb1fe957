//! The host's side of the device-resident page table, which maps each position of each running request to its slot.
//!
//! A request has one row. Only new entries go to the device, so a decode step's host work does not grow with context.

use ops::PageTableEntry;

/// The offset of an entry that belongs to no row and stays 0, the dummy slot.
pub const DUMMY_TABLE_OFFSET: usize = 0;
/// The entries before the first row. The count keeps rows aligned to 256 bytes.
const RESERVED_ENTRY_COUNT: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PageTableShape {
    pub row_count: usize,
    pub row_length: usize,
}

impl PageTableShape {
    pub fn get_entry_count(self) -> usize {
        RESERVED_ENTRY_COUNT + self.row_count * self.row_length
    }
}

#[derive(Default)]
pub struct PageTable {
    shape: PageTableShape,
    free_rows: Vec<usize>,
    /// Not yet sent to the device.
    pending_entries: Vec<PageTableEntry>,
}

impl PageTable {
    pub fn shape(&self) -> PageTableShape {
        self.shape
    }

    /// Replaces the table by a larger, empty one. Allocated rows stay allocated, and must be written again.
    pub fn grow_table(&mut self, shape: PageTableShape) {
        assert!(shape.row_count >= self.shape.row_count && shape.row_length >= self.shape.row_length);
        self.free_rows.extend((self.shape.row_count..shape.row_count).rev());
        self.shape = shape;
        self.pending_entries.clear();
    }

    pub fn allocate_row(&mut self) -> usize {
        self.free_rows.pop().expect("the table has a row for each running request")
    }

    pub fn free_row(&mut self, row: usize) {
        // One update must not write an entry twice, since the device writes entries in no particular order.
        let indices = self.get_row_offset(row)..self.get_row_offset(row + 1);
        self.pending_entries.retain(|entry| !indices.contains(&(entry.index as usize)));
        self.free_rows.push(row);
    }

    pub fn get_row_offset(&self, row: usize) -> usize {
        RESERVED_ENTRY_COUNT + row * self.shape.row_length
    }

    /// Maps the positions of `row` from `first_position` on to `slots`.
    pub fn write_entries(&mut self, row: usize, first_position: usize, slots: &[u32]) {
        assert!(first_position + slots.len() <= self.shape.row_length);
        let first_index = (self.get_row_offset(row) + first_position) as u32;
        self.pending_entries.extend((first_index..).zip(slots).map(|(index, &slot)| PageTableEntry { index, slot }));
    }

    pub fn take_pending_entries(&mut self) -> Vec<PageTableEntry> {
        std::mem::take(&mut self.pending_entries)
    }
}
