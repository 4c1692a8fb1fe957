//! The policy that training starts from.

use std::path::Path;

use checkpoint::peft::LoraRankConfig;
use engine::{AdapterId, Engine};
use model::{AdapterMode, AdapterSource, LoraAdapter};
use ops::Device;

use crate::config::LoraConfig;
use crate::error::{AdapterMismatch, Error, Result};

/// Adds the trainable policy to `engine`: the adapter in `adapter_directory`, or else a new one from `lora` and `seed`.
///
/// With a LoRA rank of 0, nothing is added, and the policy is [`AdapterId::BASE`].
pub fn add_initial_policy<D: Device>(
    engine: &mut Engine<D>,
    lora: &LoraConfig,
    adapter_directory: Option<&Path>,
    seed: u64,
) -> Result<AdapterId> {
    if lora.is_disabled() {
        return Ok(AdapterId::BASE);
    }
    let Some(directory) = adapter_directory else {
        return Ok(engine.add_adapter(&lora.to_adapter_source(seed), AdapterMode::Training)?);
    };
    let policy = engine.add_adapter(&AdapterSource::Directory(directory.to_owned()), AdapterMode::Training)?;
    if let Some(mismatch) = find_mismatch(lora, engine.get_adapter(policy)?) {
        engine.remove_adapter(policy)?;
        return Err(Error::LoraConflictsWithAdapter { path: directory.to_owned(), mismatch });
    }
    Ok(policy)
}

/// Returns the first property of `adapter` that contradicts a key that is set in `lora`.
fn find_mismatch<D: Device>(lora: &LoraConfig, adapter: &LoraAdapter<D>) -> Option<AdapterMismatch> {
    for LoraRankConfig { rank, alpha } in adapter.iter_rank_configs().filter(|rank_config| rank_config.rank > 0) {
        if lora.rank.is_some_and(|expected| expected != rank) || lora.alpha.is_some_and(|expected| expected != alpha) {
            return Some(AdapterMismatch::RankConfig { rank, alpha });
        }
    }
    let expected = lora.get_targets();
    let actual = adapter.get_targets();
    if lora.targets.is_some() && (expected.mlp != actual.mlp || expected.attention != actual.attention) {
        return Some(AdapterMismatch::Targets { mlp: actual.mlp, attention: actual.attention });
    }
    let has_other_sharing = lora.sharing.is_some() && expected.shared_outer != actual.shared_outer;
    (has_other_sharing && adapter.has_experts())
        .then_some(AdapterMismatch::Sharing { shared_outer: actual.shared_outer })
}
