//! The engine's state, its construction, and the release of the KV cache, on which all groups of methods depend.

use std::collections::BTreeSet;

use common::{CancellationToken, format_error_chain};
use distributed::{RankContext, RpcChannel};
use model::Model;
use ops::Device;

use crate::adapter_id::AdapterId;
use crate::config::{EngineConfig, EngineLimits};
use crate::error::{Error, Result};
use crate::executor::Executor;
use crate::generator::Generator;
use crate::memory_manager::MemoryManager;
use crate::memory_planner::get_memory_budget;
use crate::request::RequestOutput;
use crate::worker::load_model;

/// One copy of a model's weights, on any number of ranks, with any number of adapters.
///
/// It lives on rank 0, while the other ranks are in [`run_worker`](crate::run_worker).
pub struct Engine<D: Device> {
    /// A change takes effect at the next call, and releases the KV cache.
    pub limits: EngineLimits,
    /// Once it is cancelled, methods that run the model return [`Error::Cancelled`] before their next forward pass.
    pub cancellation_token: CancellationToken,
    /// The tokenizer files that are saved with each checkpoint.
    pub tokenizer_overrides: checkpoint::TokenizerOverrides,
    pub(super) executor: Executor<D>,
    pub(super) generator: Generator,
    pub(super) memory: MemoryManager,
    /// The limits for which the KV cache was sized.
    pub(super) kv_cache_limits: EngineLimits,
    /// Outputs that the next `step` returns.
    pub(super) pending_outputs: Vec<RequestOutput>,
    pub(super) last_adapter_id: AdapterId,
    /// Adapters that were removed while they had unfinished requests.
    pub(super) retired_adapters: BTreeSet<AdapterId>,
}

impl<D: Device> Engine<D> {
    /// Loads the model on all ranks.
    pub fn new(RankContext { device, mut rpc }: RankContext<D>, config: &EngineConfig) -> Result<Self> {
        rpc.broadcast_from_driver(|| Ok::<_, Error>(config.clone()))?;
        let model = load_model(device, config).inspect_err(|error| rpc.report_failure(&format_error_chain(error)))?;
        Ok(Self::from_model(model, rpc))
    }

    /// Wraps rank 0's shard of a loaded model. Other ranks call [`run_worker_loop`](crate::run_worker_loop).
    pub fn from_model(model: Model<D>, rpc: RpcChannel) -> Self {
        let limits = EngineLimits::for_device::<D>();
        Self {
            limits,
            cancellation_token: CancellationToken::new(),
            tokenizer_overrides: Default::default(),
            generator: Generator::new(model.rank().config.dp_size()),
            executor: Executor::new(model, rpc),
            memory: MemoryManager::default(),
            kv_cache_limits: limits,
            pending_outputs: Vec::new(),
            last_adapter_id: AdapterId::BASE,
            retired_adapters: BTreeSet::new(),
        }
    }

    /// Returns rank 0's shard of the model.
    pub fn model(&self) -> &Model<D> {
        self.executor.model()
    }

    /// Frees the KV cache, cached prefixes included. Unfinished requests recompute their tokens, to the same bits.
    ///
    /// Other methods do this by themselves when they need the memory.
    pub fn release_kv_cache(&mut self) -> Result<()> {
        self.memory.on_kv_cache_released();
        self.generator.release_kv_cache(&mut self.executor)
    }

    /// Returns the memory budget, after releasing the KV cache if it is below `required_bytes` with it.
    pub(super) fn reclaim_memory(&mut self, required_bytes: usize) -> Result<usize> {
        let budget_bytes = get_memory_budget(self.executor.get_available_bytes()?);
        if budget_bytes >= required_bytes || self.generator.get_page_count() == 0 {
            return Ok(budget_bytes);
        }
        self.release_kv_cache()?;
        Ok(get_memory_budget(self.executor.get_available_bytes()?))
    }

    pub(super) fn allocate_adapter_id(&mut self) -> AdapterId {
        self.last_adapter_id.0 += 1;
        self.last_adapter_id
    }

    /// Checks that `id` is loaded and has not been removed.
    pub(super) fn validate_adapter(&self, id: AdapterId) -> Result<()> {
        match self.retired_adapters.contains(&id) {
            true => Err(Error::UnknownAdapter(id)),
            false => self.executor.worker.adapters.get(id).map(drop),
        }
    }
}
