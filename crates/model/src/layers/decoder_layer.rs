//! One pre-norm decoder layer: a token mixer and a feed-forward block.

use std::sync::Arc;

use ops::{AddNormOutput, Device, Result, Tensor, bf16};

use super::context::ForwardContext;
use super::feed_forward::{FeedForward, FeedForwardActivations};
use super::indexer::TopkKeys;
use super::mixer::{Mixer, MixerActivations};
use super::norm::Norm;
use crate::config::LayerConfig;
use crate::loader::WeightLoader;
use crate::lora::LoraAdapter;

pub(crate) struct DecoderLayer<D: Device> {
    pub mixer: Mixer<D>,
    feed_forward_norm: Norm,
    feed_forward: FeedForward<D>,
}

/// What one layer passes to the next.
pub(crate) struct LayerInput<D: Device> {
    /// The previous layer may share this with its saved activations.
    pub residual: Arc<Tensor<D, f32>>,
    /// The output of the previous sublayer, which the next norm adds to `residual`.
    pub sublayer_output: Option<Tensor<D, bf16>>,
    /// The keys to attend to. If set, the layer does not run its indexer.
    pub topk_keys: Option<TopkKeys<D>>,
}

/// The gradient of a [`LayerInput`].
pub(crate) struct LayerGradient<D: Device> {
    pub residual: Tensor<D, f32>,
    /// One row per token, which applies to each of that token's partial sums.
    pub sublayer_output: Tensor<D, bf16>,
}

/// What the backward pass needs besides the KV cache.
pub(crate) struct LayerActivations<D: Device> {
    /// The residual that the mixer's norm read. The layer can be recomputed from it.
    pub mixer_residual: Tensor<D, f32>,
    pub mixer: MixerActivations<D>,
    feed_forward_residual: Arc<Tensor<D, f32>>,
    feed_forward_input: Tensor<D, bf16>,
    pub feed_forward: FeedForwardActivations<D>,
}

impl<D: Device> DecoderLayer<D> {
    pub fn load(loader: &mut WeightLoader<D>, config: &LayerConfig) -> crate::error::Result<Self> {
        Ok(Self {
            mixer: Mixer::load(loader, config)?,
            feed_forward_norm: Norm::load(loader, &config.feed_forward_norm)?,
            feed_forward: FeedForward::load(loader, &config.feed_forward)?,
        })
    }

    /// Returns the input of the next layer, and the activations for the backward pass.
    pub fn run_forward(
        &self,
        context: &ForwardContext<D>,
        adapter: &LoraAdapter<D>,
        LayerInput { residual, sublayer_output, topk_keys }: LayerInput<D>,
        kv_cache: &mut Tensor<D, bf16>,
    ) -> Result<(LayerInput<D>, LayerActivations<D>)> {
        let AddNormOutput { residual: mut mixer_residual, hidden_states } =
            self.mixer.norm.run_forward(context, &residual, sublayer_output.as_ref())?;
        drop((residual, sublayer_output));
        if let Some(logits_indices) = context.logits_indices {
            mixer_residual = context.device.gather_rows(&mixer_residual, logits_indices)?;
        }
        let (mixer_output, mixer) = self.mixer.run_forward(context, adapter, hidden_states, topk_keys, kv_cache)?;

        let AddNormOutput { residual, hidden_states: feed_forward_input } =
            self.feed_forward_norm.run_forward(context, &mixer_residual, Some(&mixer_output))?;
        drop(mixer_output);
        let (output, feed_forward) = self.feed_forward.run_forward(context, adapter, &feed_forward_input)?;

        let feed_forward_residual = Arc::new(residual);
        let next_input = LayerInput {
            residual: feed_forward_residual.clone(),
            sublayer_output: Some(output),
            topk_keys: mixer.get_topk_keys().cloned(),
        };
        Ok((
            next_input,
            LayerActivations { mixer_residual, mixer, feed_forward_residual, feed_forward_input, feed_forward },
        ))
    }

    /// Accumulates the layer's weight gradients, and turns `gradient` from that of its output into that of its input.
    ///
    /// Unless `requires_input_gradient` is set, a mixer without LoRA weights is skipped and `gradient` is left invalid.
    pub fn run_backward(
        &self,
        context: &ForwardContext<D>,
        adapter: &mut LoraAdapter<D>,
        gradient: &mut LayerGradient<D>,
        activations: LayerActivations<D>,
        kv_cache: &Tensor<D, bf16>,
        requires_input_gradient: bool,
    ) -> Result<()> {
        let LayerActivations { mixer_residual, mixer, feed_forward_residual, feed_forward_input, feed_forward } =
            activations;
        let partial_sums = self.feed_forward.run_backward(
            context,
            adapter,
            &gradient.sublayer_output,
            &feed_forward_input,
            feed_forward,
        )?;
        gradient.sublayer_output = self.feed_forward_norm.run_backward(
            context,
            &mut gradient.residual,
            &Vec::from_iter(&partial_sums),
            &feed_forward_residual,
        )?;
        drop((partial_sums, feed_forward_input, feed_forward_residual));

        if requires_input_gradient || self.mixer.is_adapted(adapter) {
            let hidden_gradient =
                self.mixer.run_backward(context, adapter, &gradient.sublayer_output, mixer, kv_cache)?;
            gradient.sublayer_output =
                self.mixer.norm.run_backward(context, &mut gradient.residual, &[&hidden_gradient], &mixer_residual)?;
        }
        Ok(())
    }
}
