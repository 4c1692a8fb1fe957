//! The LoRA weights of a whole model.

use checkpoint::peft::{LoraRankConfig, SublayerKind};
use ops::Device;

use super::layer::{LoraLayer, LoraMatrix};
use super::spec::{AdapterMode, LoraSpec, LoraTargets};
use crate::weights::Parameter;

/// The index of a linear layer in [`crate::ModelConfig::get_linear_configs`].
#[derive(Clone, Copy)]
pub(crate) struct LinearId(pub usize);

/// One rank's shard of a LoRA adapter. It is valid only for the model that it was loaded for.
pub struct LoraAdapter<D: Device> {
    /// The weights of each [`LinearId`].
    layers: Vec<Option<LoraLayer<D>>>,
    mode: AdapterMode,
}

impl<D: Device> LoraAdapter<D> {
    pub(crate) fn new(layers: Vec<Option<LoraLayer<D>>>, mode: AdapterMode) -> Self {
        Self { layers, mode }
    }

    pub(crate) fn get_layer(&self, id: LinearId) -> Option<&LoraLayer<D>> {
        self.layers[id.0].as_ref()
    }

    pub(crate) fn get_layer_mut(&mut self, id: LinearId) -> Option<&mut LoraLayer<D>> {
        self.layers[id.0].as_mut()
    }

    /// Returns what the adapter was loaded for.
    pub fn mode(&self) -> AdapterMode {
        self.mode
    }

    /// Returns whether no layer is adapted, so that the adapter gives the base model.
    pub fn is_empty(&self) -> bool {
        self.iter_specs().next().is_none()
    }

    /// Returns the spec of every adapted layer, in layer order.
    pub fn get_specs(&self) -> Vec<LoraSpec> {
        self.iter_specs().cloned().collect()
    }

    /// Returns the kinds of linear layer that are adapted in at least one decoder layer.
    pub fn get_targets(&self) -> LoraTargets {
        let is_adapted = |sublayer| self.iter_specs().any(|spec| spec.linear.sublayer == sublayer);
        LoraTargets {
            mlp: is_adapted(SublayerKind::Mlp),
            attention: is_adapted(SublayerKind::Attention),
            shared_outer: self.iter_specs().any(|spec| spec.shared_outer),
        }
    }

    /// Returns whether any adapted layer has several experts.
    pub fn has_experts(&self) -> bool {
        self.iter_specs().any(|spec| spec.linear.group_count() > 1)
    }

    /// Iterates over the ranks and alphas of all adapted layers.
    pub fn iter_rank_configs(&self) -> impl Iterator<Item = LoraRankConfig> {
        self.iter_specs().flat_map(|spec| spec.rank_configs.iter().copied())
    }

    /// Returns the size of this rank's bf16 weights.
    pub fn weight_bytes(&self) -> usize {
        self.iter_matrices().map(|matrix| matrix.weights.shape.byte_count(matrix.weights.format)).sum()
    }

    /// Iterates over the master copies of A and then B of each of [`Self::get_specs`]. An adapter in
    /// [`AdapterMode::Inference`] has none.
    pub fn iter_parameters(&self) -> impl Iterator<Item = &Parameter<D>> {
        self.iter_matrices().filter_map(|matrix| matrix.master.as_ref())
    }

    /// Iterates mutably over [`Self::iter_parameters`].
    pub fn iter_parameters_mut(&mut self) -> impl Iterator<Item = &mut Parameter<D>> {
        self.iter_matrices_mut().filter_map(|matrix| matrix.master.as_mut())
    }

    /// Rounds the master values into the bf16 weights that GEMMs read.
    pub fn copy_master_to_model_weights(&mut self, device: &D) -> ops::Result<()> {
        for LoraMatrix { weights, master } in self.iter_matrices_mut() {
            if let Some(master) = master {
                device.copy_master_to_matrix(weights, &master.values)?;
            }
        }
        Ok(())
    }

    fn iter_specs(&self) -> impl Iterator<Item = &LoraSpec> {
        self.layers.iter().flatten().map(|layer| &layer.spec)
    }

    fn iter_matrices(&self) -> impl Iterator<Item = &LoraMatrix<D>> {
        self.layers.iter().flatten().flat_map(|layer| [&layer.lora_a, &layer.lora_b])
    }

    fn iter_matrices_mut(&mut self) -> impl Iterator<Item = &mut LoraMatrix<D>> {
        self.layers.iter_mut().flatten().flat_map(|layer| [&mut layer.lora_a, &mut layer.lora_b])
    }
}
