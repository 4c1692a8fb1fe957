//! The feed-forward block: a dense MLP or a mixture of experts.

use ops::{Device, Result, Tensor, bf16};

use super::context::ForwardContext;
use super::mlp::{Mlp, MlpActivations};
use super::moe::{Moe, MoeActivations};
use crate::config::FeedForwardConfig;
use crate::loader::WeightLoader;
use crate::lora::LoraAdapter;

pub(crate) enum FeedForward<D: Device> {
    Dense(Mlp),
    Moe(Moe<D>),
}

/// What the backward pass needs besides the input.
pub(crate) enum FeedForwardActivations<D: Device> {
    Dense(MlpActivations<D>),
    Moe(Box<MoeActivations<D>>),
}

impl<D: Device> FeedForwardActivations<D> {
    /// Returns the experts that the router selected, with shape `[tokens, top_k]`.
    pub fn get_topk_ids(&self) -> Option<&Tensor<D, u32>> {
        match self {
            Self::Dense(_) => None,
            Self::Moe(activations) => Some(&activations.router_output.routing.topk_ids),
        }
    }
}

impl<D: Device> FeedForward<D> {
    pub fn load(loader: &mut WeightLoader<D>, config: &FeedForwardConfig) -> crate::error::Result<Self> {
        match config {
            FeedForwardConfig::Dense(mlp) => Mlp::load(loader, mlp).map(Self::Dense),
            FeedForwardConfig::Moe(moe) => Moe::load(loader, moe).map(Self::Moe),
        }
    }

    /// Returns the output as partial sums for the next norm. In a recomputation it is incomplete.
    pub fn run_forward(
        &self,
        context: &ForwardContext<D>,
        adapter: &LoraAdapter<D>,
        hidden_states: &Tensor<D, bf16>,
    ) -> Result<(Tensor<D, bf16>, FeedForwardActivations<D>)> {
        match self {
            Self::Dense(mlp) => {
                let (output, activations) = mlp.run_forward(context, adapter, hidden_states, None)?;
                let output = if context.is_recomputation { output } else { context.all_reduce(output)? };
                Ok((output, FeedForwardActivations::Dense(activations)))
            }
            Self::Moe(moe) => {
                let (output, activations) = moe.run_forward(context, adapter, hidden_states)?;
                Ok((output, FeedForwardActivations::Moe(Box::new(activations))))
            }
        }
    }

    /// Returns the gradient of `hidden_states` as partial sums for the norm's backward pass.
    pub fn run_backward(
        &self,
        context: &ForwardContext<D>,
        adapter: &mut LoraAdapter<D>,
        output_gradient: &Tensor<D, bf16>,
        hidden_states: &Tensor<D, bf16>,
        activations: FeedForwardActivations<D>,
    ) -> Result<Vec<Tensor<D, bf16>>> {
        match (self, activations) {
            (Self::Dense(mlp), FeedForwardActivations::Dense(activations)) => {
                let gradients =
                    mlp.run_backward(context, adapter, output_gradient, hidden_states, None, activations)?;
                Ok(vec![context.all_reduce(gradients.input)?])
            }
            (Self::Moe(moe), FeedForwardActivations::Moe(activations)) => {
                moe.run_backward(context, adapter, output_gradient, hidden_states, *activations)
            }
            _ => unreachable!("the activations belong to this layer"),
        }
    }
}
