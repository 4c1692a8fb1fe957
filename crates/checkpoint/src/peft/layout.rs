//! The file names and tensor names of an adapter directory, and the layouts of expert weights.

use serde::{Deserialize, Serialize};

use super::linear_spec::LinearSpec;

pub(super) const CONFIG_FILE: &str = "adapter_config.json";
pub(super) const TENSOR_FILE: &str = "adapter_model.safetensors";
pub(super) const METADATA_FILE: &str = "halfbyte.json";

/// The layout in which the LoRA weights of experts are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AdapterLayout {
    /// The fused layout that PEFT reads, unless gate and up have separate A, which requires the per-expert layout.
    Peft,
    /// One pair of tensors for each module of each expert, which vLLM and SGLang read.
    PerExpert,
    /// Like `Peft`, but if the outer matrices are shared, the experts are stacked so that those are stored once.
    Compact,
}

/// One of the two matrices of a LoRA update.
#[derive(Clone, Copy, Debug)]
pub(super) enum LoraMatrix {
    A,
    B,
}

pub(super) fn get_tensor_name(module_name: &str, matrix: LoraMatrix) -> String {
    format!("base_model.model.{module_name}.lora_{matrix:?}.weight")
}

/// Returns the name, with `w1`, `w2` or `w3`, of an expert module whose weights are stacked over all experts.
pub(super) fn get_numbered_stacked_name(spec: &LinearSpec, module_index: usize) -> String {
    let name = if spec.reads_residual { ["w1", "w3"][module_index] } else { "w2" };
    format!("{}.experts.{name}", spec.parent)
}

/// Returns the name of an expert module without an expert index, such as `model.layers.3.mlp.experts.up_proj`.
pub(super) fn get_unindexed_name(spec: &LinearSpec, module_index: usize) -> String {
    format!("{}.experts.{}", spec.parent, spec.modules[module_index].name)
}

/// Returns the names that a module may have in the stacked layout. A dense layer has none.
pub(super) fn list_stacked_names(spec: &LinearSpec, module_index: usize) -> Vec<String> {
    match spec.expert_count {
        Some(_) => vec![get_numbered_stacked_name(spec, module_index), get_unindexed_name(spec, module_index)],
        None => vec![],
    }
}

/// Returns the name of PEFT's wrapper around the fused experts of the MoE block `parent`.
///
/// PEFT wraps the experts once per targeted parameter. If both are targeted, gate and up get the inner wrapper.
pub(super) fn get_wrapper_name(parent: &str, is_inner: bool) -> String {
    format!("{parent}.experts{}", if is_inner { ".base_layer" } else { "" })
}

/// Transposes a row-major matrix with `row_count` rows.
///
/// PEFT's fused B is `[output_size * rank, expert_count]` and halfbyte's is `[expert_count, output_size * rank]`, so
/// this converts in either direction.
pub(super) fn transpose_matrix(values: &[f32], row_count: usize) -> Vec<f32> {
    let mut transposed = vec![0.0; values.len()];
    transpose::transpose(values, &mut transposed, values.len() / row_count, row_count);
    transposed
}
