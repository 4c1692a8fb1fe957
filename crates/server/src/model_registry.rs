//! The state that the engine loop writes and request handlers read.

use std::collections::BTreeMap;
use std::sync::{Arc, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::Instant;

use engine::AdapterId;
use protocol::weight_update::ModelFingerprint;

use crate::api_error::{ApiError, Result};

/// Identifies the weights and the adapter of a policy in responses.
#[derive(Clone, Default)]
pub struct PolicyVersion {
    pub adapter_name: Option<String>,
    pub weight_version: String,
    /// The checksum of the adapter's files, or else of the weights' files. The initial weights have none.
    pub checksum: Option<String>,
}

/// A policy that requests can sample from.
#[derive(Clone)]
pub struct Policy {
    pub adapter_id: AdapterId,
    pub version: PolicyVersion,
    /// When a request last loaded or named it.
    pub last_use_time: Instant,
}

/// What the engine currently has loaded, and its load.
#[derive(Default)]
pub struct ModelRegistry {
    /// The maximum length of a prompt plus its completion.
    pub max_sequence_length: usize,
    pub fingerprint: ModelFingerprint,
    /// The version of the policy for requests that name no adapter.
    pub default_version: PolicyVersion,
    pub adapters: BTreeMap<String, Policy>,
    /// The number of samples that are running or waiting in the engine.
    pub unfinished_sample_count: usize,
    /// The number of tokens sampled since the server started.
    pub sampled_token_count: usize,
}

impl ModelRegistry {
    /// Returns the adapter `name`, and records its use.
    pub fn use_adapter(&mut self, name: &str) -> Result<Policy> {
        let policy = self.adapters.get_mut(name).ok_or_else(|| ApiError::UnknownModel { name: name.into() })?;
        policy.last_use_time = Instant::now();
        Ok(policy.clone())
    }

    pub fn get_adapter_checksums(&self) -> BTreeMap<String, Option<String>> {
        self.adapters.iter().map(|(name, policy)| (name.clone(), policy.version.checksum.clone())).collect()
    }
}

/// A shared [`ModelRegistry`]. The engine loop locks it after every step, so guards must be short-lived.
#[derive(Clone, Default)]
pub struct SharedRegistry(Arc<RwLock<ModelRegistry>>);

impl SharedRegistry {
    pub fn lock_read(&self) -> RwLockReadGuard<'_, ModelRegistry> {
        self.0.read().expect("the engine loop has not panicked")
    }

    pub fn lock_write(&self) -> RwLockWriteGuard<'_, ModelRegistry> {
        self.0.write().expect("the engine loop has not panicked")
    }
}
