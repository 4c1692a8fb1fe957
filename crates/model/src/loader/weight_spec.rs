//! The description of a matrix to load.

use checkpoint::peft::SublayerKind;
use checkpoint::tensor_names::{get_required_fused_name, list_fused_tensor_names};
use distributed::{ShardDimension, ShardedTensorSpec, TensorSlice};

use crate::config::{LinearConfig, RouterLayerConfig};

/// The stored tensors that make up a matrix, and its function in the model.
#[derive(Clone)]
pub struct WeightSpec {
    /// The global tensor and its sharding.
    pub tensor: ShardedTensorSpec,
    /// The function of the matrix.
    pub role: WeightRole,
}

/// The function of a matrix, which determines the formats that it can have and a suitable random initialization.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightRole {
    /// The embedding of a model with a separate LM head.
    Embedding,
    /// An embedding that is also the LM head.
    TiedEmbedding,
    /// The LM head.
    LmHead,
    /// A linear layer that can take LoRA, other than [`Self::AttentionOutput`].
    Projection,
    /// The output projection of attention.
    AttentionOutput,
    /// The router of a mixture-of-experts block.
    Router,
    /// Any other matrix.
    Other,
}

impl WeightRole {
    /// Returns whether only GEMMs that accept NVFP4 weights read the matrix.
    pub fn supports_nvfp4(self) -> bool {
        matches!(self, Self::Projection | Self::AttentionOutput)
    }
}

impl WeightSpec {
    /// Describes the stored matrix `tensor_name`, which every rank holds in full.
    pub(crate) fn new_replicated(role: WeightRole, tensor_name: &str, row_count: usize, column_count: usize) -> Self {
        let slice = TensorSlice::from_matrix(tensor_name.to_owned(), row_count, column_count);
        Self { tensor: ShardedTensorSpec::new_replicated(vec![slice]), role }
    }

    /// Describes the base weights of `linear`. They are in the `[experts, outputs, inputs]` tensor `stacked_tensor_name`,
    /// or else in one tensor for each module of each expert.
    pub(crate) fn from_linear(linear: &LinearConfig, stacked_tensor_name: Option<String>) -> Self {
        let is_attention_output =
            linear.spec.sublayer == SublayerKind::Attention && linear.shard_dimension == ShardDimension::Inputs;
        let role = if is_attention_output { WeightRole::AttentionOutput } else { WeightRole::Projection };
        let spec = linear.spec.clone();
        let build_slices = move |group: usize| {
            let build_slice = |module_index: usize| {
                let module_name = spec.get_module_name(group, module_index);
                let rows = spec.get_module_rows(module_index);
                let Some(tensor_name) = stacked_tensor_name.clone() else {
                    return TensorSlice::from_matrix(module_name + ".weight", rows.len(), spec.input_size);
                };
                let first_row = group * spec.output_size();
                let tensor_shape = vec![spec.group_count(), spec.output_size(), spec.input_size];
                TensorSlice {
                    tensor_name,
                    module_name,
                    tensor_shape,
                    rows: first_row + rows.start..first_row + rows.end,
                }
            };
            (0..spec.modules.len()).map(build_slice).collect()
        };
        let is_routed = linear.spec.expert_count.is_some();
        Self {
            tensor: ShardedTensorSpec::new(linear.spec.group_count(), linear.shard_dimension, is_routed, build_slices),
            role,
        }
    }

    /// Returns whether each slice of a group can keep a separate NVFP4 global scale. GEMMs accept at most two, on equal
    /// halves of the rows.
    pub(crate) fn supports_scale_per_slice(&self) -> bool {
        let slices = self.tensor.first_group();
        slices.len() <= 2 && slices.iter().all(|slice| slice.rows.len() == slices[0].rows.len())
    }
}

/// Returns the name of the tensor in which a checkpoint stacks the experts of `linear`, if it does.
pub(super) fn select_stacked_name(linear: &LinearConfig, contains_tensor: impl Fn(&str) -> bool) -> Option<String> {
    let spec = &linear.spec;
    // Quantized checkpoints store every expert separately, even if the family stacks them.
    if spec.expert_count.is_none() || contains_tensor(&format!("{}.weight", spec.get_module_name(0, 0))) {
        return None;
    }
    let is_down = !spec.reads_residual;
    let stored_name = list_fused_tensor_names(&spec.parent, is_down).into_iter().find(|name| contains_tensor(name));
    stored_name.or_else(|| get_required_fused_name(&spec.parent, is_down))
}

/// Returns the name under which a checkpoint stores the weight of `router`.
pub(crate) fn select_router_name(router: &RouterLayerConfig, contains_tensor: impl Fn(&str) -> bool) -> &str {
    router.alternative_weight_name.as_ref().filter(|name| contains_tensor(name)).unwrap_or(&router.weight_name)
}
