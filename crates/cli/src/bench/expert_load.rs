//! The number of distinct experts that one decode step activates in each layer, which determines its memory traffic.
//!
//! Sampling and training route identically, so the routing is read from the activations of a training pass.

use std::collections::HashSet;

use anyhow::Result;
use model::{ForwardMode, LoraAdapter, Model, ModelBatch};
use ops::{Batch, Device};
use train::compute_mean;

use super::table::TableRow;

/// The token limit of one forward pass. Every layer saves its activations, so a larger pass could raise the peak memory
/// that `bench` reports. The context of a longer sequence is truncated on the left.
const MAX_FORWARD_TOKENS: usize = 1024;

/// The input of one request in its last decode step: the last token, and the context before it.
pub struct DecodeInput {
    /// The part of the context that completions of the same prompt share.
    prefix: Vec<u32>,
    /// The remaining tokens, of which there is at least one.
    suffix: Vec<u32>,
}

impl DecodeInput {
    pub fn new(prompt: &[u32], completion: &[u32]) -> Self {
        // The last token of the completion is the output of the step.
        let mut prefix = [prompt, &completion[..completion.len() - 1]].concat();
        let truncated_count = prefix.len().saturating_sub(MAX_FORWARD_TOKENS);
        prefix.drain(..truncated_count);
        let suffix = prefix.split_off((prompt.len() - 1).saturating_sub(truncated_count));
        Self { prefix, suffix }
    }
}

/// Returns the statistics of a decode step with `inputs`, or `None` if there are no inputs or no routed experts.
pub fn measure_expert_load<D: Device>(
    model: &Model<D>,
    adapter: &LoraAdapter<D>,
    inputs: &[DecodeInput],
) -> Result<Option<TableRow>> {
    let Some(moe_config) = model.config().get_moe_configs().next().filter(|_| !inputs.is_empty()) else {
        return Ok(None);
    };
    let mut active_experts = vec![HashSet::new(); model.config().get_moe_configs().count()];
    for group in inputs.chunk_by(|left, right| left.prefix == right.prefix) {
        let max_suffix_length = group.iter().map(|input| input.suffix.len()).max().expect("a group is not empty");
        for chunk in group.chunks((MAX_FORWARD_TOKENS - group[0].prefix.len()) / max_suffix_length) {
            record_active_experts(model, adapter, chunk, &mut active_experts)?;
        }
    }
    let counts = Vec::from_iter(active_experts.iter().map(|experts| experts.len() as f64));
    let mean_count = compute_mean(counts.iter().copied());
    let min_count = counts.iter().copied().fold(f64::INFINITY, f64::min);
    let router = moe_config.router.routing;
    let expert_count = router.expert_count as f64;
    let uniform_count = expert_count * (1.0 - (1.0 - router.top_k as f64 / expert_count).powi(inputs.len() as i32));
    let value =
        format!("mean {mean_count:.1}, min {min_count}, of {expert_count}; uniform routing gives {uniform_count:.1}");
    Ok(Some(TableRow::new("  active experts per layer in a decode step", value)))
}

/// Adds the experts of the last token of each of `inputs`, which share their prefix, to the set of each MoE layer.
fn record_active_experts<D: Device>(
    model: &Model<D>,
    adapter: &LoraAdapter<D>,
    inputs: &[DecodeInput],
    active_experts: &mut [HashSet<u32>],
) -> Result<()> {
    let mut batch = Batch::default();
    let prefix = &inputs[0].prefix;
    let prefix_node = (!prefix.is_empty()).then(|| {
        batch.push_tree_node(prefix, None);
        0
    });
    let mut last_rows = Vec::new();
    for input in inputs {
        batch.push_tree_node(&input.suffix, prefix_node);
        last_rows.push(batch.tokens.len() - 1);
    }
    let device = model.device();
    let metadata = model.upload_batch(&batch, batch.max_sequence_length())?;
    let page_table = device.upload(&batch.build_page_table(), 1)?;
    let model_batch =
        ModelBatch { metadata: &metadata, page_table: &page_table, dp_token_counts: &[batch.tokens.len()] };
    let mode = ForwardMode::Train { saved_layer_count: model.config().layers.len() };
    let activations = model.forward(adapter, model_batch, mode)?.activations;
    for (experts, topk_ids) in active_experts.iter_mut().zip(activations.get_topk_ids()) {
        let top_k = topk_ids.column_count();
        let expert_ids = device.download(topk_ids)?;
        experts.extend(last_rows.iter().flat_map(|row| &expert_ids[row * top_k..][..top_k]));
    }
    Ok(())
}
