//! `halfbyte plan`: prints the memory that a run will use on each device.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use common::format_bytes;
use cpu::Cpu;
use cuda::Cuda;
use engine::{DeviceChoice, MemoryPlan, MemoryPlanRequest, ModelFiles, ParallelOptions, Precision, Workload};
use ops::{Device, TensorOps};
use serde_json::json;
use train::config::RlConfig;
use train::memory_plan::{MemoryPlanSettings, Suggestion, find_suggestions};

use crate::adapter_options::AdapterOptions;
use crate::size_parsers::{BatchShape, parse_batch_shape, parse_count, parse_memory_size, parse_rl_workload};

/// The free GPU memory that is assumed on a machine without a GPU.
const DEFAULT_GPU_BYTES: usize = 80_000_000_000;
const DEFAULT_PROMPT_TOKENS: usize = 512;
/// The upper bound of every count and length.
const MAX_SIZE: usize = 1 << 20;

#[derive(Args)]
pub struct PlanArgs {
    /// The model: a directory or a Hub id. Only its config is read
    #[arg(long)]
    model: String,
    #[command(flatten)]
    parallel: ParallelOptions,
    /// The free memory of each GPU, such as 141, 141GB or 80GiB [default: that of this machine's GPU, else 80GB]
    #[arg(long, value_name = "SIZE", value_parser = parse_memory_size)]
    gpu_memory: Option<usize>,
    /// `cpu` plans for this machine's CPU and memory; the other values plan for GPUs
    #[arg(long, default_value = "auto", ignore_case = true)]
    device: DeviceChoice,
    #[command(flatten)]
    adapter_options: AdapterOptions,
    /// An initial adapter, instead of a new one
    #[arg(long, value_name = "DIR", conflicts_with_all = ["rank", "targets", "lora_sharing"])]
    adapter: Option<PathBuf>,
    /// Include a frozen copy of the weights or of --adapter, the reference policy of a KL term
    #[arg(long)]
    kl: bool,
    /// An RL step: prompts, samples per prompt, prompt length and completion length [default: 8x16x512x256]
    #[arg(long, value_name = "NxNxTOKENSxTOKENS", value_parser = parse_rl_workload::<MAX_SIZE>)]
    rl: Option<Workload>,
    /// In the RL step, distribute the completion lengths evenly from TOKENS to the full length
    #[arg(long = "shortest", value_name = "TOKENS", value_parser = parse_count::<MAX_SIZE>, conflicts_with = "sft")]
    min_completion_tokens: Option<usize>,
    /// An SFT step instead: the number and length of its sequences
    #[arg(long, value_name = "NxTOKENS", value_parser = parse_batch_shape::<MAX_SIZE>, conflicts_with = "rl")]
    sft: Option<BatchShape>,
    /// The maximum number of tokens in a forward pass [default: 10240 on a GPU; 512 on the CPU]
    #[arg(long, value_name = "TOKENS", value_parser = parse_count::<MAX_SIZE>)]
    micro_batch_tokens: Option<usize>,
    /// Print one JSON object, with sizes in bytes
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    precision: Precision,
}

impl PlanArgs {
    pub fn run_command(&self) -> Result<()> {
        self.adapter_options.validate_flags()?;
        let files = ModelFiles::open(&self.model)?;
        let is_cpu = self.device == DeviceChoice::Cpu;
        let mut settings =
            if is_cpu { self.create_settings::<Cpu>(&files)? } else { self.create_settings::<Cuda>(&files)? };
        let parallel_config = self.parallel.select_parallel_config(&files.config, self.parallel.get_world_size()?)?;
        ensure!(
            !is_cpu || parallel_config.world_size == 1,
            "--device cpu is one device; omit --gpus, --tp, --ep and --etp"
        );
        settings.request.parallel_config = parallel_config;
        let plan = settings.request.compute_plan()?;
        let mut suggestions = if plan.fits { vec![] } else { find_suggestions(&settings)? };
        suggestions.retain(|suggestion| !is_cpu || suggestion.world_size == 1);
        let request = &settings.request;
        let output = match self.json {
            true => format_json(request, &plan, &suggestions),
            false => {
                [self.format_header(request), format_table(request, &plan), format_conclusion(&plan, &suggestions)]
                    .join("\n\n")
            }
        };
        Ok(writeln!(io::stdout(), "{output}")?)
    }

    fn get_free_bytes(&self) -> Result<usize> {
        Ok(match self.gpu_memory {
            Some(byte_count) => byte_count,
            None if self.device == DeviceChoice::Cpu => Cpu::new().available_bytes()?,
            None if Cuda::is_present() => Cuda::new()?.available_bytes()?,
            None => DEFAULT_GPU_BYTES,
        })
    }

    fn create_settings<D: Device>(&self, files: &ModelFiles) -> Result<MemoryPlanSettings> {
        let free_bytes = self.get_free_bytes()?;
        let adapter_directory = self.adapter.as_deref();
        files.validate_adapter_config(adapter_directory)?;
        let lora = self.adapter_options.to_lora_config();
        let backward_mode = self.adapter_options.get_backward_mode();
        let metadata = files.resolve_metadata(&self.precision, adapter_directory)?;
        let workload = self.create_workload(files.config.max_position_embeddings)?;
        let mut settings =
            MemoryPlanSettings::new::<D>(&files.config, &metadata, &lora, backward_mode, workload, free_bytes)?
                .with_files(files, adapter_directory)?;
        settings.request.limits.max_batch_tokens = self.micro_batch_tokens.unwrap_or(D::PROFILE.default_batch_tokens);
        settings.request.holds_reference = self.kl && (lora.is_disabled() || adapter_directory.is_some());
        Ok(settings)
    }

