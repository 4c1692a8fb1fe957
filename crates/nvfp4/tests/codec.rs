//! Tests the quantizer's error bounds, and compares its bytes with Transformer Engine's.

use std::path::Path;

use half::bf16;
use halfbyte_nvfp4::*;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use safetensors::{Dtype, SafeTensors};

fn compute_squared_error(values: &[f32], recipe: Recipe) -> f32 {
    let decoded = quantize(values, recipe).unwrap().decode();
    decoded.iter().zip(values).map(|(actual, expected)| (actual - expected).powi(2)).sum()
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn error_is_at_most_one_sixth_of_block_amax(values in prop::collection::vec(-4f32..4.0, 16 * 19)) {
        let decoded = quantize(&values, Recipe::Plain).unwrap().decode();
        for (block, decoded) in values.chunks(BLOCK_SIZE).zip(decoded.chunks(BLOCK_SIZE)) {
            // Adjacent codes differ by at most 2 out of 6, and the scale is rounded to 3 mantissa bits.
            let limit = compute_amax(block).unwrap() / 6.0 * (1.0 + 1.0 / 16.0);
            prop_assert!(block.iter().zip(decoded).all(|(expected, actual)| (expected - actual).abs() <= limit));
        }
    }

    #[test]
    fn four_over_six_has_lower_error_than_plain(values in prop::collection::vec(-4f32..4.0, 1024)) {
        prop_assert!(compute_squared_error(&values, Recipe::default()) < compute_squared_error(&values, Recipe::Plain));
    }
}

#[test]
fn quantize_pair_matches_concatenated_input() {
    let stacked: Vec<f32> = (0..96).map(|index| (index as f32).sin() * index as f32).collect();
    let [gate, up] = quantize_pair(&stacked[..48], &stacked[48..], Recipe::default()).unwrap();
    assert_eq!([gate.decode(), up.decode()].concat(), quantize(&stacked, Recipe::default()).unwrap().decode());
}

#[test]
fn invalid_input_is_rejected() {
    assert_eq!(quantize(&[f32::NAN; 16], Recipe::Plain), Err(Error::NonFinite));
    assert_eq!(quantize(&[1f32; 17], Recipe::Plain), Err(Error::PartialBlock { value_count: 17 }));
}

fn read_floats(file: &SafeTensors, name: &str) -> Vec<f32> {
    let tensor = file.tensor(name).unwrap();
    match tensor.dtype() {
        Dtype::BF16 => bytemuck::pod_collect_to_vec::<u8, bf16>(tensor.data()).into_iter().map(f32::from).collect(),
        _ => bytemuck::pod_collect_to_vec(tensor.data()),
    }
}

/// Checks `parts`, in order, against the expected bytes under `prefix`.
fn assert_bytes_equal(file: &SafeTensors, prefix: &str, parts: &[Packed]) {
    let get_expected = |suffix| file.tensor(&format!("{prefix}.{suffix}")).unwrap().data();
    assert_eq!(
        parts.iter().flat_map(|part| part.scales.clone()).collect::<Vec<_>>(),
        get_expected("scales"),
        "{prefix}"
    );
    assert_eq!(
        parts.iter().flat_map(|part| part.codes.clone()).collect::<Vec<_>>(),
        get_expected("packed"),
        "{prefix}"
    );
}

#[test]
#[ignore = "needs HALFBYTE_ORACLES"]
fn oracle_bytes_match() {
    let directory = Path::new(&std::env::var_os("HALFBYTE_ORACLES").expect("set HALFBYTE_ORACLES")).join("nvfp4");
    let mut case_count = 0;
    for path in std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        if path.extension().is_none_or(|extension| extension != "safetensors") {
            continue;
        }
        println!("{}", path.display());
        let bytes = std::fs::read(&path).unwrap();
        let metadata = SafeTensors::read_metadata(&bytes).unwrap().1.metadata().clone().unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let options = FourOverSix {
            error: if metadata["error_metric"] == "MAE" { ErrorMetric::Mae } else { ErrorMetric::Mse },
            scale_max: if metadata["e4m3_max"] == "256" { ScaleMax::M256 } else { ScaleMax::M448 },
            fast_error: metadata["error_fast_math"] == "true",
        };
        let recipe = if metadata["four_over_six"] == "true" { Recipe::FourOverSix(options) } else { Recipe::Plain };
        for case in metadata["cases"].split(',') {
            let read_case = |suffix: &str| read_floats(&file, &format!("{case}.{suffix}"));
            let (maxima, parts): (Vec<f32>, Vec<Packed>) = if metadata["scope"] == "pair" {
                let gate_input = read_case("gate.input");
                let up_input = read_case("up.input");
                let [gate, up] = quantize_pair(&gate_input, &up_input, recipe).unwrap();
                assert_eq!(gate.global_scale.to_bits(), up.global_scale.to_bits());
                assert_bytes_equal(&file, &format!("{case}.gate"), std::slice::from_ref(&gate));
                assert_bytes_equal(&file, &format!("{case}.up"), &[up]);
                (vec![compute_amax(&[gate_input, up_input].concat()).unwrap()], vec![gate])
            } else {
                let input = read_case("input");
                let scopes = input.chunks(input.len() / read_case("amax").len());
                let (maxima, parts): (_, Vec<_>) =
                    scopes.map(|scope| (compute_amax(scope).unwrap(), quantize(scope, recipe).unwrap())).unzip();
                assert_bytes_equal(&file, case, &parts);
                (maxima, parts)
            };
            assert_eq!(maxima, read_case("amax"), "{case}");
            assert_eq!(
                parts.iter().map(|part| part.global_scale).collect::<Vec<_>>(),
                read_case("global_scale"),
                "{case}"
            );
            case_count += 1;
        }
    }
    assert_eq!(case_count, 622);
}
