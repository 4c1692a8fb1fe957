//! Mixture-of-experts routing, and the dispatch and combine steps of expert parallelism.
//!
//! A routed token is a (token, expert) pair. Routed token `token * top_k + j` uses the token's `j`-th best expert.

use std::ops::Range;

use half::bf16;

use crate::error::Result;
use crate::tensor::{Tensor, TensorOps};

/// The settings of a top-k router. Ties go to the lowest expert index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RouterConfig {
    /// The number of experts. Further columns of the logits are padding.
    pub expert_count: usize,
    /// The number of experts per token.
    pub top_k: usize,
    /// Whether the routing weights are normalized over the selected experts.
    pub renormalize: bool,
}

impl RouterConfig {
    /// The maximum of `expert_count`.
    pub const MAX_EXPERT_COUNT: usize = 512;
    /// The maximum of `top_k`.
    pub const MAX_TOP_K: usize = 32;
}

/// The additional parameters of a router whose scores are `sigmoid(logit)`.
pub struct SigmoidScoring<D: TensorOps> {
    /// One row that is added to the scores to select the experts. It does not affect the routing weights.
    pub correction_bias: Tensor<D, f32>,
    /// A final multiplier of the routing weights.
    pub routed_scaling_factor: f32,
}

/// The output of a router.
pub struct Routing<D: TensorOps> {
    /// The `[token_count, top_k]` expert of each routed token.
    pub topk_ids: Tensor<D, u32>,
    /// The `[token_count, top_k]` routing weight of each routed token.
    pub topk_weights: Tensor<D, f32>,
    /// The indices of the routed tokens, sorted by expert and then ascending.
    pub sorted_token_ids: Tensor<D, u32>,
    /// Expert `e` has the routed tokens `sorted_token_ids[expert_offsets[e]..expert_offsets[e + 1]]`.
    pub expert_offsets: Tensor<D, u32>,
    /// The expected ratio of all routed tokens to those that `expert_offsets` covers. It is 1 unless some experts are
    /// on other ranks.
    pub sparsity: usize,
}

impl<D: TensorOps> Routing<D> {
    /// Returns `token_count * top_k`.
    pub fn routed_token_count(&self) -> usize {
        self.topk_ids.element_count()
    }

    /// Returns the number of experts.
    pub fn expert_count(&self) -> usize {
        self.expert_offsets.element_count() - 1
    }
}

/// The value in [`LocalRouting::row_indices`] of a routed token whose expert is on another rank.
pub const NOT_LOCAL: u32 = u32::MAX;

/// The part of a [`Routing`] that belongs to the experts of one rank.
///
/// If no token is routed to those experts, the first one gets a dummy routed token that does not appear in
/// `row_indices` and contributes to no gradient.
pub struct LocalRouting<D: TensorOps> {
    /// The routing for grouped GEMMs with the local experts. Only the element count of its `topk_ids` is meaningful.
    pub routing: Routing<D>,
    /// The `[token_count, top_k]` output row of each routed token in those GEMMs, or [`NOT_LOCAL`].
    pub row_indices: Tensor<D, u32>,
    /// The token of each row, if the rows are packed.
    pub token_indices: Option<Tensor<D, u32>>,
}

/// Routers, their gradients, and the combination of expert outputs.
pub trait MoeOps: TensorOps {
    /// Selects the experts with the largest `logits` for each token, and weights them by softmax.
    fn route_by_softmax(&self, logits: &Tensor<Self, f32>, config: RouterConfig) -> Result<Routing<Self>>;

    /// Returns the gradient of the `logits` of [`MoeOps::route_by_softmax`].
    fn route_by_softmax_backward(
        &self,
        topk_weight_gradient: &Tensor<Self, f32>,
        logits: &Tensor<Self, f32>,
        routing: &Routing<Self>,
        config: RouterConfig,
    ) -> Result<Tensor<Self, bf16>>;

    /// Selects the experts with the largest `sigmoid(logit) + correction_bias` for each token, and weights them by
    /// `sigmoid(logit)`.
    fn route_by_sigmoid(
        &self,
        logits: &Tensor<Self, f32>,
        config: RouterConfig,
        scoring: &SigmoidScoring<Self>,
    ) -> Result<Routing<Self>>;

    /// Returns the gradient of the `logits` of [`MoeOps::route_by_sigmoid`].
    fn route_by_sigmoid_backward(
        &self,
        topk_weight_gradient: &Tensor<Self, f32>,
        logits: &Tensor<Self, f32>,
        routing: &Routing<Self>,
        config: RouterConfig,
        scoring: &SigmoidScoring<Self>,
    ) -> Result<Tensor<Self, bf16>>;

    /// Adds row `t` of `shared_output` to the first of token `t`'s consecutive rows of `expert_outputs`.
    fn add_shared_expert_output(
        &self,
        expert_outputs: &mut Tensor<Self, bf16>,
        shared_output: &Tensor<Self, bf16>,
    ) -> Result<()>;

    /// Restricts `routing` to `local_experts`.
    ///
    /// If `is_packed` is false, every routed token keeps its row and GEMMs leave the rows of other experts unwritten;
    /// no shape depends on the routing, so the operation can be captured in a graph. If `is_packed` is true, only the
    /// local experts get rows, and the host synchronizes to count them.
    fn select_local_routing(
        &self,
        routing: &Routing<Self>,
        local_experts: Range<usize>,
        is_packed: bool,
    ) -> Result<LocalRouting<Self>>;

    /// Sums each token's rows of `expert_outputs` in `f32`, best expert first. `row_indices` is
    /// [`LocalRouting::row_indices`].
    fn combine_expert_outputs(
        &self,
        expert_outputs: &Tensor<Self, bf16>,
        row_indices: &Tensor<Self, u32>,
    ) -> Result<Tensor<Self, bf16>>;

    /// Returns a column with `local_values[row_indices[i]]` for each routed token `i`, or 0 if it is [`NOT_LOCAL`].
    fn gather_routed_values(
        &self,
        local_values: &Tensor<Self, f32>,
        row_indices: &Tensor<Self, u32>,
    ) -> Result<Tensor<Self, f32>>;
}
