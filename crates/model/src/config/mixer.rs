//! The configs of a layer's token mixer. All dimensions are global.

use ops::{GqaConfig, IndexerConfig, MlaConfig};

use super::module::{LinearConfig, NormConfig};

/// The sublayer through which tokens exchange information.
#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "there is one value per layer")]
pub enum MixerConfig {
    /// Grouped-query attention.
    Gqa(GqaLayerConfig),
    /// Multi-head latent attention over the top-k keys of a DSA indexer.
    Mla(MlaLayerConfig),
}

/// Rotary position embeddings.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RopeConfig {
    /// The base of the frequencies.
    pub theta: f32,
    /// The number of rotated elements of a head.
    pub rotary_dim: usize,
}

/// A grouped-query attention sublayer.
#[derive(Clone, Debug, PartialEq)]
pub struct GqaLayerConfig {
    /// The head counts and dimensions.
    pub heads: GqaConfig,
    /// The position embeddings of queries and keys.
    pub rope: RopeConfig,
    /// The per-head norms that precede RoPE.
    pub qk_norms: Option<QkNormConfig>,
    /// The fused query, key and value projection.
    pub qkv_proj: LinearConfig,
    /// The output projection.
    pub o_proj: LinearConfig,
}

/// The RMSNorms on each query head and each key head.
#[derive(Clone, Debug, PartialEq)]
pub struct QkNormConfig {
    /// The norm of the query heads.
    pub query: NormConfig,
    /// The norm of the key heads.
    pub key: NormConfig,
}

/// A multi-head latent attention sublayer.
#[derive(Clone, Debug, PartialEq)]
pub struct MlaLayerConfig {
    /// The head count and dimensions.
    pub heads: MlaConfig,
    /// The position embeddings of queries, keys and the indexer.
    pub rope: RopeConfig,
    /// The fused projection to the query latent, the KV latent and the key's RoPE part.
    pub qkv_a_proj: LinearConfig,
    /// The norm of the query latent.
    pub q_a_norm: NormConfig,
    /// The norm of the KV latent.
    pub kv_a_norm: NormConfig,
    /// The projection from the query latent to the queries.
    pub q_b_proj: LinearConfig,
    /// The tensor with each head's key rows followed by its value rows. It takes no LoRA.
    pub kv_b_proj_name: String,
    /// The output projection.
    pub o_proj: LinearConfig,
    /// The layer's indexer. A layer without one attends to the top-k keys of the previous layer.
    pub indexer: Option<IndexerLayerConfig>,
}

/// A DSA indexer, which selects the keys that each token attends to.
#[derive(Clone, Debug, PartialEq)]
pub struct IndexerLayerConfig {
    /// The head count and the number of selected keys.
    pub selection: IndexerConfig,
    /// The tensor that projects the query latent to the indexer's queries.
    pub query_weight_name: String,
    /// The tensor that projects the hidden states to the indexer's key.
    pub key_weight_name: String,
    /// The tensor that projects the hidden states to one weight per head.
    pub head_weight_name: String,
    /// The LayerNorm of the key, which also has a `.bias`.
    pub key_norm: NormConfig,
}

impl MixerConfig {
    /// Returns the linear layers that can take LoRA, in the order in which they run.
    pub fn get_linear_configs(&self) -> Vec<&LinearConfig> {
        match self {
            Self::Gqa(gqa) => vec![&gqa.qkv_proj, &gqa.o_proj],
            Self::Mla(mla) => vec![&mla.qkv_a_proj, &mla.q_b_proj, &mla.o_proj],
        }
    }
}

impl RopeConfig {
    /// Computes the angle per position of each rotated pair.
    pub fn compute_inverse_frequencies(self) -> Vec<f32> {
        (0..self.rotary_dim / 2).map(|pair| 1.0 / self.theta.powf((2 * pair) as f32 / self.rotary_dim as f32)).collect()
    }
}
