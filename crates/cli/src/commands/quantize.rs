//! `halfbyte quantize`: converts the experts of a checkpoint to NVFP4, and prints the error of each layer.

use std::env;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use checkpoint::{ModelRepository, QuantizationExclusions, has_merged_expert_update};
use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use convert::{QuantizationErrorStats, QuantizationJob, QuantizationSettings, ShardProgress};
use engine::{ActivationFormat, BlockScaling, ErrorMetricChoice, WeightQuantization};
use tracing::{info, warn};

#[derive(Args)]
#[command(
    mut_arg("experts", |experts| experts.hide(true)),
    mut_arg("scaling", |scaling| scaling.help("The algorithm that selects block scales [default: four-over-six]")),
    override_usage = "halfbyte quantize [OPTIONS] SRC DST",
    after_help = "Transformer Engine's NVTE_NVFP4_4OVER6* variables set the recipe options that no flag sets."
)]
pub struct QuantizeArgs {
    /// The source model: a directory or a Hub id
    #[arg(value_name = "SRC", required_unless_present = "model_dir", conflicts_with = "model_dir")]
    source: Option<String>,
    /// The output directory: a new one, or an unfinished one to resume
    #[arg(value_name = "DST", required_unless_present = "save_dir", conflicts_with = "save_dir")]
    destination: Option<PathBuf>,
    #[command(flatten)]
    quantization: WeightQuantization,
    /// The format of activations that the checkpoint declares to servers
    #[arg(long, default_value = "bf16", ignore_case = true)]
    activations: ActivationFormat,
    /// Exclude the first N layers from quantization
    #[arg(long, value_name = "N", default_value_t = 0, visible_alias = "num-layers-at-start-in-bf16")]
    keep_first: usize,
    /// Exclude the last N layers from quantization
    #[arg(long, value_name = "N", default_value_t = 0, visible_alias = "num-layers-at-end-in-bf16")]
    keep_last: usize,
    /// Exclude the experts whose tensor names contain one of these substrings
    #[arg(long, value_name = "TEXT,...", num_args = 0.., value_delimiter = ',', visible_alias = "extra-high-precision-layers-hf")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    keep: Vec<String>,
    /// Also quantize shared experts
    #[arg(long)]
    shared_experts: bool,
    /// Quantize a merged model from `export`, although that may erase the merged update
    #[arg(long)]
    force: bool,
    /// SRC, under the flag that Miles' converter uses
    #[arg(long, value_name = "SRC")]
    model_dir: Option<String>,
    /// DST, under the flag that Miles' converter uses
    #[arg(long, value_name = "DST")]
    save_dir: Option<PathBuf>,
    /// Accepted for compatibility with Miles' converter; quantization always runs on the CPU
    #[arg(long = "device", value_name = "DEVICE")]
    _device: Option<String>,
}

impl QuantizeArgs {
    pub fn run_command(self) -> Result<()> {
        let source = self.source.or(self.model_dir).expect("clap requires SRC or --model-dir");
        let destination = self.destination.or(self.save_dir).expect("clap requires DST or --save-dir");
        let quantization = apply_transformer_engine_variables(self.quantization)?;
        let recipe = quantization.resolve_recipe(None)?.context("quantize writes NVFP4 experts")?;
        if !self.force {
            ensure_quantization_preserves_merge(&ModelRepository::open(&source)?)?;
        }
        let mut name_patterns = self.keep;
        name_patterns.sort();
        name_patterns.dedup();
        let exclusions = QuantizationExclusions {
            first_layer_count: self.keep_first,
            last_layer_count: self.keep_last,
            name_patterns,
            quantize_shared_experts: self.shared_experts,
        };
        let activation_recipe = (self.activations == ActivationFormat::Nvfp4).then_some(recipe);
        let settings = QuantizationSettings { recipe, activation_recipe, exclusions };
        let job = QuantizationJob::open(&source, &destination, settings)?;
        info!("recipe: {recipe}");
        log_conversion_start(job.warnings(), job.get_shard_progress());
        print_error_table(job.run()?)
    }
}