    fn create_workload(&self, context_length: usize) -> Result<Workload> {
        let defaults = RlConfig::default();
        let half_context = (context_length / 2).max(1);
        let default_workload = Workload::for_rl(
            defaults.prompts_per_step,
            defaults.samples_per_prompt,
            DEFAULT_PROMPT_TOKENS.min(half_context),
            defaults.max_tokens.min(half_context),
        );
        let rl_workload =
            Workload { min_completion_tokens: self.min_completion_tokens, ..self.rl.unwrap_or(default_workload) };
        let workload = self.sft.map_or(rl_workload, BatchShape::to_sft_workload);
        let sequence_length = workload.max_sequence_length();
        ensure!(
            sequence_length <= context_length,
            "the sequence length ({sequence_length}) exceeds the model's context length ({context_length})"
        );
        Ok(workload)
    }

    fn format_header(&self, request: &MemoryPlanRequest) -> String {
        let Workload { prompt_count, samples_per_prompt, prompt_tokens, completion_tokens, min_completion_tokens } =
            request.workload;
        let completion_lengths = match min_completion_tokens.filter(|&min_tokens| min_tokens < completion_tokens) {
            Some(min_tokens) => format!("{min_tokens} to {completion_tokens}"),
            None => completion_tokens.to_string(),
        };
        let step = match completion_tokens {
            0 => format!("SFT on {prompt_count} x {prompt_tokens} tokens"),
            _ => format!(
                "RL on {prompt_count} prompts of {prompt_tokens} tokens x {samples_per_prompt} samples of \
                 {completion_lengths}"
            ),
        };
        let model = &self.model;
        match request.parallel_config.world_size {
            1 if self.device == DeviceChoice::Cpu => format!("{model} on the CPU\n{step}"),
            1 => format!("{model} on one GPU\n{step}"),
            world_size => {
                let label = request.parallel_config.format_label();
                format!("{model} on each of {world_size} GPUs{label}\n{step}, in each TP group")
            }
        }
    }
}

fn format_table(request: &MemoryPlanRequest, plan: &MemoryPlan) -> String {
    let parameter_note = format!("{:.1} M trainable parameters", plan.trainable_parameter_count as f64 / 1e6);
    let activation_note = match plan.fits {
        true => format!(
            "only while training: {} tokens per micro-batch; {} of {} layers are not recomputed",
            plan.micro_batch_tokens,
            plan.saved_layer_count,
            request.model_config.layers.len()
        ),
        false => "only while training: the minimum that the engine requires".into(),
    };
    let format_row = |label: &str, byte_count: usize, note: &str| {
        (byte_count > 0).then(|| format!("{label:<16}{:>11}   {note}", format_bytes(byte_count)).trim_end().to_owned())
    };
    let rows = [
        format_row("weights", plan.weights_bytes, ""),
        format_row("adapter", plan.adapter_bytes, "in bf16"),
        format_row("KL reference", plan.reference_bytes, ""),
        format_row("gradients", plan.gradients_bytes, &parameter_note),
        format_row("optimizer", plan.optimizer_bytes, "master weights and two moments"),
        format_row("KV cache", plan.kv_cache_bytes, if plan.fits { "only while sampling" } else { "for one sequence" }),
        format_row("sampling passes", plan.sampling_bytes, "only while sampling"),
        format_row("activations", plan.activations_bytes, &activation_note),
        format_row("total", plan.total_bytes, "at the peak"),
    ];
    Vec::from_iter(rows.into_iter().flatten()).join("\n")
}

fn format_conclusion(plan: &MemoryPlan, suggestions: &[Suggestion]) -> String {
    let free_size = format_bytes(plan.free_bytes);
    if plan.fits {
        let min_size = format_bytes(plan.min_free_bytes);
        let requirement = match plan.min_free_bytes < plan.total_bytes {
            true => format!("With more recomputation it runs in as little as {min_size}"),
            false => format!("It needs {min_size} free, because the engine reserves headroom beyond the total"),
        };
        return format!("It fits in {free_size}. {requirement}.");
    }
    if suggestions.is_empty() {
        return format!("It does not fit in {free_size}, nor would it with smaller settings.");
    }
    let format_suggestion =
        |suggestion: &Suggestion| format!("\n  {} ({})", suggestion.change, format_bytes(suggestion.total_bytes));
    let suggestion_lines: String = suggestions.iter().map(format_suggestion).collect();
    format!("It does not fit in {free_size}. It would with any of these:{suggestion_lines}")
}

fn format_json(request: &MemoryPlanRequest, plan: &MemoryPlan, suggestions: &[Suggestion]) -> String {
    let mut output = json!(plan);
    output["gpus"] = json!(request.parallel_config.world_size);
    output["tp"] = json!(request.parallel_config.tp_size);
    output["ep"] = json!(request.parallel_config.ep_size);
    output["etp"] = json!(request.parallel_config.etp_size);
    output["workload"] = json!(request.workload);
    output["would_fit"] = json!(suggestions);
    output.to_string()
}
