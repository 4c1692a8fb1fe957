//! The config of one decoder layer.

use checkpoint::peft::LinearSpec;

use super::feed_forward::{FeedForwardConfig, MoeConfig};
use super::mixer::MixerConfig;
use super::module::{LinearConfig, NormConfig};

/// A pre-norm decoder layer: a token mixer and a feed-forward block, each of which adds to the residual.
#[derive(Clone, Debug, PartialEq)]
pub struct LayerConfig {
    /// The norm of the mixer's input.
    pub mixer_norm: NormConfig,
    /// The token mixer.
    pub mixer: MixerConfig,
    /// The norm of the feed-forward block's input.
    pub feed_forward_norm: NormConfig,
    /// The feed-forward block.
    pub feed_forward: FeedForwardConfig,
}

impl LayerConfig {
    /// Returns the linear layers that can take LoRA: those of the mixer, then those of the feed-forward block.
    pub fn get_linear_configs(&self) -> Vec<&LinearConfig> {
        [self.mixer.get_linear_configs(), self.feed_forward.get_linear_configs()].concat()
    }

    /// Returns the specs of [`Self::get_linear_configs`].
    pub fn get_linear_specs(&self) -> Vec<LinearSpec> {
        self.get_linear_configs().into_iter().map(|linear| linear.spec.clone()).collect()
    }

    /// Returns the feed-forward block if it is a mixture of experts.
    pub fn get_moe_config(&self) -> Option<&MoeConfig> {
        match &self.feed_forward {
            FeedForwardConfig::Dense(_) => None,
            FeedForwardConfig::Moe(moe) => Some(moe),
        }
    }
}
