//! The token mixer: an input projection, one kind of attention, and an output projection.

use ops::{AttentionLayout, Device, Result, Tensor, bf16};

use super::context::ForwardContext;
use super::gqa::{Gqa, GqaActivations};
use super::indexer::TopkKeys;
use super::linear::{Linear, LinearActivations, LinearOutput};
use super::mla::{Mla, MlaActivations};
use super::norm::Norm;
use crate::cache_spec::CacheSpec;
use crate::config::{LayerConfig, MixerConfig};
use crate::loader::WeightLoader;
use crate::lora::LoraAdapter;

pub(crate) struct Mixer<D: Device> {
    /// The norm of the input, which the decoder layer runs.
    pub norm: Norm,
    /// The projection to queries, keys and values, or to MLA's latents.
    input_proj: Linear,
    attention: Attention<D>,
    output_proj: Linear,
}

enum Attention<D: Device> {
    Gqa(Gqa<D>),
    Mla(Box<Mla<D>>),
}

/// What the backward pass needs besides the KV cache.
pub(crate) struct MixerActivations<D: Device> {
    /// The input, if `input_proj` has a weight gradient.
    hidden_states: Option<Tensor<D, bf16>>,
    input_projection: LinearOutput<D>,
    attention: AttentionActivations<D>,
    attention_output: Tensor<D, bf16>,
    output_lora_a_output: Option<Tensor<D, bf16>>,
}

enum AttentionActivations<D: Device> {
    Gqa(GqaActivations<D>),
    Mla(MlaActivations<D>),
}

impl<D: Device> MixerActivations<D> {
    /// Returns the keys that sparse attention attended to.
    pub fn get_topk_keys(&self) -> Option<&TopkKeys<D>> {
        match &self.attention {
            AttentionActivations::Gqa(_) => None,
            AttentionActivations::Mla(activations) => Some(&activations.topk_keys),
        }
    }
}

impl<D: Device> Mixer<D> {
    pub fn load(loader: &mut WeightLoader<D>, config: &LayerConfig) -> crate::error::Result<Self> {
        let (attention, input_proj, output_proj) = match &config.mixer {
            MixerConfig::Gqa(gqa) => (Attention::Gqa(Gqa::load(loader, gqa)?), &gqa.qkv_proj, &gqa.o_proj),
            MixerConfig::Mla(mla) => (Attention::Mla(Box::new(Mla::load(loader, mla)?)), &mla.qkv_a_proj, &mla.o_proj),
        };
        Ok(Self {
            norm: Norm::load(loader, &config.mixer_norm)?,
            input_proj: Linear::load(loader, input_proj)?,
            attention,
            output_proj: Linear::load(loader, output_proj)?,
        })
    }

    pub fn get_cache_spec(&self) -> CacheSpec {
        match &self.attention {
            Attention::Gqa(gqa) => gqa.get_cache_spec(),
            Attention::Mla(mla) => mla.get_cache_spec(),
        }
    }

    /// Returns the layout for which this layer needs the batch uploaded.
    pub fn get_attention_layout(&self) -> AttentionLayout {
        match &self.attention {
            Attention::Gqa(gqa) => AttentionLayout::Gqa(gqa.local_heads),
            Attention::Mla(_) => AttentionLayout::Mla,
        }
    }

    /// Returns whether this layer attends to the top-k keys of the previous layer.
    pub fn reuses_topk_keys(&self) -> bool {
        matches!(&self.attention, Attention::Mla(mla) if !mla.has_indexer())
    }

    /// Returns whether `adapter` has weights for any projection of this mixer.
    pub fn is_adapted(&self, adapter: &LoraAdapter<D>) -> bool {
        self.input_proj.is_adapted(adapter)
            || self.output_proj.is_adapted(adapter)
            || matches!(&self.attention, Attention::Mla(mla) if mla.q_b_proj.is_adapted(adapter))
    }

    /// Returns the output, summed over the TP group. It has only the rows of `context.logits_indices`, if that is set.
    pub fn run_forward(
        &self,
        context: &ForwardContext<D>,
        adapter: &LoraAdapter<D>,
        hidden_states: Tensor<D, bf16>,
        topk_keys: Option<TopkKeys<D>>,
        kv_cache: &mut Tensor<D, bf16>,
    ) -> Result<(Tensor<D, bf16>, MixerActivations<D>)> {
        let input_projection = self.input_proj.run_forward(context, adapter, &hidden_states, None)?;
        let (mut attention_output, attention) = match &self.attention {
            Attention::Gqa(gqa) => {
                let (output, activations) = gqa.run_forward(context, &input_projection.output, kv_cache)?;
                (output, AttentionActivations::Gqa(activations))
            }
            Attention::Mla(mla) => {
                let latents = &input_projection.output;
                let (output, activations) =
                    mla.run_forward(context, adapter, &hidden_states, latents, topk_keys, kv_cache)?;
                (output, AttentionActivations::Mla(activations))
            }
        };
        let hidden_states = self.input_proj.requires_saved_input(context, adapter).then_some(hidden_states);
        if let Some(logits_indices) = context.logits_indices {
            attention_output = context.device.gather_rows(&attention_output, logits_indices)?;
        }
        let LinearOutput { output, lora_a_output: output_lora_a_output } =
            self.output_proj.run_forward(context, adapter, &attention_output, None)?;
        let activations =
            MixerActivations { hidden_states, input_projection, attention, attention_output, output_lora_a_output };
        Ok((context.all_reduce(output)?, activations))
    }

    /// Returns the gradient of the input, summed over the TP group.
    pub fn run_backward(
        &self,
        context: &ForwardContext<D>,
        adapter: &mut LoraAdapter<D>,
        output_gradient: &Tensor<D, bf16>,
        activations: MixerActivations<D>,
        kv_cache: &Tensor<D, bf16>,
    ) -> Result<Tensor<D, bf16>> {
        let MixerActivations { hidden_states, input_projection, attention, attention_output, output_lora_a_output } =
            activations;
        let saved = LinearActivations {
            input: Some(&attention_output),
            routing: None,
            lora_a_output: output_lora_a_output.as_ref(),
        };
        let attention_gradient = self.output_proj.run_backward(context, adapter, output_gradient, saved)?;
        let projection = &input_projection.output;
        let projection_gradient = match (&self.attention, attention) {
            (Attention::Gqa(gqa), AttentionActivations::Gqa(activations)) => {
                gqa.run_backward(context, attention_gradient, attention_output, projection, activations, kv_cache)?
            }
            (Attention::Mla(mla), AttentionActivations::Mla(activations)) => {
                drop(attention_output);
                mla.run_backward(context, adapter, attention_gradient, projection, activations, kv_cache)?
            }
            _ => unreachable!("the activations belong to this layer"),
        };
        let saved = LinearActivations {
            input: hidden_states.as_ref(),
            routing: None,
            lora_a_output: input_projection.lora_a_output.as_ref(),
        };
        context.all_reduce(self.input_proj.run_backward(context, adapter, &projection_gradient, saved)?)
    }
}
