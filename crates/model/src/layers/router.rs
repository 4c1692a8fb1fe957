//! The router, which selects and weights each token's experts.

use ops::{Device, Result, RouterConfig, Routing, SigmoidScoring, Tensor, bf16};

use super::context::ForwardContext;
use super::linear::{Linear, LinearActivations};
use crate::config::{RouterLayerConfig, RouterScoring};
use crate::loader::{WeightLoader, WeightRole, WeightSpec, select_router_name};
use crate::lora::LoraAdapter;

pub(crate) struct Router<D: Device> {
    gate: Linear,
    config: RouterConfig,
    /// `None` for softmax scoring. The correction bias gets no gradient, and stays in f32 because the values of real
    /// checkpoints differ by less than the precision of bf16.
    sigmoid_scoring: Option<SigmoidScoring<D>>,
}

pub(crate) struct RouterOutput<D: Device> {
    logits: Tensor<D, f32>,
    pub routing: Routing<D>,
}

impl<D: Device> Router<D> {
    pub fn load(loader: &mut WeightLoader<D>, config: &RouterLayerConfig) -> crate::error::Result<Self> {
        let expert_count = config.routing.expert_count;
        let sigmoid_scoring = match config.scoring {
            RouterScoring::Softmax => None,
            RouterScoring::Sigmoid { ref correction_bias_name, routed_scaling_factor } => {
                let correction_bias = loader.load_frozen_bias(correction_bias_name, expert_count)?;
                Some(SigmoidScoring { correction_bias, routed_scaling_factor })
            }
        };
        let spec = WeightSpec::new_replicated(
            WeightRole::Router,
            select_router_name(config, |name| loader.contains_tensor(name)),
            expert_count,
            loader.config.hidden_size,
        );
        Ok(Self { gate: Linear::from_weight(loader.load_matrix(spec)?), config: config.routing, sigmoid_scoring })
    }

    pub fn run_forward(&self, context: &ForwardContext<D>, hidden_states: &Tensor<D, bf16>) -> Result<RouterOutput<D>> {
        let device = context.device;
        let logits = device.run_gemm_f32(hidden_states, self.gate.get_matrix(context))?;
        let routing = match &self.sigmoid_scoring {
            Some(scoring) => device.route_by_sigmoid(&logits, self.config, scoring)?,
            None => device.route_by_softmax(&logits, self.config)?,
        };
        Ok(RouterOutput { logits, routing })
    }

    /// Returns the gradient of `hidden_states`, given the gradient of the routing weights.
    pub fn run_backward(
        &self,
        context: &ForwardContext<D>,
        adapter: &mut LoraAdapter<D>,
        topk_weight_gradient: &Tensor<D, f32>,
        hidden_states: &Tensor<D, bf16>,
        RouterOutput { logits, routing }: &RouterOutput<D>,
    ) -> Result<Tensor<D, bf16>> {
        let device = context.device;
        let logits_gradient = match &self.sigmoid_scoring {
            Some(scoring) => {
                device.route_by_sigmoid_backward(topk_weight_gradient, logits, routing, self.config, scoring)?
            }
            None => device.route_by_softmax_backward(topk_weight_gradient, logits, routing, self.config)?,
        };
        let saved = LinearActivations { input: Some(hidden_states), routing: None, lora_a_output: None };
        self.gate.run_backward(context, adapter, &logits_gradient, saved)
    }
}
