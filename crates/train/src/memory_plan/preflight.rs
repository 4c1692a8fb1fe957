//! The check that a run fits in device memory, before its weights are downloaded.

use std::path::Path;

use checkpoint::peft::AdapterMetadata;
use distributed::RankContext;
use engine::{ModelFiles, Workload};
use ops::Device;

use super::settings::MemoryPlanSettings;
use super::suggestions::find_suggestions;
use crate::algorithms::StepSize;
use crate::config::RunConfig;
use crate::error::{Error, Result};

/// Returns [`Error::InsufficientMemory`] if a step of `step_size` would not fit. The adapter has the shape of the one
/// in `adapter_directory`, or else the shape that `config` describes.
pub(crate) fn validate_run_fits<D: Device>(
    context: &RankContext<D>,
    config: &RunConfig,
    files: &ModelFiles,
    metadata: &AdapterMetadata,
    adapter_directory: Option<&Path>,
    step_size: StepSize,
) -> Result<()> {
    let parallel_config = files.select_parallel_config(context.world_size())?;
    let samples_per_prompt = config.rl.as_ref().map_or(1, |rl| rl.samples_per_prompt);
    let workload = Workload::for_rl(
        step_size.sequence_count.div_ceil(samples_per_prompt * parallel_config.dp_size()),
        samples_per_prompt,
        step_size.input_tokens.max(1),
        step_size.sampled_tokens.min(files.config.max_position_embeddings.saturating_sub(step_size.input_tokens)),
    );
    let free_bytes = context.device.available_bytes()?;
    let mut settings = MemoryPlanSettings::new::<D>(
        &files.config,
        metadata,
        &config.lora,
        config.get_backward_mode(),
        workload,
        free_bytes,
    )?
    .with_files(files, adapter_directory)?;
    settings.request.parallel_config = parallel_config;
    settings.request.limits.max_batch_tokens = config.micro_batch_tokens.unwrap_or(D::PROFILE.default_batch_tokens);
    settings.request.holds_reference = config.needs_reference_copy();

    let plan = settings.request.compute_plan()?;
    if plan.fits {
        return Ok(());
    }
    Err(Error::InsufficientMemory {
        required_bytes: plan.min_free_bytes,
        weight_bytes: plan.weights_bytes,
        trainable_bytes: plan.adapter_bytes + plan.gradients_bytes + plan.optimizer_bytes + plan.reference_bytes,
        activation_bytes: plan.activations_bytes,
        free_bytes,
        device_name: context.device.device_name(),
        suggestions: find_suggestions(&settings)?.into_iter().map(|suggestion| suggestion.change).collect(),
    })
}
