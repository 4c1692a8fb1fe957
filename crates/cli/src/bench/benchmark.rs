//! The end-to-end benchmarks, and the table rows that describe their results.

use engine::Workload;
use train::Metrics;

use super::expert_load::DecodeInput;
use super::table::TableRow;
use crate::size_parsers::BatchShape;

#[derive(Clone, Copy)]
pub enum Benchmark {
    Decode { batch_size: usize, context_length: usize, uses_adapter: bool },
    Prefill(BatchShape),
    Train(BatchShape),
    Grpo(Workload),
}

/// The result of one run of a [`Benchmark`].
#[derive(Default)]
pub struct RunResult {
    pub seconds: f64,
    /// The last decode step of each request, for the expert load statistics.
    pub decode_inputs: Vec<DecodeInput>,
    /// In a GRPO step, the part of `seconds` that sampling took.
    pub rollout_seconds: f64,
    /// The metrics of a GRPO step.
    pub metrics: Metrics,
}

impl Benchmark {
    /// Returns the benchmark that gives each of `dp_size` data-parallel ranks the work of `self`.
    pub fn scale_to_dp_size(mut self, dp_size: usize) -> Self {
        match &mut self {
            Self::Decode { batch_size, .. } => *batch_size *= dp_size,
            Self::Prefill(shape) | Self::Train(shape) => shape.sequence_count *= dp_size,
            Self::Grpo(workload) => workload.prompt_count *= dp_size,
        }
        self
    }

    /// Returns the workload for the memory planner, if the benchmark trains.
    pub fn get_training_workload(self) -> Option<Workload> {
        match self {
            Self::Train(shape) => Some(shape.to_sft_workload()),
            Self::Grpo(workload) => Some(workload),
            Self::Decode { .. } | Self::Prefill(_) => None,
        }
    }

    pub fn format_result(self, result: &RunResult) -> Vec<TableRow> {
        let RunResult { seconds, rollout_seconds, .. } = *result;
        let format_throughput =
            |token_count: usize| format!("{:.0} tokens/s, {:.2} ms", token_count as f64 / seconds, seconds * 1e3);
        match self {
            Self::Decode { batch_size, context_length, uses_adapter } => {
                let variant = if uses_adapter { "nothing shared" } else { "adapter off" };
                let label = format!("decode, batch {batch_size}, context {context_length}, {variant}");
                vec![TableRow::new(label, format_throughput(batch_size))]
            }
            Self::Prefill(shape) => {
                let label = format!("prefill, {} x {}", shape.sequence_count, shape.sequence_length);
                vec![TableRow::new(label, format_throughput(shape.token_count()))]
            }
            Self::Train(shape) => {
                let label = format!("train, {} x {}, AdamW included", shape.sequence_count, shape.sequence_length);
                vec![TableRow::new(label, format_throughput(shape.token_count()))]
            }
            Self::Grpo(Workload { prompt_count, samples_per_prompt, prompt_tokens, completion_tokens, .. }) => {
                let label = format!(
                    "GRPO step, {prompt_count} prompts of {prompt_tokens} x {samples_per_prompt} samples of \
                     {completion_tokens}"
                );
                let sampled_count = result.metrics.get("rollout/tokens").unwrap_or_default();
                let trained_count = result.metrics.get("train/tokens").unwrap_or_default();
                let training_seconds = seconds - rollout_seconds;
                let training =
                    format!("{training_seconds:.2} s, {trained_count} tokens trained, prompts once per group");
                vec![
                    TableRow::new(label, format!("{seconds:.2} s")),
                    TableRow::new("  sampling", format!("{rollout_seconds:.2} s, {sampled_count} tokens sampled")),
                    TableRow::new("  training", training),
                ]
            }
        }
    }
}
