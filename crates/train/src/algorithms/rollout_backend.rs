//! Where rollouts run: on the trainer's engine, on rollout servers, or on rollout servers ahead of the trainer.

use std::path::PathBuf;
use std::sync::Arc;

use common::{CancellationToken, Cancelled, get_runtime};
use engine::{AdapterId, Engine};
use ops::Device;
use rollout::{
    GenerationSource, LocalSource, PolicyVersion, RemoteSource, RolloutPrefetcher, RolloutRequest, RolloutTiming,
    ServerPool, ServerPoolConfig, TrainingProgress, TrajectoryGenerator, TrajectoryGroup,
};
use tokio::sync::{Mutex, MutexGuard};

use super::interface::{StepOutput, TrainingState};
use crate::config::RlConfig;
use crate::data::ShuffledIndexSampler;
use crate::error::{Error, Result};

/// The generator stays locked for a whole rollout, so that an evaluation never overlaps a prefetched rollout, which
/// needs another policy version on the servers.
type SharedGenerator = Arc<Mutex<Box<dyn TrajectoryGenerator>>>;

/// A trajectory generator and the source of its completions.
pub(super) struct RolloutWorker<'a> {
    pub generator: &'a mut dyn TrajectoryGenerator,
    source: &'a mut dyn GenerationSource,
    /// The number of the trainer's devices, or of rollout servers, that generate the completions.
    pub device_count: usize,
}

impl RolloutWorker<'_> {
    /// Appends the groups of `request` to `groups`, ordered by their index and not by the time at which they finish.
    pub fn generate_groups(
        &mut self,
        request: RolloutRequest,
        groups: &mut Vec<TrajectoryGroup>,
    ) -> Result<RolloutTiming> {
        let timing = self.generator.generate_groups(self.source, request, &mut |group| groups.push(group))?;
        groups.sort_by_key(|group| group.index);
        Ok(timing)
    }
}

/// The result of the rollout phase of one step.
pub(super) struct RolloutBatch {
    /// The groups to train on.
    pub groups: Vec<TrajectoryGroup>,
    /// If servers generated the groups, the number of steps by which their policy was behind the trainer's.
    pub staleness: Option<usize>,
    /// The metrics and records of all groups, including those that were filtered out.
    pub output: StepOutput,
}

/// A batch from the prefetch thread, and the state of the index sampler after that batch.
struct PrefetchedBatch {
    batch: RolloutBatch,
    index_sampler: ShuffledIndexSampler,
}

/// The servers of a run, and the policy version to sample from.
#[derive(Clone)]
struct RemotePolicy {
    pool: Arc<ServerPool>,
    version: Arc<PolicyVersion>,
}

pub(super) struct RolloutBackend {
    /// It is declared first, so that its thread ends before the servers are released.
    prefetcher: Option<RolloutPrefetcher<PrefetchedBatch, Error>>,
    /// The version of the latest step that needed the servers.
    remote_policy: Option<RemotePolicy>,
    generator: SharedGenerator,
    /// `None` if the trainer's engine generates the rollouts.
    pool_config: Option<ServerPoolConfig>,
    max_staleness: usize,
    versions_directory: PathBuf,
}

impl RolloutBackend {
    pub fn new(generator: Box<dyn TrajectoryGenerator>, config: &RlConfig, versions_directory: PathBuf) -> Self {
        Self {
            prefetcher: None,
            remote_policy: None,
            generator: Arc::new(Mutex::new(generator)),
            pool_config: config.get_server_pool_config(),
            max_staleness: config.max_staleness,
            versions_directory,
        }
    }

