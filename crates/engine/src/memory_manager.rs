//! Divides free device memory between the KV cache and activations at run time.

use ops::Device;

use crate::adapter_id::AdapterId;
use crate::cache::PAGE_SIZE;
use crate::config::EngineLimits;
use crate::error::{Error, Result};
use crate::executor::Executor;
use crate::memory_planner::{MemoryProfiler, get_memory_budget};

#[derive(Default)]
pub struct MemoryManager {
    /// Created on first use.
    profiler: Option<MemoryProfiler>,
    /// The size up to which the present KV cache may grow. It is not measured anew for each step: on a CPU, pages that
    /// are allocated but untouched still count as free.
    max_page_count: Option<usize>,
    /// Memory has been allocated since `max_page_count` was measured.
    is_limit_stale: bool,
}

impl MemoryManager {
    /// Returns the profiler, which then knows the shape of `adapter`.
    pub fn get_profiler<D: Device>(
        &mut self,
        executor: &Executor<D>,
        adapter: AdapterId,
    ) -> Result<&mut MemoryProfiler> {
        if self.profiler.is_none() {
            self.profiler = Some(MemoryProfiler::from_model(executor.model())?);
        }
        let profiler = self.profiler.as_mut().expect("it was just created");
        if !profiler.has_adapter(adapter) {
            let lora = &executor.worker.adapters.get(adapter)?.lora;
            profiler.add_adapter(adapter, &lora.get_specs(), lora.mode())?;
        }
        Ok(profiler)
    }

    /// Forgets the shape of an adapter that was removed or replaced.
    pub fn remove_adapter(&mut self, adapter: AdapterId) {
        self.profiler.iter_mut().for_each(|profiler| profiler.remove_adapter(adapter));
    }

    pub fn on_kv_cache_released(&mut self) {
        self.max_page_count = None;
    }

    pub fn on_memory_allocated(&mut self) {
        self.is_limit_stale = true;
    }

    /// Returns the number of pages to which a KV cache of `page_count` pages may grow.
    pub fn get_max_page_count<D: Device>(
        &mut self,
        executor: &mut Executor<D>,
        limits: EngineLimits,
        page_count: usize,
        max_sequence_length: usize,
    ) -> Result<usize> {
        if let Some(max_page_count) = self.max_page_count.filter(|_| !self.is_limit_stale) {
            return Ok(max_page_count);
        }
        let budget_bytes = get_memory_budget(executor.get_available_bytes()?);
        let profiler = self.get_profiler(executor, AdapterId::BASE)?;
        let max_sequence_length = max_sequence_length.min(limits.kv_cache_tokens.unwrap_or(usize::MAX));
        let measured_count = page_count + profiler.count_fitting_pages(max_sequence_length, limits, budget_bytes)?;
        self.is_limit_stale = false;
        let upper_bound = self.max_page_count.or(limits.kv_cache_tokens.map(|token_count| token_count / PAGE_SIZE));
        Ok(*self.max_page_count.insert(measured_count.min(upper_bound.unwrap_or(usize::MAX))))
    }
}

/// Checks that a sequence of `token_count` tokens fits in a KV cache of `page_count` pages.
pub fn validate_kv_capacity<D: Device>(executor: &Executor<D>, token_count: usize, page_count: usize) -> Result<()> {
    if token_count.div_ceil(PAGE_SIZE) <= page_count {
        return Ok(());
    }
    Err(Error::KvCacheTooSmall {
        required_tokens: token_count.next_multiple_of(PAGE_SIZE),
        available_tokens: page_count * PAGE_SIZE,
        bytes_per_token: executor.model().get_cache_specs().iter().map(|spec| spec.bytes_per_token()).sum(),
    })
}
