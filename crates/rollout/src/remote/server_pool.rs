//! The rollout servers of a run: their health, and the policy version that each has loaded.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use common::{format_error_chain, get_runtime};
use engine::{AdapterId, Engine, ModelFiles};
use futures_util::future::join_all;
use ops::Device;
use protocol::authentication::read_bearer_token;
use protocol::weight_update::ModelFingerprint;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::client::{HttpSettings, ServerClient};
use super::policy_version::{PolicyVersion, get_version_name_prefix};
use super::weight_sync::WeightSync;
use crate::error::{Error, Result, ServerError};

const MAX_HEALTH_TIMEOUT: Duration = Duration::from_secs(30);
const HEALTH_CHECKS_PER_TIMEOUT: u32 = 6;
/// Idle connections expire before a server closes them, so that no request is sent on a connection that is closing.
const IDLE_CONNECTION_TIMEOUT: Duration = Duration::from_secs(2);
/// The timeout of unloading the last adapter at the end of a run, which is best effort.
const UNLOAD_TIMEOUT: Duration = Duration::from_secs(2);

/// The settings of a [`ServerPool`].
#[derive(Clone, Debug)]
pub struct ServerPoolConfig {
    /// The base URL of each server.
    pub urls: Vec<String>,
    /// How long a rollout waits while no server is ready.
    pub timeout: Duration,
    /// The maximum number of samples in flight on one server.
    pub max_concurrency: usize,
}

/// The rollout servers of a run. Dropping the pool unloads the run's adapters from them.
pub struct ServerPool {
    pub(super) config: ServerPoolConfig,
    pub(super) servers: Vec<Arc<Server>>,
    pub(super) max_position_embeddings: usize,
    /// The number of samples that have been requested again.
    pub(super) retry_count: AtomicUsize,
    versions_directory: PathBuf,
}

/// One server, and its state between rollouts.
pub(super) struct Server {
    pub client: ServerClient,
    weight_sync: Arc<WeightSync>,
    /// Whether the server responded to the last request.
    is_up: AtomicBool,
    /// The name of the version that was last loaded on the server.
    loaded_version: Mutex<Option<String>>,
    /// Notified when a health check times out. This fails all requests that are in flight.
    unresponsive: Notify,
}

impl ServerPool {
    /// Creates a pool for the model of `engine`, without contacting the servers. Policy versions will be written to
    /// `versions_directory`.
    pub fn new<D: Device>(config: ServerPoolConfig, engine: &Engine<D>, versions_directory: PathBuf) -> Result<Self> {
        common::raise_open_file_limit();
        // Without redirects and proxies, the token and the weights reach only the servers that the user named.
        let builder = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none()).no_proxy();
        let http_settings = Arc::new(HttpSettings {
            client: builder.pool_idle_timeout(IDLE_CONNECTION_TIMEOUT).build().map_err(Error::HttpClient)?,
            bearer_token: read_bearer_token()?,
            health_timeout: config.timeout.min(MAX_HEALTH_TIMEOUT),
        });
        let model = engine.model();
        let model_name = &model.metadata().get_pinned_base_model();
        let files = ModelFiles::open(model_name)?;
        let weight_sync = Arc::new(WeightSync {
            version_name_prefix: get_version_name_prefix(&versions_directory),
            model_name: model_name.clone(),
            model_fingerprint: ModelFingerprint { is_nvfp4: files.is_nvfp4(), digest: files.compute_weights_digest()? },
            linears: model.config().get_linear_specs(),
        });
        let create_server = |url: &String| Server {
            client: ServerClient::new(url.clone(), Arc::clone(&http_settings)),
            weight_sync: Arc::clone(&weight_sync),
            is_up: AtomicBool::new(true),
            loaded_version: Mutex::default(),
            unresponsive: Notify::new(),
        };
        Ok(Self {
            servers: config.urls.iter().map(create_server).map(Arc::new).collect(),
            config,
            max_position_embeddings: model.config().max_position_embeddings,
            retry_count: AtomicUsize::new(0),
            versions_directory,
        })
    }

    /// Writes the current weights of `policy` as the version of `step`. A server loads it when a rollout needs it.
    pub fn write_version<D: Device>(
        &self,
        engine: &mut Engine<D>,
        policy: AdapterId,
        step: usize,
    ) -> Result<PolicyVersion> {
        PolicyVersion::write_from_engine(engine, policy, &self.versions_directory, step)
    }

    /// Returns the number of samples that have been requested again since the last call.
    pub fn take_retry_count(&self) -> usize {
        self.retry_count.swap(0, Ordering::Relaxed)
    }

    /// Returns the number of servers, including those that are down.
    pub fn get_server_count(&self) -> usize {
        self.servers.len()
    }
}

impl Drop for ServerPool {
    fn drop(&mut self) {
        let live_servers = self.servers.iter().filter(|server| server.is_up());
        let unloads = join_all(live_servers.map(|server| server.weight_sync.unload_adapters(&server.client, None)));
        _ = get_runtime().block_on(async { timeout(UNLOAD_TIMEOUT, unloads).await });
    }
}

impl Server {
    pub fn is_up(&self) -> bool {
        self.is_up.load(Ordering::Relaxed)
    }

    /// Records that the server is down because of `error`.
    pub fn mark_down(&self, error: &ServerError) {
        if self.is_up.swap(false, Ordering::Relaxed) {
            warn!("{}: {}; it gets no requests until it is up", self.client.url, format_error_chain(error));
        }
    }

    pub fn lock_loaded_version(&self) -> MutexGuard<'_, Option<String>> {
        self.loaded_version.lock().expect("the lock is held only to read or assign")
    }

    /// Awaits `request`, unless a health check times out first.
    pub async fn run_while_responsive<T>(
        &self,
        request: impl Future<Output = Result<T, ServerError>>,
    ) -> Result<T, ServerError> {
        tokio::select! {
            result = request => result,
            () = self.unresponsive.notified() => Err(ServerError::Unresponsive),
        }
    }

    /// Makes one attempt to load `version`.
    pub async fn sync_weights(&self, version: &PolicyVersion) -> Result<(), ServerError> {
        let model_info = self.client.fetch_model_info().await?;
        if !self.is_up.swap(true, Ordering::Relaxed) {
            info!("{} is up", self.client.url);
        }
        self.run_while_responsive(self.weight_sync.load_version(&self.client, model_info, version)).await
    }

    /// Checks the server's health periodically, because a host that freezes or loses its network closes no connection.
    pub async fn monitor_health(&self) -> ! {
        loop {
            sleep(self.client.settings.health_timeout / HEALTH_CHECKS_PER_TIMEOUT).await;
            if self.client.is_unresponsive().await {
                self.unresponsive.notify_waiters();
            }
        }
    }
}
