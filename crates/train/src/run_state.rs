//! From a config to a run that is ready for its next step. All checks that need no weights come before loading them.

use common::RngKey;
use distributed::RankContext;
use engine::{AdapterId, Engine, ModelFiles, get_checkpoint_adapter_path};
use envs::Reward;
use model::{AdapterMode, AdapterSource};
use ops::Device;
use tracing::{info, warn};

use crate::algorithms::{TrainingAlgorithm, TrainingState, create_algorithm, use_tokenizer_files};
use crate::best_policy::BestPolicy;
use crate::checkpoint_store::RunProgress;
use crate::config::{LoraConfig, RunConfig};
use crate::config_record::validate_record_unedited;
use crate::data::{DatasetSummary, ShuffledIndexSampler};
use crate::error::{Error, Result};
use crate::initial_policy::add_initial_policy;
use crate::memory_plan::validate_run_fits;
use crate::metrics_logger::MetricsLogger;
use crate::run_directory::{RunDirectory, write_policy};
use crate::run_identity::PendingDigests;
use crate::run_settings::{list_recorded_changes, validate_settings_unchanged};

/// Everything that the training loop works on.
pub struct RunState<D: Device, A> {
    pub config: RunConfig,
    pub step_count: usize,
    pub algorithm: A,
    pub dataset_summary: DatasetSummary,
    pub training: TrainingState<D>,
    pub directory: RunDirectory,
    pub logger: MetricsLogger,
    /// The progress after the last step that was logged.
    pub progress: RunProgress,
    pub last_saved_step: usize,
    pub best_policy: BestPolicy,
    /// Whether the reward differs from the one with which the run computed its earlier evaluations.
    pub has_reward_changed: bool,
}

impl<D: Device, A: TrainingAlgorithm> RunState<D, A> {
    /// Starts the run of `config`, or resumes it from the last intact checkpoint in its output directory.
    pub fn start_or_resume(
        context: RankContext<D>,
        mut config: RunConfig,
        reward: Option<Box<dyn Reward>>,
    ) -> Result<Self> {
        if config.adapter.as_ref().is_some_and(|adapter| adapter.starts_with(&config.output_directory)) {
            return Err(Error::AdapterInOutputDirectory);
        }
        let files = ModelFiles::open(&config.model)?
            .with_parallel_options(config.parallel)
            .with_other_base_model_allowed(config.allow_other_base_model);
        let directory = RunDirectory::open_and_lock(&config)?;
        let stored_run = directory.checkpoints.find_last_intact()?;
        let stored_config = stored_run.as_ref().map(|stored| &stored.config);
        let stored_progress = stored_run.as_ref().map(|stored| &stored.progress);
        let resumed_step = stored_progress.map(|progress| progress.step);

        // A resumed run takes its number formats from its checkpoint, because its initial adapter may be gone.
        let checkpoint_adapter =
            resumed_step.map(|step| get_checkpoint_adapter_path(&directory.checkpoints.get_path(step)));
        let current_adapter = checkpoint_adapter.or(config.adapter.clone());
        files.validate_adapter(config.adapter.as_deref().filter(|_| resumed_step.is_none()))?;
        let metadata = files.resolve_metadata(&config.get_precision(), current_adapter.as_deref())?;
        config.set_precision(files.get_explicit_precision(&metadata));

        let mut algorithm: A =
            create_algorithm(&mut config, &files, stored_config.and_then(|stored| stored.date), reward)?;
        let dataset_summary = algorithm.summarize_dataset();
        let step_count = config.get_step_count(dataset_summary.train_example_count);
        resolve_defaults::<D>(&mut config, stored_config, step_count);
        let convert_mismatch = |source| Error::DifferentRun { path: config.output_directory.clone(), source };
        match stored_config {
            Some(stored_config) => {
                validate_settings_unchanged(stored_config, &config).map_err(convert_mismatch)?;
                validate_record_unedited(&config.output_directory, &config)?;
            }
            None => directory.validate_restart(&config)?,
        }
        let step_size = algorithm.get_max_step_size();
        // Without `adapter`, the keys of [lora] determine the shape, also when resuming.
        let planned_adapter = config.adapter.as_ref().and(current_adapter.as_deref());
        validate_run_fits(&context, &config, &files, &metadata, planned_adapter, step_size)?;

        let stored_digests = stored_progress.map(|progress| &progress.input_digests);
        let train_digest = dataset_summary.train_digest.clone();
        let stop_token_ids = algorithm.get_stop_token_ids();
        let pending_digests =
            PendingDigests::start_hashing(&config, &files.repository, train_digest, stop_token_ids, stored_digests)?;
        if let Some(stored_digests) = stored_digests {
            pending_digests.validate_unchanged(stored_digests).map_err(convert_mismatch)?;
        }
        if let Some(step) = resumed_step.filter(|&step| step > step_count) {
            return Err(Error::AlreadyPastLastStep { path: config.output_directory, step, step_count });
        }

        let engine_config = files.create_engine_config(context.world_size(), metadata, config.get_backward_mode())?;
        let mut engine = Engine::new(context, &engine_config)?;
        engine.tokenizer_overrides = use_tokenizer_files(&config, &files, |files| files.read_overrides())?;
        engine.limits.max_batch_tokens = config.micro_batch_tokens.unwrap_or(D::PROFILE.default_batch_tokens);
        let mut input_digests = pending_digests.wait_for_digests()?;
        if let Some(stored_digests) = stored_digests {
            input_digests.add_reference(&directory.get_reference_path())?;
            input_digests.validate_weights_unchanged(stored_digests).map_err(convert_mismatch)?;
        }
        log_loaded_model(&config.model, &engine);
        let policy = match resumed_step {
            Some(_) if !config.lora.is_disabled() => add_placeholder_adapter(&mut engine, &config.lora)?,
            _ => add_initial_policy(&mut engine, &config.lora, config.adapter.as_deref(), config.seed)?,
        };
        directory.begin_run(&config, resumed_step)?;
        directory.write_example_counts(&dataset_summary.example_counts)?;
        let reference = add_reference_policy(&mut engine, policy, &config, &directory, resumed_step.is_some())?;
        let logger = MetricsLogger::new(&config, step_count, resumed_step)?;
        let mut best_policy = BestPolicy::open(directory.get_best_path(), &dataset_summary.eval_digest)?;
        let mut progress = RunProgress { step: 0, sampled_example_count: 0, input_digests, changes: Vec::new() };
        let mut has_reward_changed = false;
        if let Some(stored) = &stored_run {
            let step = stored.progress.step;
            progress = RunProgress { input_digests: progress.input_digests, ..stored.progress.clone() };
            for change in list_recorded_changes(&stored.config, &config, step) {
                warn!("{} changes from {} to {} after step {step}", change.key, change.previous, change.value);
                progress.changes.push(change);
            }
            if algorithm.has_external_reward() && dataset_summary.eval_example_count > 0 {
                let change = best_policy.apply_present_reward(
                    &mut engine,
                    &mut algorithm,
                    logger.history(),
                    step,
                    step_count,
                )?;
                has_reward_changed = change.is_some();
                progress.changes.extend(change);
            }
            engine.load_checkpoint(policy, &directory.checkpoints.get_path(step))?;
            write_policy(&mut engine, policy, directory.result_path())?;
            info!("resuming after step {step} of {step_count}");
        } else {
            progress.input_digests.add_reference(&directory.get_reference_path())?;
        }
        directory.write_changes(&progress.changes)?;
        let max_sequence_length = step_size.input_tokens.saturating_add(step_size.sampled_tokens);
        engine.validate_training_memory(policy, step_size.sequence_count, max_sequence_length)?;

        let index_sampler = ShuffledIndexSampler::new(
            RngKey::new(config.seed).fold_in_name("order"),
            dataset_summary.train_example_count,
            progress.sampled_example_count,
        );
        Ok(Self {
            logger,
            best_policy,
            has_reward_changed,
            training: TrainingState { engine, policy, reference, index_sampler },
            last_saved_step: progress.step,
            config,
            step_count,
            algorithm,
            dataset_summary,
            directory,
            progress,
        })
    }
}

