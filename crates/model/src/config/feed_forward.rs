//! The configs of a layer's feed-forward block. All dimensions are global.

use ops::RouterConfig;

use super::module::LinearConfig;

/// The sublayer that transforms each token independently.
#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "there is one value per layer")]
pub enum FeedForwardConfig {
    /// One MLP for all tokens.
    Dense(MlpConfig),
    /// A mixture of experts.
    Moe(MoeConfig),
}

/// A SwiGLU MLP, or one for each routed expert.
#[derive(Clone, Debug, PartialEq)]
pub struct MlpConfig {
    /// The width of the activation of one MLP.
    pub intermediate_size: usize,
    /// The fused gate and up projection.
    pub gate_up_proj: LinearConfig,
    /// The down projection.
    pub down_proj: LinearConfig,
}

/// A mixture-of-experts block.
#[derive(Clone, Debug, PartialEq)]
pub struct MoeConfig {
    /// The router that selects each token's experts.
    pub router: RouterLayerConfig,
    /// The routed experts.
    pub experts: MlpConfig,
    /// A dense MLP whose output is added to that of the routed experts.
    pub shared_expert: Option<MlpConfig>,
}

/// The router of a mixture-of-experts block.
#[derive(Clone, Debug, PartialEq)]
pub struct RouterLayerConfig {
    /// The expert count, the number of experts per token, and whether their weights are renormalized.
    pub routing: RouterConfig,
    /// The `[experts, hidden_size]` tensor that produces the router logits.
    pub weight_name: String,
    /// The name of that tensor in a checkpoint that transformers saved with `save_original_format=False`, if it differs.
    pub alternative_weight_name: Option<String>,
    /// How logits become routing weights.
    pub scoring: RouterScoring,
}

/// The function from router logits to routing weights.
#[derive(Clone, Debug, PartialEq)]
pub enum RouterScoring {
    /// The softmax of the logits.
    Softmax,
    /// The sigmoid of each logit, as in DeepSeek-V3.
    Sigmoid {
        /// The tensor that is added to the scores for the top-k selection only.
        correction_bias_name: String,
        /// The multiplier of the final weights.
        routed_scaling_factor: f32,
    },
}

impl FeedForwardConfig {
    /// Returns the linear layers that can take LoRA, in the order in which they run.
    pub fn get_linear_configs(&self) -> Vec<&LinearConfig> {
        let (mlp, shared_expert) = match self {
            Self::Dense(mlp) => (mlp, None),
            Self::Moe(moe) => (&moe.experts, moe.shared_expert.as_ref()),
        };
        [mlp].into_iter().chain(shared_expert).flat_map(|mlp| [&mlp.gate_up_proj, &mlp.down_proj]).collect()
    }
}
