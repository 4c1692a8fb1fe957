//! The messages between a Python reward term and `halfbyte_reward_caller.py`.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::batch::RewardBatch;

/// The calling convention of a Python reward function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RewardSignature {
    /// `f(prompts, completions, **columns)`
    Trl,
    /// `f(data_source, solution_str, ground_truth, extra_info)`
    Verl,
    /// `f(data_sources, solution_strs, ground_truths, extra_infos)`
    VerlBatch,
    /// `f(args, sample)`
    Miles,
    /// `f(args, samples)`
    MilesGroup,
}

/// The content of a worker's handshake.
#[derive(Deserialize)]
pub struct FunctionInfo {
    pub signature: RewardSignature,
    pub is_async: bool,
    /// The parameters without a default value that dataset columns must provide.
    pub required_columns: Vec<String>,
}

/// The reply to one call of a request.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CallReply {
    /// The function returned. `values` and `extras` have one entry per sample of the call.
    Returned {
        call_index: usize,
        values: Vec<Value>,
        extras: Vec<Map<String, Value>>,
    },
    Raised {
        call_index: usize,
        message: String,
    },
}

/// Returns the sample indices of each call. A function that takes lists receives one group per call, independent of
/// the number of workers.
pub fn partition_into_calls(batch: &RewardBatch, signature: RewardSignature) -> Vec<Vec<usize>> {
    let takes_lists = !matches!(signature, RewardSignature::Verl | RewardSignature::Miles);
    let mut calls = Vec::new();
    let mut start = 0;
    for samples in batch.samples.chunk_by(|left, right| takes_lists && left.group_index == right.group_index) {
        calls.push(Vec::from_iter(start..start + samples.len()));
        start += samples.len();
    }
    calls
}

/// Encodes one request line with a call for each list of sample indices in `calls`.
pub fn encode_request(
    batch: &RewardBatch,
    calls: &[Vec<usize>],
    signature: RewardSignature,
    column_names: &BTreeSet<String>,
) -> String {
    let calls: Vec<_> = calls.iter().map(|sample_indices| encode_call(batch, sample_indices, signature)).collect();
    let trainer_state = json!({"global_step": batch.global_step, "max_steps": batch.max_steps, "epoch": batch.epoch});
    json!({"trainer_state": trainer_state, "column_names": column_names, "calls": calls}).to_string()
}

fn encode_call(batch: &RewardBatch, sample_indices: &[usize], signature: RewardSignature) -> Value {
    let samples = Vec::from_iter(sample_indices.iter().map(|&index| &batch.samples[index]));
    let example = samples[0].example;
    let mut call = json!({
        "prompt": example.prompt,
        "label": example.label,
        "completions": Vec::from_iter(samples.iter().map(|sample| sample.completion)),
        "completion_ids": Vec::from_iter(samples.iter().map(|sample| sample.completion_ids)),
    });
    match signature {
        RewardSignature::Trl => call["columns"] = example.columns.clone().into(),
        RewardSignature::Verl | RewardSignature::VerlBatch => {
            call["data_source"] = example.columns.get("data_source").cloned().into();
            call["extra_info"] = example.get_metadata("extra_info");
        }
        RewardSignature::Miles | RewardSignature::MilesGroup => {
            call["metadata"] = example.get_metadata("metadata");
            call["prompt_ids"] = samples[0].prompt_ids.into();
            call["is_truncated"] = samples.iter().map(|sample| sample.is_truncated).collect();
            call["group_index"] = samples[0].group_index.into();
            call["sample_indices"] = sample_indices.into();
            call["prompt_fields"] = samples[0].get_miles_prompt();
        }
    }
    call
}
