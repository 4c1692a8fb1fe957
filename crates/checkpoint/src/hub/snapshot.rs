//! One commit of a Hub model, whose files are downloaded on first use.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use common::{ProgressSpan, format_error_chain};
use rayon::prelude::*;
use reqwest::blocking::Client;
use tracing::info;

use super::cache::ModelCache;
use super::client::{HubClient, RemoteFile, create_http_client};
use super::download::{BYTES_PER_MEGABYTE, download_blob};
use super::model_id::{HubModelId, is_commit};
use super::settings::HubSettings;
use crate::error::{HubError, TransferError};
use crate::file_names::{MODEL_CONFIG_FILE, has_all_weights};

const MAX_CONCURRENT_DOWNLOADS: usize = 8;

pub(crate) struct HubSnapshot {
    pub repository_id: String,
    pub commit: String,
    settings: HubSettings,
    cache: ModelCache,
    /// Created on first use, because a cached model needs none.
    http_client: OnceLock<Client>,
    /// Set once the Hub has failed and the cache has been used instead, so that only one request waits for its timeout.
    is_unavailable: AtomicBool,
}

impl HubSnapshot {
    /// Resolves the revision of `id`, and downloads `config.json`. A cached branch or tag is never updated, so that a
    /// model does not change between a run and its resumption.
    pub fn open(id: HubModelId, settings: HubSettings) -> Result<Self, HubError> {
        let mut snapshot = Self {
            cache: ModelCache::new(&settings.cache_directory, &id.repository_id),
            repository_id: id.repository_id.clone(),
            commit: String::new(),
            is_unavailable: settings.is_offline.into(),
            settings,
            http_client: OnceLock::new(),
        };
        snapshot.commit = snapshot.resolve_revision(&id)?;
        snapshot.download_files(&[MODEL_CONFIG_FILE])?;
        Ok(snapshot)
    }

    pub fn get_path(&self) -> PathBuf {
        self.cache.get_snapshot_path(&self.commit)
    }

    /// Downloads `file_name` if the commit has it.
    ///
    /// Other tools do not always record that a file is absent. So if the Hub is unavailable and all weights are cached,
    /// the snapshot counts as complete.
    pub fn download_optional_file(&self, file_name: &str) -> Result<(), HubError> {
        match self.cache.read_file_existence(&self.commit, file_name) {
            Some(true) => return self.download_files(&[file_name]),
            None if !self.is_unavailable.load(Ordering::Relaxed) => {}
            _ => return Ok(()),
        }
        let has_fallback = has_all_weights(&self.get_path());
        match self.fetch_metadata(&self.commit, file_name, has_fallback) {
            Ok(Some(file)) => self.download_remote_files(&[file]),
            Ok(None) => {
                self.cache.mark_file_as_missing(&self.commit, file_name);
                Ok(())
            }
            Err(error) if has_fallback => {
                self.fall_back_to_cache(&error);
                Ok(())
            }
            Err(error) => Err(error),
        }
    }

    /// Downloads those of `file_names` that are not cached, concurrently. The commit must have all of them.
    pub fn download_files(&self, file_names: &[&str]) -> Result<(), HubError> {
        let uncached_names = Vec::from_iter(file_names.iter().filter(|name| !self.get_path().join(name).exists()));
        let files = map_concurrently(&uncached_names, |name| {
            let file = self.fetch_metadata(&self.commit, name, false)?;
            file.ok_or_else(|| HubError::MissingFile { file_name: name.to_string(), revision: self.commit.clone() })
        })?;
        self.download_remote_files(&files)
    }

