//! The SwiGLU MLP. With a routing it runs as grouped GEMMs over the routed experts; without one it is a dense MLP or a
//! shared expert.

use ops::{Device, Result, Routing, SwigluOutput, Tensor, bf16};

use super::context::ForwardContext;
use super::linear::{Linear, LinearActivations, LinearOutput};
use crate::config::MlpConfig;
use crate::loader::WeightLoader;
use crate::lora::LoraAdapter;

pub(crate) struct Mlp {
    gate_up_proj: Linear,
    down_proj: Linear,
}

/// What the backward pass needs besides the input.
pub(crate) struct MlpActivations<D: Device> {
    swiglu: LinearOutput<D, SwigluOutput<D>>,
    down_lora_a_output: Option<Tensor<D, bf16>>,
}

/// The result of [`Mlp::run_backward`], with one row per routed token.
pub(crate) struct MlpGradients<D: Device> {
    pub input: Tensor<D, bf16>,
    pub topk_weights: Tensor<D, f32>,
}

impl Mlp {
    pub fn load<D: Device>(loader: &mut WeightLoader<D>, config: &MlpConfig) -> crate::error::Result<Self> {
        Ok(Self {
            gate_up_proj: Linear::load(loader, &config.gate_up_proj)?,
            down_proj: Linear::load(loader, &config.down_proj)?,
        })
    }

    /// Returns this rank's partial output, with one row per routed token.
    ///
    /// The routing weight multiplies the activation, before the down projection. The expert outputs therefore only need
    /// to be summed, and the backward pass does not read them.
    pub fn run_forward<D: Device>(
        &self,
        context: &ForwardContext<D>,
        adapter: &LoraAdapter<D>,
        input: &Tensor<D, bf16>,
        routing: Option<&Routing<D>>,
    ) -> Result<(Tensor<D, bf16>, MlpActivations<D>)> {
        let swiglu = self.gate_up_proj.run_forward_with(context, adapter, input, routing, |gemm| {
            context.device.run_gemm_swiglu(gemm, context.saves_activations)
        })?;
        let LinearOutput { output, lora_a_output } =
            self.down_proj.run_forward(context, adapter, &swiglu.output.activation, routing)?;
        Ok((output, MlpActivations { swiglu, down_lora_a_output: lora_a_output }))
    }

    /// Returns this rank's partial gradients of `input` and of the routing weights.
    pub fn run_backward<D: Device>(
        &self,
        context: &ForwardContext<D>,
        adapter: &mut LoraAdapter<D>,
        output_gradient: &Tensor<D, bf16>,
        input: &Tensor<D, bf16>,
        routing: Option<&Routing<D>>,
        MlpActivations { swiglu, down_lora_a_output }: MlpActivations<D>,
    ) -> Result<MlpGradients<D>> {
        let SwigluOutput { activation, gate_up } = &swiglu.output;
        let gate_up = gate_up.as_ref().expect("the forward pass saved its activations");
        let saved = LinearActivations { input: Some(activation), routing, lora_a_output: down_lora_a_output.as_ref() };
        let activation_gradient = self.down_proj.run_backward(context, adapter, output_gradient, saved)?;
        let swiglu_gradients = context.device.swiglu_backward(&activation_gradient, gate_up, routing)?;
        drop(activation_gradient);
        let saved = LinearActivations { input: Some(input), routing, lora_a_output: swiglu.lora_a_output.as_ref() };
        Ok(MlpGradients {
            input: self.gate_up_proj.run_backward(context, adapter, &swiglu_gradients.gate_up, saved)?,
            topk_weights: swiglu_gradients.topk_weights,
        })
    }
}
