//! NVFP4 quantization of activations, with one global scale per row.

use half::bf16;
use nvfp4::Recipe;
use ops::{QuantizedRows, Result};
use rayon::prelude::*;

use crate::device::Cpu;
use crate::math::store_bf16;
use crate::tensor::{Tensor, allocate_zeros, get_row, par_rows_mut};

pub fn quantize_rows(input: &Tensor<bf16>, recipe: Recipe) -> Result<QuantizedRows<Cpu>> {
    let mut values = allocate_zeros(input.row_count(), input.column_count())?;
    let mut scales = allocate_zeros(input.row_count(), 1)?;
    par_rows_mut(&mut values).zip(&mut scales.buffer).for_each(|((row, values), scale)| {
        *scale = nvfp4::quantize(get_row(input, row), recipe).map_or(f32::NAN, |mut packed| {
            let global_scale = std::mem::replace(&mut packed.global_scale, 1.0);
            store_bf16(values, &packed.decode());
            global_scale
        });
    });
    Ok(QuantizedRows { values, scales })
}

pub fn fake_quantize_rows(input: &Tensor<bf16>, recipe: Recipe) -> Result<Tensor<bf16>> {
    let mut output = allocate_zeros(input.row_count(), input.column_count())?;
    par_rows_mut(&mut output).for_each(|(row, output)| match nvfp4::quantize(get_row(input, row), recipe) {
        Ok(packed) => store_bf16(output, &packed.decode()),
        Err(_) => output.fill(bf16::NAN),
    });
    Ok(output)
}
