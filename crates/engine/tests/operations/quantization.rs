//! NVFP4 quantization on the device, against the reference quantizer on the host.

use checkpoint::TensorReader;
use common::RngKey;
use nvfp4::{ErrorMetric, FourOverSix, Packed, Recipe, ScaleMax};
use ops::{Device, HostMatrix, MatrixShape, WeightFormat, bf16};

use crate::fixtures::is_gpu;
use crate::support::{DeviceFactory, convert_to_f32, get_oracle_directory, test_on_every_device};

test_on_every_device!(master_weight_quantization_matches_host, row_quantization_matches_host);

test_on_every_device!(
    #[ignore = "needs HALFBYTE_ORACLES"]
    oracle_input_quantization_matches_host
);

fn iter_recipes() -> impl Iterator<Item = Recipe> {
    let create_options = |index: usize| FourOverSix {
        error: [ErrorMetric::Mse, ErrorMetric::Mae][index % 2],
        scale_max: [ScaleMax::M256, ScaleMax::M448][index / 2 % 2],
        fast_error: index >= 4,
    };
    (0..8).map(create_options).map(Recipe::FourOverSix).chain([Recipe::Plain])
}

/// Returns `chunk_count` chunks of `chunk_size` values. The chunks differ in magnitude, and the third is all zeros.
/// Within a chunk, the block scales range from zero to the maximum.
fn sample_varied_magnitudes(chunk_count: usize, chunk_size: usize) -> Vec<f32> {
    let get_magnitude =
        |index: usize| [1.0, 0.3, 0.0, 1e-5, 1e-8][index / 16 % 5] * [1.0, 37.0, 0.0, 1e-3][index / chunk_size % 4];
    let values = RngKey::new(5).sample_uniform(chunk_count * chunk_size, 1.0);
    values.into_iter().enumerate().map(|(index, value)| value * get_magnitude(index)).collect()
}

fn convert_to_bf16(values: &[f32]) -> Vec<bf16> {
    values.iter().copied().map(bf16::from_f32).collect()
}

/// Zeroes the codes of the blocks whose scale is 0, which a device need not preserve.
fn clear_unused_codes(mut packed: Packed) -> Packed {
    let blocks = packed.codes.chunks_mut(8).zip(&packed.scales);
    blocks.filter(|(_, scale)| **scale == 0).for_each(|(codes, _)| codes.fill(0));
    packed
}

fn assert_weights_match_host<D: Device>(device: &D, shape: MatrixShape, values: &[f32]) {
    let master_weights = device.upload(values, shape.column_count).unwrap();
    let mut matrix = device.allocate_matrix(shape, WeightFormat::Nvfp4).unwrap();
    for recipe in iter_recipes() {
        device.quantize_master_to_matrix(&mut matrix, &master_weights, recipe).unwrap();
        for (group_index, values) in values.chunks(shape.row_count * shape.column_count).enumerate() {
            let expected = match values.split_at(values.len() / shape.part_count) {
                (single_part, []) => vec![nvfp4::quantize(single_part, recipe).unwrap()],
                (gate, up) => nvfp4::quantize_pair(gate, up, recipe).unwrap().into(),
            };
            let HostMatrix::Nvfp4(actual) = device.read_matrix_group(&matrix, group_index).unwrap() else {
                panic!("the group is not in NVFP4")
            };
            let [actual, expected] = [actual, expected].map(|parts| parts.into_iter().map(clear_unused_codes));
            assert!(actual.eq(expected), "{recipe}: group {group_index} of {shape:?}");
        }
    }
}

