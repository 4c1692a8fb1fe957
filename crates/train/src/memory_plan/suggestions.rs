//! Searches for changes with which a run would fit in memory. Every suggestion is verified by its own plan.

use common::{ErrorKind, HasErrorKind};
use engine::MemoryPlanRequest;
use rayon::prelude::*;
use serde::Serialize;

use super::settings::MemoryPlanSettings;
use crate::config::{LoraConfig, LoraSharing};
use crate::error::Result;

/// Micro-batches and sequences shorter than this are not suggested.
const MIN_TOKENS: usize = 256;
const MIN_LORA_RANK: usize = 4;
const MAX_WORLD_SIZE: usize = 1024;

/// A change with which a run fits.
#[derive(Clone, Debug, Serialize)]
pub struct Suggestion {
    /// A description of the change.
    pub change: String,
    /// The number of devices after the change.
    #[serde(rename = "gpus")]
    pub world_size: usize,
    /// The peak memory of each device after the change.
    pub total_bytes: usize,
}

/// Reduces one setting by one step, and describes its new value. Returns `None` if the setting is at its minimum.
type Reduction = fn(&mut MemoryPlanSettings) -> Result<Option<String>>;

/// The reductions, in ascending order of their effect on what is learned.
const REDUCTIONS: [Reduction; 4] = [halve_micro_batch, share_outer_matrices, halve_lora_rank, halve_sequence_length];

/// A changed request that has not been planned yet.
struct Candidate {
    request: MemoryPlanRequest,
    change: String,
}

/// Returns each reduction that suffices by itself, or else a combination of them. The last suggestion is the smallest
/// number of devices that needs no other change.
pub fn find_suggestions(settings: &MemoryPlanSettings) -> Result<Vec<Suggestion>> {
    let (reductions, parallel_config) =
        rayon::join(|| suggest_reductions(settings), || suggest_parallel_config(&settings.request));
    Ok(reductions?.into_iter().chain(parallel_config?).collect())
}

fn suggest_reductions(settings: &MemoryPlanSettings) -> Result<Vec<Suggestion>> {
    let search_reductions = |reductions: &[Reduction]| find_first_fit(&list_candidates(settings.clone(), reductions)?);
    let results: Vec<_> = REDUCTIONS.par_chunks(1).map(search_reductions).collect::<Result<_>>()?;
    let mut suggestions: Vec<_> = results.into_iter().flatten().collect();
    if suggestions.is_empty() {
        suggestions.extend(search_reductions(&REDUCTIONS)?);
    }
    Ok(suggestions)
}

/// Applies `reductions` round-robin until none applies, and returns the request after each application.
fn list_candidates(mut settings: MemoryPlanSettings, reductions: &[Reduction]) -> Result<Vec<Candidate>> {
    let mut changes = vec![None; reductions.len()];
    let mut candidates = Vec::new();
    loop {
        let previous_count = candidates.len();
        for (index, reduce) in reductions.iter().enumerate() {
            let Some(change) = reduce(&mut settings)? else { continue };
            changes[index] = Some(change);
            let change = changes.iter().flatten().map(String::as_str).collect::<Vec<_>>().join(" and ");
            candidates.push(Candidate { request: settings.request.clone(), change });
        }
        if candidates.len() == previous_count {
            return Ok(candidates);
        }
    }
}

/// Bisects `candidates`, whose memory use must not increase, because each plan runs the model on a shape-only device.
fn find_first_fit(candidates: &[Candidate]) -> Result<Option<Suggestion>> {
    let Some((smallest, mut remaining)) = candidates.split_last() else { return Ok(None) };
    let Some(mut first_fit) = plan_candidate(smallest)? else { return Ok(None) };
    while !remaining.is_empty() {
        let middle = (remaining.len() - 1) / 2;
        match plan_candidate(&remaining[middle])? {
            Some(suggestion) => {
                first_fit = suggestion;
                remaining = &remaining[..middle];
            }
            None => remaining = &remaining[middle + 1..],
        }
    }
    Ok(Some(first_fit))
}

/// Tries the current number of devices and then each larger power of two. The search is linear, because the tokens
/// that an expert-parallel group gathers grow with the number of devices.
fn suggest_parallel_config(request: &MemoryPlanRequest) -> Result<Option<Suggestion>> {
    let mut world_size = request.parallel_config.world_size;
    while world_size <= MAX_WORLD_SIZE {
        if let Some(&parallel_config) = request.model_config.list_parallel_configs(world_size).first()
            && parallel_config != request.parallel_config
        {
            let request = MemoryPlanRequest { parallel_config, ..request.clone() };
            match plan_candidate(&Candidate { request, change: parallel_config.to_string() }) {
                Ok(None) => {}
                // Full-weight training rejects the configurations that split an NVFP4 matrix.
                Err(error) if error.kind() == ErrorKind::InvalidInput => {}
                result => return result,
            }
        }
        world_size = (world_size + 1).next_power_of_two();
    }
    Ok(None)
}

/// Returns `candidate` as a suggestion if it fits.
fn plan_candidate(candidate: &Candidate) -> Result<Option<Suggestion>> {
    let plan = candidate.request.compute_plan()?;
    let world_size = candidate.request.parallel_config.world_size;
    Ok(plan.fits.then(|| Suggestion { change: candidate.change.clone(), world_size, total_bytes: plan.total_bytes }))
}

fn halve_micro_batch(settings: &mut MemoryPlanSettings) -> Result<Option<String>> {
    let limits = &mut settings.request.limits;
    Ok((limits.max_batch_tokens / 2 >= MIN_TOKENS).then(|| {
        limits.max_batch_tokens /= 2;
        format!("micro_batch_tokens = {}", limits.max_batch_tokens)
    }))
}

fn share_outer_matrices(settings: &mut MemoryPlanSettings) -> Result<Option<String>> {
    let Some(lora) = settings.lora.clone() else { return Ok(None) };
    if !settings.request.model_config.has_experts() || lora.is_disabled() || lora.get_targets().shared_outer {
        return Ok(None);
    }
    settings.set_lora(LoraConfig { sharing: Some(LoraSharing::SharedOuter), ..lora })?;
    Ok(Some("the shared-outer layout".into()))
}

/// For full-weight training, the first step is a LoRA of the default rank.
fn halve_lora_rank(settings: &mut MemoryPlanSettings) -> Result<Option<String>> {
    let Some(lora) = settings.lora.clone() else { return Ok(None) };
    let rank = match lora.is_disabled() {
        true => LoraConfig::default().get_rank_config().rank,
        false => lora.get_rank_config().rank / 2,
    };
    if rank < MIN_LORA_RANK {
        return Ok(None);
    }
    settings.set_lora(LoraConfig { rank: Some(rank), ..lora })?;
    Ok(Some(format!("a LoRA of rank {rank}")))
}

/// Only a sequence that exceeds `max_batch_tokens` enlarges a micro-batch, so shorter sequences are not reduced.
fn halve_sequence_length(settings: &mut MemoryPlanSettings) -> Result<Option<String>> {
    let MemoryPlanRequest { workload, limits, .. } = &mut settings.request;
    Ok((workload.max_sequence_length() > limits.max_batch_tokens.max(2 * MIN_TOKENS)).then(|| {
        workload.prompt_tokens = workload.prompt_tokens.div_ceil(2);
        workload.completion_tokens = workload.completion_tokens.div_ceil(2);
        format!("sequences of {} tokens", workload.max_sequence_length())
    }))
}
