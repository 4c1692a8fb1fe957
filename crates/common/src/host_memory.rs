//! The free memory of the host.

use sysinfo::{MemoryRefreshKind, RefreshKind, System};

/// The operating system did not report its memory.
#[derive(Debug, thiserror::Error)]
#[error("failed to read the free memory of the host")]
pub struct MemoryQueryError(#[source] sysinfo::Error);

/// Returns the memory that this process can still allocate, including reclaimable page cache, within its cgroup's limit.
pub fn get_available_host_bytes() -> Result<usize, MemoryQueryError> {
    let system = System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::everything()))
        .map_err(MemoryQueryError)?;
    let cgroup_bytes = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    Ok(system.available_memory().min(cgroup_bytes) as usize)
}
