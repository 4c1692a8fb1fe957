//! The mixture-of-experts block, for any number of ranks.
//!
//! Each rank all-gathers the tokens of its expert group, runs the router on all of them, and computes its local experts.
//! The communication volume thus depends on the token counts and never on the routing, so a step can be captured in a
//! graph.

use distributed::all_gather_tokens;
use ops::{Device, Result, Tensor, bf16};

use super::context::ForwardContext;
use super::mlp::{Mlp, MlpActivations, MlpGradients};
use super::router::{Router, RouterOutput};
use super::token_dispatcher::TokenDispatcher;
use crate::config::MoeConfig;
use crate::loader::WeightLoader;
use crate::lora::LoraAdapter;

pub(crate) struct Moe<D: Device> {
    router: Router<D>,
    experts: Mlp,
    shared_expert: Option<Mlp>,
}

/// What the backward pass needs besides the input.
pub(crate) struct MoeActivations<D: Device> {
    /// The input of the whole expert group, unless that is this rank's input.
    gathered_tokens: Option<Tensor<D, bf16>>,
    pub router_output: RouterOutput<D>,
    dispatcher: TokenDispatcher<D>,
    experts: MlpActivations<D>,
    shared_expert: Option<MlpActivations<D>>,
}

impl<D: Device> Moe<D> {
    pub fn load(loader: &mut WeightLoader<D>, config: &MoeConfig) -> crate::error::Result<Self> {
        Ok(Self {
            router: Router::load(loader, &config.router)?,
            experts: Mlp::load(loader, &config.experts)?,
            shared_expert: config
                .shared_expert
                .as_ref()
                .map(|shared_expert| Mlp::load(loader, shared_expert))
                .transpose()?,
        })
    }

    /// Returns the output as partial sums for the next norm. In a recomputation it is incomplete.
    pub fn run_forward(
        &self,
        context: &ForwardContext<D>,
        adapter: &LoraAdapter<D>,
        hidden_states: &Tensor<D, bf16>,
    ) -> Result<(Tensor<D, bf16>, MoeActivations<D>)> {
        let ForwardContext { device, rank, dp_token_counts, .. } = *context;
        let gathered_tokens = all_gather_tokens(device, rank, hidden_states, dp_token_counts)?;
        let tokens = gathered_tokens.as_ref().unwrap_or(hidden_states);
        let router_output = self.router.run_forward(context, tokens)?;
        let dispatcher = TokenDispatcher::new(context, &router_output.routing)?;

        let routing = Some(dispatcher.get_expert_routing(&router_output.routing));
        let packed_tokens = dispatcher.pack_rows(device, tokens)?;
        let (mut output, experts) =
            self.experts.run_forward(context, adapter, packed_tokens.as_ref().unwrap_or(tokens), routing)?;
        drop(packed_tokens);
        let run_shared_expert = |mlp: &Mlp| mlp.run_forward(context, adapter, hidden_states, None);
        let (shared_output, shared_expert) = self.shared_expert.as_ref().map(run_shared_expert).transpose()?.unzip();

        if !context.is_recomputation {
            output = dispatcher.combine_local_rows(device, output)?;
            output = dispatcher.reduce_outputs(context, output, shared_output.as_ref())?;
        }
        Ok((output, MoeActivations { gathered_tokens, router_output, dispatcher, experts, shared_expert }))
    }

    /// Returns the gradient of `hidden_states` as partial sums for the norm's backward pass.
    pub fn run_backward(
        &self,
        context: &ForwardContext<D>,
        adapter: &mut LoraAdapter<D>,
        output_gradient: &Tensor<D, bf16>,
        hidden_states: &Tensor<D, bf16>,
        MoeActivations { gathered_tokens, router_output, dispatcher, experts, shared_expert }: MoeActivations<D>,
    ) -> Result<Vec<Tensor<D, bf16>>> {
        let ForwardContext { device, rank, dp_token_counts, .. } = *context;
        let tokens = gathered_tokens.as_ref().unwrap_or(hidden_states);
        let MlpGradients { input: routed_gradient, topk_weights: topk_weight_gradient } = {
            let gathered_gradient = all_gather_tokens(device, rank, output_gradient, dp_token_counts)?;
            let token_gradient = gathered_gradient.as_ref().unwrap_or(output_gradient);
            let packed_gradient = dispatcher.pack_rows(device, token_gradient)?;
            let packed_tokens = dispatcher.pack_rows(device, tokens)?;
            self.experts.run_backward(
                context,
                adapter,
                packed_gradient.as_ref().unwrap_or(token_gradient),
                packed_tokens.as_ref().unwrap_or(tokens),
                Some(dispatcher.get_expert_routing(&router_output.routing)),
                experts,
            )?
        };
        let mut routed_gradient = dispatcher.combine_local_rows(device, routed_gradient)?;

        // The router's backward pass is linear, so each rank runs it for the routing weights of its local experts.
        let topk_weight_gradient = dispatcher.unpack_values(device, topk_weight_gradient)?;
        let router_gradient =
            self.router.run_backward(context, adapter, &topk_weight_gradient, tokens, &router_output)?;
        let router_gradient = dispatcher.merge_partial_sum(device, &mut routed_gradient, router_gradient)?;

        let shared_gradient = match self.shared_expert.as_ref().zip(shared_expert) {
            Some((mlp, activations)) => {
                Some(mlp.run_backward(context, adapter, output_gradient, hidden_states, None, activations)?.input)
            }
            None => None,
        };
        let expert_gradient = dispatcher.reduce_outputs(context, routed_gradient, shared_gradient.as_ref())?;
        Ok([expert_gradient].into_iter().chain(router_gradient).collect())
    }
}
