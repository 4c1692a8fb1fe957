//! The RMSNorm before a sublayer. It is fused with adding the previous sublayer's output to the residual, which saves a
//! pass over memory.

use ops::{AddNormOutput, Device, PartialSums, Result, Tensor, bf16};

use super::context::ForwardContext;
use crate::config::NormConfig;
use crate::loader::WeightLoader;
use crate::weights::WeightId;

/// An RMSNorm of the residual.
#[derive(Clone, Copy)]
pub(crate) struct Norm {
    weight: WeightId,
}

impl Norm {
    pub fn load<D: Device>(loader: &mut WeightLoader<D>, config: &NormConfig) -> crate::error::Result<Self> {
        Ok(Self { weight: loader.load_norm(config)? })
    }

    /// Adds `sublayer_output` to `residual`, and returns the sum and its norm.
    pub fn run_forward<D: Device>(
        self,
        context: &ForwardContext<D>,
        residual: &Tensor<D, f32>,
        sublayer_output: Option<&Tensor<D, bf16>>,
    ) -> Result<AddNormOutput<D>> {
        context.device.add_rms_norm(
            residual,
            sublayer_output,
            context.residual_scale,
            context.weights.get_norm(self.weight),
        )
    }

    /// Adds the gradient of `norm_input` to `residual_gradient`, and returns the gradient of the sublayer output.
    pub fn run_backward<D: Device>(
        self,
        context: &ForwardContext<D>,
        residual_gradient: &mut Tensor<D, f32>,
        output_gradient: &PartialSums<D>,
        norm_input: &Tensor<D, f32>,
    ) -> Result<Tensor<D, bf16>> {
        let device = context.device;
        let norm = context.weights.get_norm(self.weight);
        if context.accumulates_replicated_gradients() {
            context.weights.accumulate_gradients(device, [self.weight], |[weight_gradient]| {
                device.accumulate_norm_weight_gradient(weight_gradient, output_gradient, norm_input, norm)
            })?;
        }
        device.add_rms_norm_backward(residual_gradient, output_gradient, norm_input, context.residual_scale, norm)
    }
}
