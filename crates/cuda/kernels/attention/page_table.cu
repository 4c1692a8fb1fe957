// Incremental updates of the device-resident page table.
#include "common/common.cuh"

struct PageTableEntry {
  u32 index;
  u32 slot;
};

struct UpdatePageTableArguments {
  u32* page_table;
  const PageTableEntry* entries;
  int entry_count;
};

// A thread writes one entry. The indices of the entries are distinct.
KERNEL update_page_table(UpdatePageTableArguments args) {
  wait_for_previous_kernel();
  if (get_global_thread_index() >= args.entry_count) return;
  PageTableEntry entry = args.entries[get_global_thread_index()];
  args.page_table[entry.index] = entry.slot;
}