fn print_error_table(mut layers: Vec<(String, QuantizationErrorStats)>) -> Result<()> {
    layers.push(("all".to_owned(), layers.iter().map(|(_, stats)| *stats).sum()));
    let width = layers.iter().map(|(name, _)| name.len()).fold("layer".len(), usize::max);
    let mut output = io::stdout().lock();
    writeln!(output, "{:width$}  {:>15}  relative RMS error", "layer", "NVFP4 weights")?;
    for (name, stats) in layers {
        let error = if stats.weight_count == 0 { "kept".into() } else { format!("{:.5}", stats.relative_error()) };
        let name = common::escape_control_characters(&name);
        writeln!(output, "{name:width$}  {:>15}  {error}", stats.weight_count)?;
    }
    Ok(())
}

/// Rejects a model whose experts contain a merged update that quantization may erase.
pub fn ensure_quantization_preserves_merge(model: &ModelRepository) -> Result<()> {
    ensure!(
        !has_merged_expert_update(model)?,
        "{} consists of NVFP4 experts plus an adapter's update, which quantizing may erase; export that adapter with \
         --format merged-nvfp4, which measures the loss, or pass --force",
        model.name()
    );
    Ok(())
}

/// Logs the planning warnings of a conversion, and its progress if it resumes an earlier run.
pub fn log_conversion_start(warnings: &[String], ShardProgress { finished_count, total_count }: ShardProgress) {
    warnings.iter().for_each(|warning| warn!("{warning}"));
    if finished_count > 0 {
        info!("resuming: {finished_count} of {total_count} shards are done");
    }
}

/// Fills the options that `flags` leave unset from Transformer Engine's environment variables.
fn apply_transformer_engine_variables(flags: WeightQuantization) -> Result<WeightQuantization> {
    let applies_to_weights = [("none", false), ("activations", false), ("weights", true), ("all", true)];
    let error_metrics = [("MAE", ErrorMetricChoice::Mae), ("MSE", ErrorMetricChoice::Mse)];
    let four_over_six = read_enum_variable("NVTE_NVFP4_4OVER6", &applies_to_weights)?;
    let error_metric = read_enum_variable("NVTE_NVFP4_4OVER6_ERR_MODE", &error_metrics)?;
    let uses_256 = read_enum_variable("NVTE_NVFP4_4OVER6_E4M3_USE_256", &applies_to_weights)?;
    let fast_error = read_enum_variable("NVTE_NVFP4_4OVER6_ERR_USE_FAST_MATH", &[("0", false), ("1", true)])?;
    let is_plain = match flags.scaling {
        Some(scaling) => scaling == BlockScaling::Plain,
        None => four_over_six == Some(false) && !flags.has_four_over_six_options(),
    };
    Ok(flags.with_defaults(match is_plain {
        true => WeightQuantization { scaling: Some(BlockScaling::Plain), ..WeightQuantization::default() },
        false => WeightQuantization {
            // If Transformer Engine's variable enables four-over-six, its default error metric applies too.
            error: error_metric.or((four_over_six == Some(true)).then_some(ErrorMetricChoice::Mae)),
            scale_max: uses_256.map(|uses_256| if uses_256 { 256 } else { 448 }),
            fast_error,
            ..WeightQuantization::default()
        },
    }))
}

/// Looks up the environment variable `name` in `choices`, ignoring case. Returns `None` if it is unset or empty.
fn read_enum_variable<T: Copy>(name: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
    let text = env::var_os(name).unwrap_or_default();
    let text = text.to_string_lossy();
    let choice = choices.iter().find(|(key, _)| key.eq_ignore_ascii_case(text.trim()));
    if choice.is_none() && !text.trim().is_empty() {
        let keys: Vec<_> = choices.iter().map(|(key, _)| *key).collect();
        bail!("{name} is {text:?}; it must be one of {}", keys.join(", "));
    }
    Ok(choice.map(|(_, value)| *value))
}
