//! The storage layout of quantized values, and dequantization.

use multiversion::multiversion;

use crate::encoding::{E2M1_VALUES, decode_e4m3};

/// The number of values that share one E4M3 scale.
pub const BLOCK_SIZE: usize = 16;

/// Quantized values in the order of the input, as checkpoints store them.
#[derive(Clone, Debug, PartialEq)]
pub struct Packed {
    /// Two E2M1 codes per byte, with the earlier value in the low nibble.
    pub codes: Vec<u8>,
    /// One E4M3 byte per block.
    pub scales: Vec<u8>,
    /// The scale that all blocks share.
    pub global_scale: f32,
}

impl Packed {
    /// Returns the values, each computed as `(code * block_scale) * global_scale`.
    pub fn decode(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.scales.len() * BLOCK_SIZE];
        decode_into(&mut values, self);
        values
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
fn decode_into(values: &mut [f32], packed: &Packed) {
    let byte_values: [[f32; 2]; 256] = std::array::from_fn(|byte| [E2M1_VALUES[byte & 15], E2M1_VALUES[byte >> 4]]);
    let blocks = packed.codes.as_chunks::<{ BLOCK_SIZE / 2 }>().0.iter().zip(&packed.scales);
    for (block, (code_bytes, &scale_byte)) in values.as_chunks_mut::<BLOCK_SIZE>().0.iter_mut().zip(blocks) {
        let codes = code_bytes.map(|byte| byte_values[usize::from(byte)]);
        let scale = decode_e4m3(scale_byte);
        for (value, code) in block.iter_mut().zip(codes.as_flattened()) {
            *value = code * scale * packed.global_scale;
        }
    }
}