    fn resolve_revision(&self, id: &HubModelId) -> Result<String, HubError> {
        let revision = &id.revision;
        if is_commit(revision) {
            return Ok(revision.to_lowercase());
        }
        if let Some(commit) = self.cache.read_reference(revision) {
            return Ok(commit);
        }
        // A download by commit hash leaves no reference in the cache.
        let cached_commits =
            if id.has_default_revision() { self.cache.list_commits(MODEL_CONFIG_FILE) } else { vec![] };
        match (self.fetch_metadata(revision, MODEL_CONFIG_FILE, !cached_commits.is_empty()), &cached_commits[..]) {
            (Ok(Some(file)), _) => {
                self.download_remote_files(std::slice::from_ref(&file))?;
                self.cache.write_reference(revision, &file.commit)?;
                Ok(file.commit)
            }
            (Ok(None), _) => {
                Err(HubError::MissingFile { file_name: MODEL_CONFIG_FILE.into(), revision: revision.clone() })
            }
            (Err(error), []) => Err(error),
            (Err(error), [commit]) => {
                if has_all_weights(&self.cache.get_snapshot_path(commit)) {
                    self.fall_back_to_cache(&error);
                }
                Ok(commit.clone())
            }
            (Err(error), _) => Err(HubError::AmbiguousCommit { commits: cached_commits, source: Box::new(error) }),
        }
    }

    fn fall_back_to_cache(&self, error: &HubError) {
        if !self.is_unavailable.swap(true, Ordering::Relaxed) {
            info!("using the cached files of {}: {}", self.repository_id, format_error_chain(error));
        }
    }

    /// With `has_fallback`, an unreachable Hub is not retried.
    fn fetch_metadata(
        &self,
        revision: &str,
        file_name: &str,
        has_fallback: bool,
    ) -> Result<Option<RemoteFile>, HubError> {
        self.call_client(file_name, |client| {
            let mut request = || client.fetch_metadata(revision, file_name);
            match has_fallback.then(&mut request) {
                None | Some(Err(TransferError::Status { .. })) => client.retry_request(file_name, request),
                Some(result) => result,
            }
        })
    }

    fn download_remote_files(&self, files: &[RemoteFile]) -> Result<(), HubError> {
        if files.is_empty() {
            return Ok(());
        }
        let megabytes = files.iter().map(|file| Some((file.byte_count? / BYTES_PER_MEGABYTE) as usize)).sum();
        let progress = ProgressSpan::new("downloading (MB)", megabytes);
        let download_file = |file: &RemoteFile| {
            let _lock = self.cache.lock_blob(&file.etag, &file.name)?;
            if self.cache.get_snapshot_path(&file.commit).join(&file.name).exists() {
                return Ok(());
            }
            let blob_path = self.cache.get_blob_path(&file.etag);
            if !blob_path.exists() {
                progress.set_detail(&file.name);
                self.call_client(&file.name, |client| download_blob(client, file, &blob_path, &progress))?;
            }
            Ok(self.cache.link_blob(&file.etag, &file.commit, &file.name)?)
        };
        map_concurrently(files, download_file).map(drop)
    }

    fn call_client<T>(
        &self,
        file_name: &str,
        request: impl FnOnce(&HubClient) -> Result<T, TransferError>,
    ) -> Result<T, HubError> {
        if self.settings.is_offline {
            return Err(HubError::NotCached { file_name: file_name.to_owned() });
        }
        let wrap_error = |source| HubError::Download { file_name: file_name.to_owned(), source: Box::new(source) };
        let http_client = match self.http_client.get() {
            Some(http_client) => http_client,
            None => {
                let http_client = create_http_client(&self.settings).map_err(wrap_error)?;
                self.http_client.get_or_init(|| http_client)
            }
        };
        request(&HubClient { http_client, settings: &self.settings, repository_id: &self.repository_id })
            .map_err(wrap_error)
    }
}

/// Calls `function` on dedicated threads, because it blocks on the network.
fn map_concurrently<T: Sync, R: Send>(
    items: &[T],
    function: impl Fn(&T) -> Result<R, HubError> + Sync,
) -> Result<Vec<R>, HubError> {
    if items.len() <= 1 {
        return items.iter().map(function).collect();
    }
    let dispatcher = tracing::dispatcher::get_default(Clone::clone);
    let call_function = |item| tracing::dispatcher::with_default(&dispatcher, || function(item));
    let thread_pool = rayon::ThreadPoolBuilder::new().num_threads(items.len().min(MAX_CONCURRENT_DOWNLOADS)).build()?;
    thread_pool.install(|| items.par_iter().with_max_len(1).map(call_function).collect())
}
