//! `halfbyte export`: converts an adapter to another layout, or merges it into its base model.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use checkpoint::peft::{AdapterLayout, export_adapter, read_adapter_metadata, validate_adapter_directory};
use clap::{Args, ValueEnum};
use convert::{MergeJob, MergeReport, MergeSettings, MergedFormat, Rounding};
use engine::{ExpertFormat, ModelFiles, WeightQuantization};
use tracing::{info, warn};

use super::quantize::{ensure_quantization_preserves_merge, log_conversion_start};
use crate::logging::print_to_stderr;

#[derive(Clone, Copy, ValueEnum)]
enum ExportFormat {
    /// The adapter with fused experts, which PEFT reads for every family
    Peft,
    /// The adapter with a pair of tensors for each projection of each expert, which vLLM and SGLang read
    PerExpert,
    /// A full model in bf16, with the update added
    MergedBf16,
    /// A full model with the update added and its experts in NVFP4
    MergedNvfp4,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum RoundingChoice {
    /// Round to nearest, which erases an update of less than half a quantization step
    Nearest,
    /// Round stochastically with a fixed seed, which retains any update in expectation and adds more noise
    Stochastic,
}

#[derive(Args)]
pub struct ExportArgs {
    /// The adapter directory
    adapter: PathBuf,
    /// The output directory: a new one, or an unfinished merge to resume
    destination: PathBuf,
    /// The output format
    #[arg(long, ignore_case = true)]
    format: ExportFormat,
    /// The base model [default: the one in the adapter's metadata]
    #[arg(long)]
    model: Option<String>,
    /// Use an adapter although it was trained on other weights than the model's
    #[arg(long)]
    allow_other_base_model: bool,
    /// The rounding mode of a merge [default: nearest]
    #[arg(long, ignore_case = true)]
    rounding: Option<RoundingChoice>,
    /// Keep a merge even if it loses most of the update
    #[arg(long)]
    force: bool,
    /// The format of the routed experts to which a merge adds the update [default: from the adapter's metadata, else as
    /// the model stores them]
    #[arg(long, ignore_case = true)]
    experts: Option<ExpertFormat>,
}

impl ExportArgs {
    pub fn run_command(self) -> Result<()> {
        validate_adapter_directory(&self.adapter)?;
        let metadata = read_adapter_metadata(&self.adapter)?;
        let has_metadata = metadata.is_some();
        let model_name =
            self.model.clone().or(metadata.map(|metadata| metadata.get_pinned_base_model())).with_context(|| {
                format!("{} has no halfbyte.json that names its base model; give --model", self.adapter.display())
            })?;
        let files = ModelFiles::open(&model_name)?.with_other_base_model_allowed(self.allow_other_base_model);
        // Another layout for the recorded model needs none of its weights, and keeps the fingerprint.
        if self.model.is_some() || matches!(self.format, ExportFormat::MergedBf16 | ExportFormat::MergedNvfp4) {
            files.validate_adapter(Some(&self.adapter))?;
        }
        match self.format {
            ExportFormat::Peft => self.convert_adapter(&files, AdapterLayout::Peft),
            ExportFormat::PerExpert => self.convert_adapter(&files, AdapterLayout::PerExpert),
            ExportFormat::MergedBf16 => self.merge_adapter(files, has_metadata, MergedFormat::Bf16),
            ExportFormat::MergedNvfp4 => self.merge_adapter(files, has_metadata, MergedFormat::Nvfp4),
        }?;
        Ok(writeln!(io::stdout(), "{}", self.destination.display())?)
    }

    fn convert_adapter(&self, files: &ModelFiles, layout: AdapterLayout) -> Result<()> {
        ensure!(
            self.rounding.is_none() && self.experts.is_none() && !self.force,
            "--rounding, --experts and --force apply only to merged formats"
        );
        let specs = files.config.get_linear_specs();
        Ok(export_adapter(&self.adapter, &self.destination, Some(&files.repository), &specs, layout)?)
    }

    fn merge_adapter(&self, files: ModelFiles, has_metadata: bool, format: MergedFormat) -> Result<()> {
        // An adapter without metadata comes from another tool, and those train on the experts as they are stored.
        let experts = self.experts.or((!has_metadata && !files.is_nvfp4()).then_some(ExpertFormat::Bf16));
        let quantization = WeightQuantization { experts, ..WeightQuantization::default() };
        let recipe = files.resolve_recipe(quantization, Some(&self.adapter))?;
        if format == MergedFormat::Nvfp4 && recipe.is_none() && !self.force {
            ensure_quantization_preserves_merge(&files.repository)?;
        }
        let rounding = match self.rounding {
            Some(RoundingChoice::Stochastic) => Rounding::Stochastic,
            Some(RoundingChoice::Nearest) | None => Rounding::Nearest,
        };
        let base_description = match recipe.filter(|_| !files.is_nvfp4() && files.config.has_experts()) {
            Some(recipe) => format!("{}, with experts quantized by {recipe}", files.repository.name()),
            None => format!("{}, as it is stored", files.repository.name()),
        };
        let settings = MergeSettings { format, recipe, rounding };
        let specs = files.config.get_linear_specs();
        let job = MergeJob::open(files.repository, &specs, &self.adapter, &self.destination, settings)?;
        info!("base: {base_description}");
        log_conversion_start(job.warnings(), job.get_shard_progress());
        let report = job.run(self.force)?;
        print_retention_table(&report);
        self.validate_retention(&report, settings)
    }

    /// Fails if the merge has lost the update of a component. With `--force`, it only warns.
    fn validate_retention(&self, report: &MergeReport, settings: MergeSettings) -> Result<()> {
        let Some((component, retention)) = report.find_lost_component() else { return Ok(()) };
        let effect = match retention.retained_fraction() {
            fraction @ ..1.0 => format!("keeps only {:.1}% of the update to {component}", 100.0 * fraction.max(0.0)),
            fraction => format!("magnifies the update to {component} to {:.0}%", 100.0 * fraction),
        };
        if self.force {
            warn!("this merge {effect}");
            return Ok(());
        }
        let suggestion = match (settings.rounding, settings.format) {
            (Rounding::Nearest, MergedFormat::Nvfp4) => "try --rounding stochastic or --format merged-bf16, ",
            (Rounding::Nearest, MergedFormat::Bf16) => "try --rounding stochastic, ",
            (Rounding::Stochastic, MergedFormat::Nvfp4) => "try --format merged-bf16, ",
            (Rounding::Stochastic, MergedFormat::Bf16) => "",
        };
        bail!("the merge {effect}; {suggestion}serve the adapter unmerged, or pass --force to keep the merge anyway")
    }
}

/// Prints to standard error, because standard output has only the path of the output directory.
fn print_retention_table(report: &MergeReport) {
    if report.components.is_empty() {
        return warn!("the adapter's update is zero, so the output is the base model");
    }
    print_to_stderr(&format!(
        "{:14}  {:>11}  {:>16}  {:>15}",
        "part", "update kept", "update / weights", "noise / weights"
    ));
    for (component, retention) in &report.components {
        let retained_percent = 100.0 * retention.retained_fraction();
        let update = retention.relative_update();
        let noise = retention.relative_noise();
        print_to_stderr(&format!("{component:14}  {retained_percent:>10.1}%  {update:>16.2e}  {noise:>15.2e}"));
    }
}