    /// Waits for any prefetched rollout to finish, and returns the generator.
    pub fn lock_generator(&self) -> MutexGuard<'_, Box<dyn TrajectoryGenerator>> {
        self.generator.blocking_lock()
    }

    /// Returns the batch that `collect` produces for the step after `progress`.
    ///
    /// With `max_staleness` above 0, the first call moves `collect` to a thread that runs it for all remaining steps.
    pub fn run_training_rollout<D: Device>(
        &mut self,
        state: &mut TrainingState<D>,
        progress: TrainingProgress,
        collect: impl Fn(RolloutWorker, &mut ShuffledIndexSampler, TrainingProgress) -> Result<RolloutBatch>
        + Send
        + 'static,
    ) -> Result<RolloutBatch> {
        let TrainingState { engine, policy, index_sampler, .. } = state;
        let Some(remote_policy) = self.publish_policy(engine, *policy, progress.completed_step_count)? else {
            return self.run_locally(engine, *policy, |worker| collect(worker, index_sampler, progress));
        };
        if self.max_staleness == 0 {
            return remote_policy
                .collect_batch(&self.generator, progress, |worker| collect(worker, index_sampler, progress));
        }
        let prefetcher = self.prefetcher.get_or_insert_with(|| {
            let generator = Arc::clone(&self.generator);
            let pool = Arc::clone(&remote_policy.pool);
            let mut index_sampler = index_sampler.clone();
            let total_step_count = progress.total_step_count;
            let steps = progress.completed_step_count..total_step_count;
            RolloutPrefetcher::spawn_thread(
                steps,
                self.max_staleness,
                move |completed_step_count, version, cancellation_token| {
                    let epoch = index_sampler.get_epoch();
                    let progress =
                        TrainingProgress { completed_step_count, total_step_count, epoch, cancellation_token };
                    let remote_policy = RemotePolicy { pool: Arc::clone(&pool), version: Arc::clone(version) };
                    let batch = remote_policy
                        .collect_batch(&generator, progress, |worker| collect(worker, &mut index_sampler, progress))?;
                    Ok(PrefetchedBatch { batch, index_sampler: index_sampler.clone() })
                },
            )
        });
        let prefetched = prefetcher.receive_rollout(remote_policy.version, progress.cancellation_token)?;
        *index_sampler = prefetched.index_sampler;
        Ok(prefetched.batch)
    }

    /// Runs `evaluate` with the current weights of `policy`.
    pub fn run_evaluation<D: Device>(
        &mut self,
        engine: &mut Engine<D>,
        policy: AdapterId,
        progress: TrainingProgress,
        evaluate: impl FnOnce(RolloutWorker) -> Result<StepOutput>,
    ) -> Result<StepOutput> {
        let Some(remote_policy) = self.publish_policy(engine, policy, progress.completed_step_count)? else {
            return self.run_locally(engine, policy, evaluate);
        };
        let mut output = remote_policy.run_remotely(&self.generator, progress.cancellation_token, evaluate)?;
        remote_policy.add_version_to_records(&mut output);
        Ok(output)
    }

    pub fn run_locally<D: Device, T>(
        &self,
        engine: &mut Engine<D>,
        policy: AdapterId,
        run: impl FnOnce(RolloutWorker) -> T,
    ) -> T {
        let device_count = engine.model().rank().config.world_size;
        let source = &mut LocalSource::new(engine, policy);
        run(RolloutWorker { generator: self.lock_generator().as_mut(), source, device_count })
    }

    /// Writes `policy` as the version of `step`, unless it is already written. Returns `None` if there are no servers.
    fn publish_policy<D: Device>(
        &mut self,
        engine: &mut Engine<D>,
        policy: AdapterId,
        step: usize,
    ) -> Result<Option<RemotePolicy>> {
        let Some(pool_config) = &self.pool_config else { return Ok(None) };
        if self.remote_policy.as_ref().is_none_or(|latest| latest.version.step != step) {
            // The previous version is released before the next is written, to limit disk usage.
            let pool = match self.remote_policy.take().map(|previous| previous.pool) {
                Some(pool) => pool,
                None => Arc::new(ServerPool::new(pool_config.clone(), engine, self.versions_directory.clone())?),
            };
            let version = Arc::new(pool.write_version(engine, policy, step)?);
            self.remote_policy = Some(RemotePolicy { pool, version });
        }
        Ok(self.remote_policy.clone())
    }
}

impl RemotePolicy {
    fn run_remotely<T>(
        &self,
        generator: &SharedGenerator,
        cancellation_token: &CancellationToken,
        run: impl FnOnce(RolloutWorker) -> Result<T>,
    ) -> Result<T> {
        // A prefetched rollout may hold the lock while it waits for servers, and it has another cancellation token.
        let mut generator =
            get_runtime().block_on(cancellation_token.run_until_cancelled(generator.lock())).ok_or(Cancelled)?;
        let mut source = RemoteSource::new(&self.pool, Arc::clone(&self.version), cancellation_token);
        run(RolloutWorker {
            generator: generator.as_mut(),
            source: &mut source,
            device_count: self.pool.get_server_count(),
        })
    }

    /// Runs `collect` on the servers, and adds the version and its staleness to the batch.
    fn collect_batch(
        &self,
        generator: &SharedGenerator,
        progress: TrainingProgress,
        collect: impl FnOnce(RolloutWorker) -> Result<RolloutBatch>,
    ) -> Result<RolloutBatch> {
        let mut batch = self.run_remotely(generator, progress.cancellation_token, collect)?;
        let staleness = progress.completed_step_count - self.version.step;
        batch.staleness = Some(staleness);
        batch.output.metrics.extend([
            ("rollout/version", self.version.step as f64),
            ("rollout/staleness", staleness as f64),
            ("rollout/retries", self.pool.take_retry_count() as f64),
        ]);
        self.add_version_to_records(&mut batch.output);
        Ok(batch)
    }

    fn add_version_to_records(&self, output: &mut StepOutput) {
        for record in &mut output.sample_records {
            record["version"] = self.version.step.into();
            record["checksum"] = self.version.checksum.as_str().into();
        }
    }
}
