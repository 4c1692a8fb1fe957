//! GEMMs, at sizes that reach every tile shape.

use ops::{Device, Gemm, LoraTerm, MatrixShape, WeightFormat, bf16};

use crate::fixtures::{create_random_matrix, create_random_routing, is_gpu, sample_bf16, upload_random};
use crate::reference::compute_dot;
use crate::support::{DeviceFactory, compute_relative_error, convert_to_f32, test_on_every_device};

test_on_every_device!(gemm_matches_float64_at_any_batch_size, row_scales_do_not_affect_lora_term);

fn gemm_matches_float64_at_any_batch_size<D: Device>(open_device: DeviceFactory<D>) {
    let device = open_device();
    let large_width = if is_gpu::<D>() { 2432 } else { 384 };
    for (group_count, row_count, column_count) in
        [(1, large_width, 320), (1, 384, large_width), (7, 384, 320), (7, 128, 64)]
    {
        let shape = MatrixShape { group_count, row_count, column_count, part_count: 2 };
        for format in [WeightFormat::Bf16, WeightFormat::Nvfp4] {
            assert_gemm_matches_float64(&device, shape, format, false);
            assert_gemm_matches_float64(&device, shape, format, true);
        }
    }
}

fn assert_gemm_matches_float64<D: Device>(device: &D, shape: MatrixShape, format: WeightFormat, transposed: bool) {
    const LORA_RANK: usize = 48;
    let case = format!("{shape:?}, {format:?}, transposed: {transposed}");
    let max_token_count = if is_gpu::<D>() { 2100 } else { 270 };
    let top_k = shape.group_count.min(2);
    let size_k = if transposed { shape.row_count } else { shape.column_count };
    let size_n = if transposed { shape.column_count } else { shape.row_count };
    let lora_shape = match transposed {
        true => MatrixShape { row_count: LORA_RANK, part_count: 1, ..shape },
        false => MatrixShape { column_count: LORA_RANK, part_count: 1, ..shape },
    };
    let (weights, weight_values) = create_random_matrix(device, shape, format);
    let (lora_weights, lora_values) = create_random_matrix(device, lora_shape, WeightFormat::Bf16);
    let inputs = sample_bf16(100, max_token_count * size_k);
    let lora_inputs = sample_bf16(101, max_token_count * top_k * LORA_RANK);
    let run_gemm = |token_count: usize| {
        let routing = create_random_routing(device, token_count, shape.group_count, top_k);
        let input = device.upload(&inputs[..token_count * size_k], size_k).unwrap();
        let lora_input = device.upload(&lora_inputs[..token_count * top_k * LORA_RANK], LORA_RANK).unwrap();
        let create_gemm = || Gemm {
            transposed,
            routing: (shape.group_count > 1).then_some(&routing),
            lora: Some(LoraTerm { input: &lora_input, weights: &lora_weights }),
            ..Gemm::new_forward(&input, &weights)
        };
        let output = device.download(&device.run_gemm(create_gemm()).unwrap()).unwrap();
        if !transposed {
            let gate_up = device.run_gemm_swiglu(create_gemm(), true).unwrap().gate_up.unwrap();
            assert!(device.download(&gate_up).unwrap() == output, "{case}: gate_up differs from the plain GEMM");
        }
        (output, device.download(&routing.topk_ids).unwrap())
    };
    let (output, topk_ids) = run_gemm(max_token_count);
    for token_count in [1, 17, 66, 130, 257] {
        assert!(run_gemm(token_count).0 == output[..token_count * top_k * size_n], "{case}: {token_count} tokens");
    }

    let compute_term = |weights: &[f32], input: &[bf16], group_index: usize, column: usize| {
        let offset = group_index * size_n * input.len() + if transposed { column } else { column * input.len() };
        let stride = if transposed { size_n } else { 1 };
        let column_weights: Vec<_> = weights[offset..].iter().copied().step_by(stride).take(input.len()).collect();
        compute_dot(&convert_to_f32(input), &column_weights)
    };
    for row in (0..max_token_count * top_k).step_by(131) {
        let input = &inputs[row / top_k * size_k..][..size_k];
        let lora_input = &lora_inputs[row * LORA_RANK..][..LORA_RANK];
        let group_index = topk_ids[row] as usize;
        let compute_output = |column| {
            let base_term = compute_term(&weight_values, input, group_index, column);
            (base_term + compute_term(&lora_values, lora_input, group_index, column)) as f32
        };
        let expected: Vec<_> = (0..size_n).map(compute_output).collect();
        let error = compute_relative_error(&convert_to_f32(&output[row * size_n..][..size_n]), &expected);
        // The output is rounded once, with a relative error of at most 2^-8.
        assert!(error < 0.004, "{case}: row {row} has a relative error of {error}");
    }
}

/// Scaling by a power of two is exact, so scaling the input and scaling the accumulators give the same bits.
fn row_scales_do_not_affect_lora_term<D: Device>(open_device: DeviceFactory<D>) {
    const SIZE_K: usize = 320;
    const LORA_RANK: usize = 16;
    let device = open_device();
    for (group_count, top_k, rows_per_token) in [(1, 1, 1), (7, 2, 1), (7, 2, 2)] {
        let shape = MatrixShape { group_count, row_count: 384, column_count: SIZE_K, part_count: 2 };
        let lora_shape = MatrixShape { column_count: LORA_RANK, part_count: 1, ..shape };
        let weights = create_random_matrix(&device, shape, WeightFormat::Nvfp4).0;
        let lora_weights = create_random_matrix(&device, lora_shape, WeightFormat::Bf16).0;
        for token_count in [1, 17, 66, 130, 257, if is_gpu::<D>() { 2100 } else { 270 }] {
            let routing = create_random_routing(&device, token_count, group_count, top_k);
            let values = sample_bf16(1, token_count * rows_per_token * SIZE_K);
            let scales: Vec<f32> = (0..token_count * rows_per_token).map(|row| 2f32.powi(row as i32 % 7 - 4)).collect();
            let scale_value = |(index, &value): (usize, &bf16)| value * bf16::from_f32(scales[index / SIZE_K]);
            let scaled_values: Vec<_> = values.iter().enumerate().map(scale_value).collect();
            let scaled_input = device.upload(&scaled_values, SIZE_K).unwrap();
            let input = device.upload(&values, SIZE_K).unwrap();
            let scales = device.upload(&scales, 1).unwrap();
            let lora_input = upload_random(&device, 2, token_count * top_k, LORA_RANK);
            for has_lora in [false, true] {
                let run_gemms = |input, row_scales| {
                    let create_gemm = || Gemm {
                        routing: (group_count > 1).then_some(&routing),
                        lora: has_lora.then_some(LoraTerm { input: &lora_input, weights: &lora_weights }),
                        row_scales,
                        ..Gemm::new_forward(input, &weights)
                    };
                    let output = device.run_gemm(create_gemm()).unwrap();
                    let activation = device.run_gemm_swiglu(create_gemm(), false).unwrap().activation;
                    [output, activation].map(|tensor| device.download(&tensor).unwrap())
                };
                assert!(
                    run_gemms(&input, Some(&scales)) == run_gemms(&scaled_input, None),
                    "{group_count} groups, {token_count} tokens"
                );
            }
        }
    }
}
