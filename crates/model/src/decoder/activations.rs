//! What a forward pass saves for the backward pass.

use ops::{Device, Tensor, bf16};

use crate::layers::{LayerActivations, TopkKeys};

/// The activations of a forward pass in [`crate::ForwardMode::Train`]. In the other modes no layer is saved.
pub struct Activations<D: Device> {
    pub(super) layers: Vec<SavedLayer<D>>,
    /// The input of the final norm.
    pub(super) final_residual: Tensor<D, f32>,
}

pub(super) enum SavedLayer<D: Device> {
    /// Everything that the layer's backward pass reads.
    Full { activations: Box<LayerActivations<D>>, kv_cache: Tensor<D, bf16> },
    /// The input from which the layer is recomputed. It includes the top-k keys, so that no indexer runs twice.
    Checkpoint { residual: Tensor<D, f32>, topk_keys: Option<TopkKeys<D>> },
}

impl<D: Device> Activations<D> {
    /// Returns the selected experts of each fully saved MoE layer, with shape `[tokens, top_k]`.
    pub fn get_topk_ids(&self) -> Vec<&Tensor<D, u32>> {
        self.iter_full_layers().filter_map(|layer| layer.feed_forward.get_topk_ids()).collect()
    }

    /// Returns the selected KV slots of each fully saved MLA layer, with one row per token.
    pub fn get_topk_keys(&self) -> Vec<&Tensor<D, u32>> {
        self.iter_full_layers().filter_map(|layer| layer.mixer.get_topk_keys()).map(AsRef::as_ref).collect()
    }

    fn iter_full_layers(&self) -> impl Iterator<Item = &LayerActivations<D>> {
        self.layers.iter().filter_map(|layer| match layer {
            SavedLayer::Full { activations, .. } => Some(activations.as_ref()),
            SavedLayer::Checkpoint { .. } => None,
        })
    }
}
