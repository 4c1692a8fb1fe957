//! The allocator of the extension module.

// With the system allocator, every large tensor page-faults anew.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// When dropped after a model, it returns that model's memory to the system, since the process lives on.
pub struct MemoryReleaseGuard;

impl Drop for MemoryReleaseGuard {
    fn drop(&mut self) {
        cpu::release_freed_pages();
    }
}
