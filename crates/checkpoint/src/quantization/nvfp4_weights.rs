//! NVFP4 weights in the layouts of ModelOpt and compressed-tensors: codes, block scales and a global scale.

use std::ops::Range;

use nvfp4::{BLOCK_SIZE, Packed};
use safetensors::Dtype;

use crate::error::{Result, TensorError};
use crate::tensor_index::TensorIndex;

/// The byte of the maximum finite E4M3 value. Greater bytes are NaN or negative.
pub(super) const MAX_E4M3_BYTE: u8 = 0x7E;

/// The suffix of the codes in the compressed-tensors layout.
pub(crate) const PACKED_SUFFIX: &str = "_packed";
/// The suffix of the block scales in both layouts.
const BLOCK_SCALES_SUFFIX: &str = "_scale";
/// The suffixes of calibrated scales for activations and for the KV cache.
const CALIBRATION_SUFFIXES: [&str; 4] = [".input_scale", ".input_global_scale", ".k_scale", ".v_scale"];

/// The suffixes that a layout appends to the name of a weight.
pub(crate) struct Nvfp4Layout {
    codes_suffix: &'static str,
    global_scale_suffix: &'static str,
    /// Whether the file stores the reciprocal of the global scale.
    stores_reciprocal: bool,
}

const MODELOPT_LAYOUT: Nvfp4Layout =
    Nvfp4Layout { codes_suffix: "", global_scale_suffix: "_scale_2", stores_reciprocal: false };
const COMPRESSED_TENSORS_LAYOUT: Nvfp4Layout =
    Nvfp4Layout { codes_suffix: PACKED_SUFFIX, global_scale_suffix: "_global_scale", stores_reciprocal: true };
const LAYOUTS: [Nvfp4Layout; 2] = [MODELOPT_LAYOUT, COMPRESSED_TENSORS_LAYOUT];

/// The names of the stored tensors of one NVFP4 weight.
pub struct Nvfp4TensorNames {
    /// The name of the packed E2M1 codes.
    pub codes: String,
    /// The name of the E4M3 block scales.
    pub block_scales: String,
    /// The name of the global scale.
    pub global_scale: String,
}

impl Nvfp4Layout {
    pub fn get_tensor_names(&self, weight_name: &str) -> Nvfp4TensorNames {
        Nvfp4TensorNames {
            codes: format!("{weight_name}{}", self.codes_suffix),
            block_scales: format!("{weight_name}{BLOCK_SCALES_SUFFIX}"),
            global_scale: format!("{weight_name}{}", self.global_scale_suffix),
        }
    }
}

/// Returns the layout in which `index` has codes for `weight_name`.
pub(crate) fn find_layout(index: &TensorIndex, weight_name: &str) -> Option<&'static Nvfp4Layout> {
    LAYOUTS.iter().find(|layout| index.has_dtype(&format!("{weight_name}{}", layout.codes_suffix), Dtype::U8))
}

pub(crate) fn is_global_scale(name: &str) -> bool {
    let mut weight_names = LAYOUTS.iter().filter_map(|layout| name.strip_suffix(layout.global_scale_suffix));
    weight_names.any(|weight_name| weight_name.ends_with(".weight"))
}

/// Returns whether the tensor `name` of an NVFP4 checkpoint is a block scale, a global scale or a calibrated scale.
pub(crate) fn is_scale(index: &TensorIndex, name: &str) -> bool {
    name.strip_suffix(BLOCK_SCALES_SUFFIX).is_some_and(|weight_name| find_layout(index, weight_name).is_some())
        || is_global_scale(name)
        || CALIBRATION_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}

/// Implements [`crate::TensorReader::encode_global_scale`].
pub(crate) fn encode_global_scale(index: &TensorIndex, name: &str, global_scale: f32) -> Result<f32> {
    let Some(layout) = find_layout(index, name).filter(|layout| layout.stores_reciprocal) else {
        return Ok(global_scale);
    };
    // Rescaling the stored value preserves the bits of an unchanged scale, which two reciprocals would not.
    let stored = index.get_entry(&layout.get_tensor_names(name).global_scale)?.read_floats(0..1)?[0];
    Ok(if stored.is_finite() { stored * (stored.recip() / global_scale) } else { global_scale.recip() })
}

/// Implements [`crate::TensorReader::read_nvfp4`].
pub(crate) fn read_rows(index: &TensorIndex, name: &str, shape: &[usize], elements: Range<usize>) -> Result<Packed> {
    let (Some(layout), [stack_shape @ .., row_count, column_count]) = (find_layout(index, name), shape) else {
        return Err(TensorError::NotNvfp4.with_tensor(&index.path, name));
    };
    let names = layout.get_tensor_names(name);
    let get_byte_shape = |values_per_byte: usize| [stack_shape, &[*row_count, column_count / values_per_byte]].concat();
    let get_byte_range = |values_per_byte: usize| elements.start / values_per_byte..elements.end / values_per_byte;
    let codes_entry = index.get_entry(&names.codes)?.validate_shape(&get_byte_shape(2))?;
    let scales_entry = index.get_entry(&names.block_scales)?.validate_dtype(Dtype::F8_E4M3)?;
    let global_scale_entry = index.get_entry(&names.global_scale)?;
    let mut scales: Vec<u8> =
        scales_entry.validate_shape(&get_byte_shape(BLOCK_SIZE))?.read_elements(get_byte_range(BLOCK_SIZE))?;

    let global_scale_index = if global_scale_entry.info.shape.iter().product::<usize>() == 1 {
        0
    } else {
        global_scale_entry.validate_shape(stack_shape)?;
        elements.start / (row_count * column_count)
    };
    let stored = global_scale_entry.read_floats(global_scale_index..global_scale_index + 1)?[0];
    let mut global_scale = if layout.stores_reciprocal { 1.0 / stored } else { stored };
    if global_scale == 0.0 {
        // The matrix is all zeros, so its block scales may be 0 / 0. The transposed GEMM divides by the global scale.
        scales.fill(0);
        global_scale = 1.0;
    }
    if !(global_scale > 0.0 && global_scale.is_finite()) {
        return Err(global_scale_entry.wrap_error(TensorError::InvalidGlobalScale { value: stored }));
    }
    if scales.iter().copied().max() > Some(MAX_E4M3_BYTE) {
        return Err(scales_entry.wrap_error(TensorError::InvalidBlockScale));
    }
    Ok(Packed { codes: codes_entry.read_elements(get_byte_range(2))?, scales, global_scale })
}
