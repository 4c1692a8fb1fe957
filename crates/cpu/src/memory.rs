//! The free memory of the host, and the freed pages that mimalloc, the allocator of the executables, retains.
#![allow(unsafe_code, reason = "mimalloc's options are set through C functions")]

use std::ffi::c_long;

use common::{MemoryQueryError, get_available_host_bytes};
use libmimalloc_sys::{mi_collect, mi_option_purge_delay, mi_option_set_default, mi_process_info};

const PURGE_DELAY_MILLISECONDS: c_long = 60_000;

/// Makes the allocator retain freed pages for a minute.
///
/// By default it returns them to the operating system after a second, so every step would page-fault on its
/// activations again.
pub fn retain_freed_pages() {
    // SAFETY: the call stores one integer, and mimalloc works with either the old or the new value.
    unsafe { mi_option_set_default(mi_option_purge_delay, PURGE_DELAY_MILLISECONDS) }
}

/// Returns freed pages to the operating system now. The allocator does not do so while the process is idle.
pub fn release_freed_pages() {
    // SAFETY: `mi_collect` may be called from any thread at any time.
    unsafe { mi_collect(true) }
}

/// Returns the free memory of the host.
///
/// Retained pages count as used, so they are released first if they could amount to a fifth of the result.
pub(crate) fn get_available_bytes() -> Result<usize, MemoryQueryError> {
    let free_bytes = get_available_host_bytes()?;
    if get_peak_resident_bytes() <= free_bytes / 4 {
        return Ok(free_bytes);
    }
    release_freed_pages();
    get_available_host_bytes()
}

fn get_peak_resident_bytes() -> usize {
    let mut peak_bytes = 0;
    let null = std::ptr::null_mut();
    // SAFETY: `mi_process_info` writes only through the pointers that are not null.
    unsafe { mi_process_info(null, null, null, null, &mut peak_bytes, null, null, null) };
    peak_bytes
}

#[cfg(test)]
mod tests {
    use libmimalloc_sys::mi_option_get;

    use super::*;

    #[test]
    fn retain_freed_pages_raises_purge_delay_from_one_second() {
        // SAFETY: the call reads one integer.
        let get_purge_delay = || unsafe { mi_option_get(mi_option_purge_delay) };
        assert_eq!(get_purge_delay(), 1000);
        retain_freed_pages();
        assert_eq!(get_purge_delay(), PURGE_DELAY_MILLISECONDS);
    }
}
