//! Read-only operations on a run: evaluating its result, and previewing its examples as the model sees them.

use std::path::{Path, PathBuf};

use common::{CancellationToken, escape_control_characters};
use distributed::RankContext;
use engine::{AdapterId, Engine, ModelFiles, Precision};
use model::{AdapterMode, AdapterSource};
use ops::Device;
use rollout::TrainingProgress;

use crate::algorithms::{RlAlgorithm, SftAlgorithm, TrainingAlgorithm, create_algorithm};
use crate::config::RunConfig;
use crate::config_record::CONFIG_FILE_NAME;
use crate::data::DatasetSummary;
use crate::error::{Error, Result};
use crate::metrics::{Metrics, read_history};

const PREVIEW_EXAMPLE_COUNT: usize = 3;

/// Returns the run's latest saved adapter or model, or else its initial adapter.
pub fn find_latest_result(config: &RunConfig) -> Option<PathBuf> {
    Some(config.get_result_path()).filter(|path| path.exists()).or(config.adapter.clone())
}

/// Returns the metrics of a policy on the run's held-out examples.
///
/// `result_directory` holds an adapter, or a model if the run trains all weights. `None` selects the base model.
pub fn evaluate_run<D: Device>(
    context: RankContext<D>,
    mut config: RunConfig,
    result_directory: Option<&Path>,
) -> Result<Metrics> {
    if config.data.eval.is_empty() {
        return Err(Error::NoEvalExamples);
    }
    config.data.train.clear();
    if let Some(rl) = &mut config.rl {
        rl.server_urls.clear();
    }
    match config.sft {
        Some(_) => evaluate_with_algorithm::<D, SftAlgorithm>(context, config, result_directory),
        None => evaluate_with_algorithm::<D, RlAlgorithm>(context, config, result_directory),
    }
}

fn evaluate_with_algorithm<D: Device, A: TrainingAlgorithm>(
    context: RankContext<D>,
    mut config: RunConfig,
    result_directory: Option<&Path>,
) -> Result<Metrics> {
    let trained_model = result_directory.filter(|_| config.lora.is_disabled());
    let adapter_directory = result_directory.filter(|_| !config.lora.is_disabled());
    if let Some(directory) = trained_model {
        config.model = directory.display().to_string();
    }
    let files = ModelFiles::open(&config.model)?
        .with_parallel_options(config.parallel)
        .with_other_base_model_allowed(config.allow_other_base_model);
    let stored_config = read_stored_config(&config)?;
    let mut algorithm: A =
        create_algorithm(&mut config, &files, stored_config.as_ref().and_then(|stored| stored.date), None)?;
    files.validate_adapter(adapter_directory)?;

    // The base model is quantized like the run's result, so that their metrics are comparable.
    let precision = config.get_precision();
    let metadata = match &stored_config {
        _ if trained_model.is_some() => files.resolve_metadata(&files.get_stored_precision(precision), None)?,
        Some(stored) if config.lora.is_disabled() && precision == Precision::default() => {
            files.resolve_metadata(&stored.get_precision(), None)?
        }
        _ => files.resolve_metadata(&precision, adapter_directory.or(find_latest_result(&config).as_deref()))?,
    };
    let engine_config = files.create_engine_config(context.world_size(), metadata, None)?;
    let mut engine = Engine::new(context, &engine_config)?;
    let policy = match adapter_directory {
        Some(directory) => {
            engine.add_adapter(&AdapterSource::Directory(directory.to_owned()), AdapterMode::Inference)?
        }
        None => AdapterId::BASE,
    };

    let step_count = stored_config.and_then(|stored| stored.step_count).or(config.step_count).unwrap_or(1);
    let last_step = read_history(&config.output_directory)?.pop();
    let progress = TrainingProgress {
        completed_step_count: step_count,
        total_step_count: step_count,
        epoch: last_step.and_then(|logged| logged.metrics.get("train/epoch")).unwrap_or_default(),
        cancellation_token: &CancellationToken::new(),
    };
    Ok(algorithm.evaluate_policy(&mut engine, policy, progress)?.metrics)
}

/// Validates a run's config, examples and reward, and returns the text of a dry run. It writes no file.
pub fn describe_run(config: RunConfig) -> Result<String> {
    match config.sft {
        Some(_) => describe_with_algorithm::<SftAlgorithm>(config),
        None => describe_with_algorithm::<RlAlgorithm>(config),
    }
}

fn describe_with_algorithm<A: TrainingAlgorithm>(mut config: RunConfig) -> Result<String> {
    let files = ModelFiles::open(&config.model)?.with_parallel_options(config.parallel);
    let stored_date = read_stored_config(&config)?.and_then(|stored| stored.date);
    let algorithm: A = create_algorithm(&mut config, &files, stored_date, None)?;
    files.validate_adapter_config(config.adapter.as_deref())?;
    files.resolve_metadata(&config.get_precision(), config.adapter.as_deref())?;
    files.select_parallel_config(config.parallel.get_world_size()?)?;

    let DatasetSummary { train_example_count, eval_example_count, max_sequence_length, example_counts, .. } =
        algorithm.summarize_dataset();
    let unused_columns: Vec<&str> = example_counts.train.unused_columns.iter().map(String::as_str).collect();
    let unused_columns_line = match unused_columns.is_empty() {
        true => String::new(),
        false => escape_control_characters(&format!("Unused columns: `{}`.\n", unused_columns.join("`, `"))),
    };
    let examples_per_step = config.examples_per_step();
    let step_count = config.get_step_count(train_example_count);
    let epoch_count = step_count as f64 * examples_per_step as f64 / train_example_count as f64;
    Ok(format!(
        "{train_example_count} training examples and {eval_example_count} held-out examples; the longest has \
         {max_sequence_length} tokens.\n\
         {step_count} steps of {examples_per_step} examples are {epoch_count:.2} epochs.\n{unused_columns_line}{}",
        algorithm.preview_examples(PREVIEW_EXAMPLE_COUNT)?
    ))
}

/// Returns the config in the output directory, if the run has saved a result.
fn read_stored_config(config: &RunConfig) -> Result<Option<RunConfig>> {
    let path = config.output_directory.join(CONFIG_FILE_NAME);
    let has_result = config.get_result_path().exists() && path.exists();
    Ok(has_result.then(|| RunConfig::from_file(&path, &[])).transpose()?)
}
