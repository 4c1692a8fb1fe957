//! The linear layers of a model that LoRA can target, and their names.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// The sublayer of a decoder layer to which a linear layer belongs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum SublayerKind {
    /// The token mixer.
    Attention,
    /// A dense MLP, or routed or shared experts.
    Mlp,
}

/// One module of a checkpoint within a fused linear layer.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LinearModule {
    /// The last component of the module's name, such as `q_proj`.
    pub name: String,
    /// The number of output features.
    pub output_size: usize,
}

impl LinearModule {
    /// Creates a module.
    pub fn new(name: &str, output_size: usize) -> Self {
        Self { name: name.to_owned(), output_size }
    }
}

/// The number of matrices in each of the two LoRA tensors of a linear layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoraGroupCounts {
    /// The number of A matrices.
    pub lora_a: usize,
    /// The number of B matrices.
    pub lora_b: usize,
}

/// An unsharded linear layer that LoRA can target. Modules that read the same input are fused into one layer.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LinearSpec {
    /// The name of the enclosing module, such as `model.layers.3.mlp`.
    pub parent: String,
    /// The name of the fused layer, such as `gate_up_proj`. A layer with one module has the name of that module.
    pub fused_name: String,
    /// The modules whose outputs are concatenated, in order.
    pub modules: Vec<LinearModule>,
    /// The number of input features.
    pub input_size: usize,
    /// The number of routed experts, or `None` for a dense layer.
    pub expert_count: Option<usize>,
    /// The sublayer to which the layer belongs.
    pub sublayer: SublayerKind,
    /// Whether the input is the normalized residual stream. Of the two layers of an MLP, this holds for gate and up.
    pub reads_residual: bool,
}

impl LinearSpec {
    /// Returns the number of weight matrices: the expert count, or 1 for a dense layer.
    pub fn group_count(&self) -> usize {
        self.expert_count.unwrap_or(1)
    }

    /// Returns the total number of output features of all modules.
    pub fn output_size(&self) -> usize {
        self.modules.iter().map(|module| module.output_size).sum()
    }

    /// Returns the group counts of A and B. With `shared_outer`, the one that faces the residual stream has one group.
    pub fn get_lora_group_counts(&self, shared_outer: bool) -> LoraGroupCounts {
        let get_group_count = |is_outer: bool| if shared_outer && is_outer { 1 } else { self.group_count() };
        LoraGroupCounts { lora_a: get_group_count(self.reads_residual), lora_b: get_group_count(!self.reads_residual) }
    }

    /// Returns the rows of the fused weight that belong to the module at `module_index`.
    pub fn get_module_rows(&self, module_index: usize) -> Range<usize> {
        let first_row = self.modules[..module_index].iter().map(|module| module.output_size).sum();
        first_row..first_row + self.modules[module_index].output_size
    }

    /// Returns the name of the layer in the fused form of transformers, which is unique in the model.
    ///
    /// This name seeds the initialization of LoRA and names the optimizer state, so it must not change.
    pub fn qualified_name(&self) -> String {
        let container = if self.expert_count.is_some() { ".experts" } else { "" };
        format!("{}{container}.{}", self.parent, self.fused_name)
    }

    /// Returns the qualified name of the module at `module_index` of the expert at `group_index`.
    pub fn get_module_name(&self, group_index: usize, module_index: usize) -> String {
        let module_name = &self.modules[module_index].name;
        match self.expert_count {
            Some(_) => format!("{}.experts.{group_index}.{module_name}", self.parent),
            None => format!("{}.{module_name}", self.parent),
        }
    }
}
