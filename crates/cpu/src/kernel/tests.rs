use bytemuck::{Zeroable, cast};
use common::RngKey;
use half::bf16;

use super::dispatch::{Kernels, Nvfp4Kernels};
use super::isa::Isa;
use super::operands::{Accumulators, BLOCK_STEPS, LANES, NextPanels, Nvfp4Panel, PairVector};

/// Returns the AVX2 integer dot product of one block whose scale is 1, or `None` if the processor lacks AVX2.
fn compute_block_dot(values: [f32; 16], codes: [u8; 16]) -> Option<f32> {
    let Nvfp4Kernels::Integer(kernels) = Kernels::new(Isa::Avx2)?.nvfp4 else { panic!("AVX2 uses integer kernels") };
    let packed: [u32; 2] = cast(std::array::from_fn::<u8, 8, _>(|byte| codes[2 * byte] | codes[2 * byte + 1] << 4));
    let panel = Nvfp4Panel { codes: &[packed.map(|codes| PairVector([codes; LANES]))], scales: &[[0x38; LANES]] };
    let row: [u32; BLOCK_STEPS] = cast(values.map(bf16::from_f32));
    let mut accumulators = [Accumulators::zeroed()];
    kernels.multiply_panels(&mut accumulators, &kernels.convert_rows(&[&row], 16), [panel; 2], NextPanels::default());
    Some(accumulators[0][0][0])
}

#[test]
fn integer_dot_is_exact_within_eight_binades_and_bounded_beyond() {
    for case in 0..2000 {
        let key = RngKey::new(case);
        let binade_count = if case % 2 == 0 { 8 } else { 30 };
        let max_exponent = key.fold_in(99).sample_below(160) as i32 - 70;
        let values: [f32; 16] = std::array::from_fn(|index| {
            let key = key.fold_in(index as u64);
            let sign = key.fold_in(1).sample_symmetric().signum();
            let significand = (128 + key.fold_in(0).sample_below(128)) as f32 * sign;
            significand * 2f32.powi(max_exponent - key.fold_in(2).sample_below(binade_count) as i32)
        });
        let codes: [u8; 16] = std::array::from_fn(|index| key.fold_in(index as u64).fold_in(3).sample_below(16) as u8);
        let weights = codes.map(|code| f64::from(nvfp4::E2M1_VALUES[usize::from(code)]));
        let expected: f64 = values.iter().zip(weights).map(|(&value, weight)| f64::from(value) * weight).sum();
        let amax = values.iter().fold(0f32, |amax, value| amax.max(value.abs()));
        let max_value_error = if binade_count == 8 { 0.0 } else { f64::from(amax) / 32768.0 };
        let tolerance = max_value_error * weights.map(f64::abs).iter().sum::<f64>();
        let Some(actual) = compute_block_dot(values, codes) else { return };
        assert!((f64::from(actual) - expected).abs() <= tolerance, "case {case}");
    }
}

#[test]
fn integer_dot_handles_extreme_and_non_finite_values() {
    let Some(max_dot) = compute_block_dot([-255.0; 16], [15; 16]) else { return };
    assert_eq!(max_dot, 16.0 * 255.0 * 6.0);
    assert_eq!(compute_block_dot([0.0; 16], [7; 16]), Some(0.0));
    for non_finite in [f32::NAN, f32::INFINITY] {
        let values = std::array::from_fn(|index| if index == 5 { non_finite } else { 1.0 });
        assert!(compute_block_dot(values, [2; 16]).unwrap().is_nan());
    }
}
