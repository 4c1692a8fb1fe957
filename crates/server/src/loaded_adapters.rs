//! Loading, replacing, unloading and evicting the adapters that requests name.

use std::time::{Duration, Instant};

use common::{ErrorKind, HasErrorKind};
use engine::AdapterId;
use ops::Device;
use protocol::weight_update::is_policy_version_name;
use tracing::info;

use crate::api_error::{ApiError, Result};
use crate::engine_client::WeightFiles;
use crate::loaded_model::LoadedModel;
use crate::model_registry::{Policy, PolicyVersion, SharedRegistry};

/// A trainer has this long after loading or using its adapter to send a request, before it can be evicted.
const MIN_IDLE_TIME: Duration = Duration::from_secs(2);

/// Changes the adapters of an engine and of its registry together.
pub struct LoadedAdapters<'a, D: Device> {
    pub model: &'a mut LoadedModel<D>,
    pub registry: &'a SharedRegistry,
    pub max_count: usize,
}

impl<D: Device> LoadedAdapters<'_, D> {
    /// Loads `files` as `name`. Requests use a previous adapter of that name until this one is ready. Loading the same
    /// files again has no effect, so that clients can retry.
    ///
    /// A killed trainer does not unload its adapter, so the idle adapters of trainers are evicted when the count or the
    /// memory is exhausted. A trainer that is still alive loads its adapter again.
    pub fn load_adapter(&mut self, name: String, files: WeightFiles) -> Result<PolicyVersion> {
        let previous = self.registry.lock_write().use_adapter(&name).ok();
        if let Some(policy) =
            previous.as_ref().filter(|policy| policy.version.checksum.as_ref() == Some(&files.checksum))
        {
            return Ok(policy.version.clone());
        }
        if previous.is_none() && self.count_adapters() == self.max_count && self.find_evictable_adapter().is_none() {
            let max_count = self.max_count;
            return Err(match self.registry.lock_read().adapters.keys().any(|name| is_policy_version_name(name)) {
                true => ApiError::AdaptersInUse { max_count },
                false => ApiError::TooManyAdapters { max_count },
            });
        }
        let adapter_id = self.load_into_engine(&files)?;
        if previous.is_none() && self.count_adapters() == self.max_count {
            self.evict_adapter()?;
        }
        let version = PolicyVersion {
            adapter_name: Some(name.clone()),
            weight_version: self.model.default_policy.version.weight_version.clone(),
            checksum: Some(files.checksum.clone()),
        };
        info!(name, "loaded an adapter");
        let policy = Policy { adapter_id, version: version.clone(), last_use_time: Instant::now() };
        let replaced = self.registry.lock_write().adapters.insert(name, policy);
        replaced.map_or(Ok(()), |policy| self.model.engine.remove_adapter(policy.adapter_id))?;
        Ok(version)
    }

    /// The samples that use the adapter continue; the engine frees it after the last one.
    pub fn unload_adapter(&mut self, name: &str) -> Result<PolicyVersion> {
        let policy = self.registry.lock_write().adapters.remove(name);
        let policy = policy.ok_or_else(|| ApiError::UnknownModel { name: name.into() })?;
        self.model.engine.remove_adapter(policy.adapter_id)?;
        info!(name, "unloaded an adapter");
        Ok(policy.version)
    }

    fn count_adapters(&self) -> usize {
        self.registry.lock_read().adapters.len()
    }

    fn load_into_engine(&mut self, files: &WeightFiles) -> Result<AdapterId> {
        loop {
            match self.model.load_adapter(&files.directory) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory && self.evict_adapter()? => {}
                result => return Ok(result?),
            }
        }
    }

    /// Returns the name of the least recently used among the idle adapters of trainers.
    fn find_evictable_adapter(&self) -> Option<String> {
        let registry = self.registry.lock_read();
        let evictable = registry.adapters.iter().filter(|(name, policy)| {
            is_policy_version_name(name)
                && policy.last_use_time.elapsed() >= MIN_IDLE_TIME
                && !self.model.engine.has_requests_on(policy.adapter_id)
        });
        evictable.min_by_key(|(_, policy)| policy.last_use_time).map(|(name, _)| name.clone())
    }

    /// Returns whether there was an adapter to evict.
    fn evict_adapter(&mut self) -> Result<bool> {
        Ok(self.find_evictable_adapter().map(|name| self.unload_adapter(&name)).transpose()?.is_some())
    }
}
