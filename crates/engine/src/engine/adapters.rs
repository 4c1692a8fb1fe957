//! Adding, removing and inspecting adapters.

use common::{ErrorKind, HasErrorKind};
use model::{AdapterMode, AdapterSource, LoraAdapter};
use ops::Device;

use super::state::Engine;
use crate::adapter_id::AdapterId;
use crate::command::WorkerCommand;
use crate::error::{Error, Result};

impl<D: Device> Engine<D> {
    /// Loads an adapter on all ranks. In [`AdapterMode::Inference`] it holds only its bf16 weights.
    pub fn add_adapter(&mut self, source: &AdapterSource, mode: AdapterMode) -> Result<AdapterId> {
        let id = self.allocate_adapter_id();
        self.register_adapter(id, WorkerCommand::AddAdapter { id, source: source.clone(), mode })
    }

    /// Adds a frozen copy of the model's present weights: the reference policy of full-weight training.
    pub fn snapshot_base_weights(&mut self) -> Result<AdapterId> {
        let id = self.allocate_adapter_id();
        self.register_adapter(id, WorkerCommand::SnapshotWeights(id))
    }

    /// Removes an adapter. Its unfinished requests continue, and its memory is freed after the last of them.
    pub fn remove_adapter(&mut self, id: AdapterId) -> Result<()> {
        self.validate_adapter(id)?;
        if id == AdapterId::BASE {
            return Err(Error::from_invalid_value("the adapter to remove", "the base model", "one that was added"));
        }
        self.retired_adapters.insert(id);
        self.free_retired_adapters()
    }

    /// Returns rank 0's shard of an adapter. That of [`AdapterId::BASE`] is empty.
    pub fn get_adapter(&self, id: AdapterId) -> Result<&LoraAdapter<D>> {
        self.validate_adapter(id)?;
        Ok(&self.executor.worker.adapters.get(id)?.lora)
    }

    /// Frees the removed adapters that have no requests left.
    pub(super) fn free_retired_adapters(&mut self) -> Result<()> {
        let unused_ids: Vec<_> =
            self.retired_adapters.extract_if(.., |&id| !self.generator.has_requests_on(id)).collect();
        unused_ids.into_iter().try_for_each(|id| self.free_adapter(id))
    }

    fn free_adapter(&mut self, id: AdapterId) -> Result<()> {
        self.generator.invalidate_adapter(id);
        self.memory.remove_adapter(id);
        self.executor.broadcast_command(WorkerCommand::RemoveAdapter(id)).map(drop)
    }

    /// Executes the `command` that creates the adapter `id`. After a failure on any rank, no rank has the adapter.
    fn register_adapter(&mut self, id: AdapterId, command: WorkerCommand) -> Result<AdapterId> {
        self.free_retired_adapters()?;
        self.memory.on_memory_allocated();
        let mut result = self.executor.broadcast_command(command.clone()).map(drop);
        if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory) {
            self.free_adapter(id)?;
            self.release_kv_cache()?;
            result = self.executor.broadcast_command(command).map(drop);
        }
        // The first error is the one to report.
        result.and_then(|()| self.validate_sampling_memory()).inspect_err(|_| _ = self.free_adapter(id))?;
        Ok(id)
    }

    fn validate_sampling_memory(&mut self) -> Result<()> {
        let profiler = self.memory.get_profiler(&self.executor, AdapterId::BASE)?;
        let required_bytes = profiler.get_sampling_reserve(self.generator.max_final_length(), self.limits)?;
        if self.reclaim_memory(required_bytes)? < required_bytes { Err(Error::AdapterTooLarge) } else { Ok(()) }
    }
}