/// Sets the keys that the results depend on but the run file omits. A resumed run keeps its micro-batch size.
fn resolve_defaults<D: Device>(config: &mut RunConfig, stored_config: Option<&RunConfig>, step_count: usize) {
    config.step_count = Some(step_count);
    config.epoch_count = None;
    let stored_tokens = stored_config.and_then(|stored| stored.micro_batch_tokens);
    config.micro_batch_tokens = config.micro_batch_tokens.or(stored_tokens).or(Some(D::PROFILE.default_batch_tokens));
    if let Some(rl) = &mut config.rl {
        rl.resolve_algorithm_defaults();
    }
    config.backward = config.get_backward_mode();
    if config.lora.is_disabled() {
        config.lora = LoraConfig { rank: Some(0), ..LoraConfig::default() };
    } else if config.adapter.is_none() {
        config.lora = LoraConfig::from_shape(config.lora.get_rank_config(), config.lora.get_targets());
    }
}

fn log_loaded_model<D: Device>(model_name: &str, engine: &Engine<D>) {
    let model = engine.model();
    let parallel_config = model.rank().config;
    let rank_count = match parallel_config.world_size {
        1 => String::new(),
        world_size => format!("each of {world_size} x "),
    };
    info!(
        "{model_name} on {rank_count}{}{}: {:.2} GB of weights",
        model.device().device_name(),
        parallel_config.format_label(),
        model.weight_bytes() as f64 / 1e9
    );
}

/// Adds an adapter without target modules, for a checkpoint to replace. A full one would occupy memory beside it.
fn add_placeholder_adapter<D: Device>(engine: &mut Engine<D>, lora: &LoraConfig) -> Result<AdapterId> {
    let source = LoraConfig { targets: Some(Vec::new()), ..lora.clone() }.to_adapter_source(0);
    Ok(engine.add_adapter(&source, AdapterMode::Training)?)
}

/// Returns the reference policy of the KL term, if there is one. It must be called before loading a checkpoint.
///
/// The run stores a copy of its initial adapter, so that it can resume without the original.
fn add_reference_policy<D: Device>(
    engine: &mut Engine<D>,
    policy: AdapterId,
    config: &RunConfig,
    directory: &RunDirectory,
    is_resumed: bool,
) -> Result<Option<AdapterId>> {
    if !config.needs_reference_copy() {
        return Ok(config.has_kl_term().then_some(AdapterId::BASE));
    }
    if config.lora.is_disabled() {
        return engine.snapshot_base_weights().map(Some).map_err(Error::ReferenceSnapshot);
    }
    let reference_path = directory.get_reference_path();
    if !is_resumed {
        write_policy(engine, policy, &reference_path)?;
    }
    Ok(Some(engine.add_adapter(&AdapterSource::Directory(reference_path), AdapterMode::Inference)?))
}
