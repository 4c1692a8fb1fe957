//! Block-scaled FP8 weights: E4M3 values, and a tensor with one scale per two-dimensional block.

use std::ops::Range;

use half::bf16;
use nvfp4::decode_e4m3;

use super::config::WeightFormat;
use super::nvfp4_weights::MAX_E4M3_BYTE;
use crate::error::{Result, TensorError};
use crate::tensor_index::{TensorEntry, TensorIndex};

/// The suffix that the scales append to the name of their weight.
pub(crate) const SCALE_SUFFIX: &str = "_scale_inv";

/// Reads whole rows of `weight`, multiplied by their scales and rounded to bf16, as in a bf16 copy of the model.
pub(crate) fn read_rows(
    index: &TensorIndex,
    format: WeightFormat,
    weight: &TensorEntry,
    elements: Range<usize>,
) -> Result<Vec<f32>> {
    let (WeightFormat::Fp8 { block_shape }, [stack_shape @ .., row_count, column_count]) =
        (format, &weight.info.shape[..])
    else {
        return Err(weight.wrap_error(TensorError::UndeclaredFp8));
    };
    let [block_height, block_width] = block_shape;
    let scale_row_count = row_count.div_ceil(block_height);
    let scale_column_count = column_count.div_ceil(block_width);
    let scales_entry = index.get_entry(&format!("{}{SCALE_SUFFIX}", weight.name))?;
    scales_entry.validate_shape(&[stack_shape, &[scale_row_count, scale_column_count]].concat())?;
    if elements.is_empty() {
        return Ok(vec![]);
    }
    let get_scale_offset =
        |row: usize| (row / row_count * scale_row_count + row % row_count / block_height) * scale_column_count;
    let first_row = elements.start / column_count;
    let last_row = elements.end / column_count - 1;
    let scales =
        scales_entry.read_floats(get_scale_offset(first_row)..get_scale_offset(last_row) + scale_column_count)?;
    let byte_values: [f32; 256] = std::array::from_fn(|byte| decode_signed_e4m3(byte as u8));
    let mut values = Vec::with_capacity(elements.len());
    for (row, row_bytes) in (first_row..).zip(weight.read_elements::<u8>(elements)?.chunks(*column_count)) {
        let row_scales = &scales[get_scale_offset(row) - get_scale_offset(first_row)..];
        for (bytes, scale) in row_bytes.chunks(block_width).zip(row_scales) {
            values.extend(bytes.iter().map(|&byte| bf16::from_f32(byte_values[usize::from(byte)] * scale).to_f32()));
        }
    }
    Ok(values)
}

fn decode_signed_e4m3(byte: u8) -> f32 {
    let magnitude = if byte & 0x7F > MAX_E4M3_BYTE { f32::NAN } else { decode_e4m3(byte & 0x7F) };
    if byte < 0x80 { magnitude } else { -magnitude }
}
