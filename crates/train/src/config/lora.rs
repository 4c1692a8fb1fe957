//! The `[lora]` table.

use std::path::Path;

use checkpoint::peft::LoraRankConfig;
use clap::ValueEnum;
use common::RngKey;
use model::{AdapterSource, BackwardMode, LoraTargets};
use serde::{Deserialize, Serialize};
use serde_with::formats::PreferMany;
use serde_with::{OneOrMany, serde_as};

use super::error::{ConfigError, validate_value};

const DEFAULT_RANK: usize = 16;
const DEFAULT_ALPHA: f64 = 32.0;
const MAX_RANK: usize = 128;

/// The shape of a new adapter. An unset key takes its default, or the value of the adapter that the run starts from.
#[serde_as]
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[expect(missing_docs, reason = "docs/run-file.md documents the keys")]
pub struct LoraConfig {
    pub rank: Option<usize>,
    pub alpha: Option<f64>,
    #[serde_as(as = "Option<OneOrMany<_, PreferMany>>")]
    pub targets: Option<Vec<LoraTarget>>,
    #[serde(rename = "layout")]
    pub sharing: Option<LoraSharing>,
}

/// A set of target modules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum LoraTarget {
    /// Every dense MLP and every expert
    Mlp,
    /// The attention projections
    Attention,
}

/// Whether the experts of a layer share LoRA matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum LoraSharing {
    /// Each expert has separate A and B matrices
    PerExpert,
    /// Experts share the matrices on the residual side: A of the gate and up projections, B of the down projection
    SharedOuter,
}

impl LoraConfig {
    /// Returns the config, with every key set, of an adapter with `rank_config` and `targets`.
    pub fn from_shape(rank_config: LoraRankConfig, targets: LoraTargets) -> Self {
        let modules = [targets.mlp.then_some(LoraTarget::Mlp), targets.attention.then_some(LoraTarget::Attention)];
        Self {
            rank: Some(rank_config.rank),
            alpha: Some(rank_config.alpha),
            targets: Some(modules.into_iter().flatten().collect()),
            sharing: Some(if targets.shared_outer { LoraSharing::SharedOuter } else { LoraSharing::PerExpert }),
        }
    }

    /// Returns whether the rank is 0, which selects full-weight training.
    pub fn is_disabled(&self) -> bool {
        self.rank == Some(0)
    }

    /// Returns the rank and alpha of a new adapter.
    pub fn get_rank_config(&self) -> LoraRankConfig {
        LoraRankConfig { rank: self.rank.unwrap_or(DEFAULT_RANK), alpha: self.alpha.unwrap_or(DEFAULT_ALPHA) }
    }

    /// Returns the target modules of a new adapter.
    pub fn get_targets(&self) -> LoraTargets {
        let modules = self.targets.as_deref().unwrap_or(&[LoraTarget::Mlp]);
        LoraTargets {
            mlp: modules.contains(&LoraTarget::Mlp),
            attention: modules.contains(&LoraTarget::Attention),
            shared_outer: self.sharing == Some(LoraSharing::SharedOuter),
        }
    }

    /// Returns the source of a new adapter, whose A matrices are initialized from `seed` and whose B matrices are 0.
    pub fn to_adapter_source(&self, seed: u64) -> AdapterSource {
        AdapterSource::Random {
            targets: self.get_targets(),
            rank_config: self.get_rank_config(),
            key: RngKey::new(seed).fold_in_name("adapter"),
            b_bound: 0.0,
        }
    }

    /// Returns the mode of full-weight training given the `backward` key, or `None` for LoRA training.
    pub fn get_backward_mode(&self, backward: Option<BackwardMode>) -> Option<BackwardMode> {
        self.is_disabled().then(|| backward.unwrap_or_default())
    }

    /// Like [`Self::validate_values`], and rejects an `adapter` or `backward` key that contradicts the rank.
    pub fn validate_combination(
        &self,
        adapter: Option<&Path>,
        backward: Option<BackwardMode>,
    ) -> Result<(), ConfigError> {
        self.validate_values()?;
        match self.is_disabled() {
            true if adapter.is_some() => Err(ConfigError::AdapterWithFullWeights),
            false if backward == Some(BackwardMode::HighPrecision) => Err(ConfigError::HighPrecisionWithLora),
            _ => Ok(()),
        }
    }

    /// Rejects values that are out of range.
    pub fn validate_values(&self) -> Result<(), ConfigError> {
        let LoraRankConfig { rank, alpha } = self.get_rank_config();
        let expected_rank = format_args!("from 1 to {MAX_RANK}, or 0 to train all weights");
        validate_value("lora.rank", rank, rank <= MAX_RANK, expected_rank)?;
        validate_value("lora.alpha", alpha, alpha > 0.0 && alpha.is_finite(), "a finite number above 0")?;
        if self.targets.as_ref().is_some_and(Vec::is_empty) {
            return Err(ConfigError::NoLoraTargets);
        }
        Ok(())
    }
}