fn assert_rows_match_host<D: Device>(device: &D, values: &[bf16], column_count: usize) {
    let input = device.upload(values, column_count).unwrap();
    for recipe in iter_recipes() {
        let quantized = device.quantize_rows(&input, recipe).unwrap();
        let quantized_values = device.download(&quantized.values).unwrap();
        let scales = device.download(&quantized.scales).unwrap();
        let dequantized = device.download(&device.fake_quantize_rows(&input, recipe).unwrap()).unwrap();
        for (row, values) in values.chunks(column_count).enumerate() {
            let case = format!("{recipe}: row {row} with {column_count} columns");
            let range = row * column_count..(row + 1) * column_count;
            let Ok(packed) = nvfp4::quantize(values, recipe) else {
                assert!(scales[row].is_nan(), "{case}");
                assert!(dequantized[range].iter().all(|value| value.is_nan()), "{case}");
                continue;
            };
            assert_eq!(scales[row], packed.global_scale, "{case}");
            assert!(dequantized[range.clone()] == convert_to_bf16(&packed.decode()), "{case}");
            assert!(
                convert_to_f32(&quantized_values[range]) == Packed { global_scale: 1.0, ..packed }.decode(),
                "{case}"
            );
        }
    }
}

fn master_weight_quantization_matches_host<D: Device>(open_device: DeviceFactory<D>) {
    let device = open_device();
    // A GPU needs several launches for the last shape.
    for (group_count, row_count, column_count, part_count) in
        [(5, 384, 320, 2), (1, 192, 2432, 1), (if is_gpu::<D>() { 60 } else { 1 }, 384, 320, 1)]
    {
        let shape = MatrixShape { group_count, row_count, column_count, part_count };
        let values = sample_varied_magnitudes(group_count, row_count * column_count);
        assert_weights_match_host(&device, shape, &values);
        let mut matrix = device.allocate_matrix(MatrixShape { part_count: 1, ..shape }, WeightFormat::Bf16).unwrap();
        device.copy_master_to_matrix(&mut matrix, &device.upload(&values, column_count).unwrap()).unwrap();
        for (group_index, values) in values.chunks(row_count * column_count).enumerate() {
            let actual = device.read_matrix_group(&matrix, group_index).unwrap();
            assert!(actual == HostMatrix::Bf16(convert_to_bf16(values)), "bf16: group {group_index} of {group_count}");
        }
    }
}

fn row_quantization_matches_host<D: Device>(open_device: DeviceFactory<D>) {
    let device = open_device();
    for (row_count, column_count) in [(6, 64), (131, 768), (9, 2048), (7, 12_288)] {
        let mut values = convert_to_bf16(&sample_varied_magnitudes(row_count, column_count));
        values[(row_count - 2) * column_count + 17] = bf16::NAN;
        values[row_count * column_count - 1] = bf16::NEG_INFINITY;
        assert_rows_match_host(&device, &values, column_count);
    }
}

/// The tests of `nvfp4` compare the host quantizer with the oracles' bytes. This test compares a device with the host
/// on the same inputs, which were constructed to expose every difference in rounding.
fn oracle_input_quantization_matches_host<D: Device>(open_device: DeviceFactory<D>) {
    let device = open_device();
    let mut case_count = 0;
    let paths = std::fs::read_dir(get_oracle_directory().join("nvfp4")).unwrap().map(|entry| entry.unwrap().path());
    for path in paths.filter(|path| path.extension().is_some_and(|extension| extension == "safetensors")) {
        let reader = TensorReader::open(&path).unwrap();
        let names: Vec<String> = reader.iter_unread_names().map(String::from).collect();
        for case in names.iter().filter_map(|name| name.strip_suffix(".amax")) {
            let input_names = ["input", "gate.input", "up.input"].map(|suffix| format!("{case}.{suffix}"));
            let inputs: Vec<_> = input_names.iter().filter_map(|name| Some((name, reader.get_shape(name)?))).collect();
            let mut values: Vec<f32> =
                inputs.iter().flat_map(|(name, shape)| reader.read_tensor(name, shape).unwrap()).collect();
            println!("{}: {case}", path.display());
            let (_, first_shape) = inputs[0];
            assert_rows_match_host(&device, &convert_to_bf16(&values), first_shape[1]);
            values.resize(values.len().next_multiple_of(64 * 64), 0.0);
            let shape = MatrixShape { group_count: 1, row_count: values.len() / 64, column_count: 64, part_count: 1 };
            assert_weights_match_host(&device, shape, &values);
            case_count += 1;
        }
    }
    assert_eq!(case_count, 622);
}
