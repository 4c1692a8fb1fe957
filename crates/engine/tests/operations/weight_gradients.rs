//! The operations that compute the gradients of weights.

use common::RngKey;
use ops::{
    AttentionLayout, Batch, Device, Gemm, GqaConfig, LORA_RANK_ALIGNMENT, MatrixShape, QkNormGradients, QkNorms,
    RmsNorm, Rope, Tensor, WIDTH_ALIGNMENT, WeightFormat, WeightGradientGemm,
};

use crate::fixtures::{create_random_matrix, create_random_routing, download_as_f32, sample_bf16, upload_random};
use crate::support::{
    DeviceFactory, VOCAB_SIZE, compute_relative_error, convert_to_f32, sample_token_ids, test_on_every_device,
};

test_on_every_device!(
    embedding_gradient_sums_rows_by_token_id,
    norm_weight_gradient_matches_float64,
    qk_norm_gradients_match_float64,
    large_weight_gradient_matches_float64,
    fused_lora_b_backward_matches_separate_gemms,
);

const SINGLE_HEAD: GqaConfig = GqaConfig { query_head_count: 1, kv_head_count: 1, head_dim: 64, softmax_scale: 1.0 };
const EPSILON: f32 = 0.01;
const SEQUENCE_LENGTH: usize = 300;

/// Uploads `tokens` as sequences of up to [`SEQUENCE_LENGTH`] tokens.
fn upload_sequences<D: Device>(device: &D, tokens: &[u32], config: GqaConfig) -> D::BatchMetadata {
    let mut batch = Batch::default();
    tokens.chunks(SEQUENCE_LENGTH).for_each(|sequence| batch.push_tree_node(sequence, None));
    device.upload_batch(&batch, AttentionLayout::Gqa(config), 0).unwrap()
}

/// Gradients start as ones, which distinguishes accumulation from overwriting.
fn upload_ones<D: Device>(device: &D, row_count: usize, column_count: usize) -> Tensor<D, f32> {
    device.upload(&vec![1.0; row_count * column_count], column_count).unwrap()
}

fn assert_accumulated<D: Device>(device: &D, gradient: &Tensor<D, f32>, expected_increments: &[f64], case: &str) {
    let expected: Vec<f32> = expected_increments.iter().map(|increment| (1.0 + increment) as f32).collect();
    let error = compute_relative_error(&device.download(gradient).unwrap(), &expected);
    assert!(error < 2e-5, "{case}: the relative error is {error}");
}

fn accumulate_norm_reference(weight_gradient: &mut [f64], output_gradient: impl Iterator<Item = f64>, input: &[f32]) {
    let mean_square = input.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>() / input.len() as f64;
    for ((accumulator, gradient), &value) in weight_gradient.iter_mut().zip(output_gradient).zip(input) {
        *accumulator += gradient * f64::from(value) / (mean_square + f64::from(EPSILON)).sqrt();
    }
}

fn upload_random_norm<D: Device>(device: &D, width: usize) -> RmsNorm<D> {
    RmsNorm { weight: device.upload(&RngKey::new(9).sample_uniform(width, 1.0), width).unwrap(), epsilon: EPSILON }
}

fn embedding_gradient_sums_rows_by_token_id<D: Device>(open_device: DeviceFactory<D>) {
    let device = open_device();
    for (token_count, width) in [(2, 64), (1100, 576), (70, 6144)] {
        let tokens = sample_token_ids(RngKey::new(1), token_count);
        let gradient_values = RngKey::new(2).sample_uniform(token_count * width, 1.0);
        let output_gradient = device.upload(&gradient_values, width).unwrap();
        let metadata = upload_sequences(&device, &tokens, SINGLE_HEAD);
        let mut weight_gradient = upload_ones(&device, VOCAB_SIZE, width);
        device.accumulate_embedding_gradient(&mut weight_gradient, &output_gradient, &metadata, 3.0).unwrap();

        let mut expected = vec![0.0; VOCAB_SIZE * width];
        for (index, &gradient) in gradient_values.iter().enumerate() {
            expected[tokens[index / width] as usize * width + index % width] += 3.0 * f64::from(gradient);
        }
        assert_accumulated(&device, &weight_gradient, &expected, &format!("{token_count} x {width}"));
    }
}

fn norm_weight_gradient_matches_float64<D: Device>(open_device: DeviceFactory<D>) {
    let device = open_device();
    for (token_count, width, rows_per_token) in [(1, 64, &[1][..]), (1100, 576, &[3, 1]), (70, 6144, &[8, 1])] {
        let input_values = RngKey::new(2).sample_uniform(token_count * width, 3.0);
        let partial_values: Vec<_> =
            rows_per_token.iter().map(|&count| sample_bf16(count as u64, token_count * count * width)).collect();
        let partials: Vec<_> = partial_values.iter().map(|values| device.upload(values, width).unwrap()).collect();
        let input = device.upload(&input_values, width).unwrap();
        let norm = upload_random_norm(&device, width);
        let mut weight_gradient = upload_ones(&device, 1, width);
        device
            .accumulate_norm_weight_gradient(&mut weight_gradient, &Vec::from_iter(&partials), &input, &norm)
            .unwrap();

        let mut expected = vec![0.0; width];
        for (values, count) in partial_values.iter().zip(rows_per_token) {
            for (row, gradients) in values.chunks(width).enumerate() {
                let input = &input_values[row / count * width..][..width];
                accumulate_norm_reference(&mut expected, gradients.iter().map(|gradient| gradient.to_f64()), input);
            }
        }
        assert_accumulated(&device, &weight_gradient, &expected, &format!("{token_count} x {width}"));
    }
}

fn qk_norm_gradients_match_float64<D: Device>(open_device: DeviceFactory<D>) {
    let device = open_device();
    for (token_count, query_head_count, kv_head_count, head_dim) in [(3, 3, 1, 64), (700, 36, 4, 128)] {
        let config = GqaConfig { query_head_count, kv_head_count, head_dim, ..SINGLE_HEAD };
        let pair_count = head_dim / 2;
        let width = config.query_width() + config.kv_width();
        let frequencies: Vec<f32> = (0..pair_count).map(|pair| 0.5f32.powi(pair as i32 % 9)).collect();
        let norm = upload_random_norm(&device, head_dim);
        let rope = Rope {
            config,
            inverse_frequencies: &device.upload(&frequencies, pair_count).unwrap(),
            qk_norms: Some(QkNorms { query: &norm, key: &norm }),
        };
        let gradient_values = sample_bf16(1, token_count * width);
        let qkv_values = sample_bf16(2, token_count * width);
        let mut query_gradient = upload_ones(&device, 1, head_dim);
        let mut key_gradient = upload_ones(&device, 1, head_dim);
        device
            .accumulate_qk_norm_gradients(
                QkNormGradients { query: &mut query_gradient, key: &mut key_gradient },
                &device.upload(&gradient_values, width).unwrap(),
                &device.upload(&qkv_values, width).unwrap(),
                &rope,
                &upload_sequences(&device, &vec![0; token_count], config),
            )
            .unwrap();

        let mut expected_query = vec![0.0; head_dim];
        let mut expected_key = vec![0.0; head_dim];
        for token in 0..token_count {
            for head in 0..query_head_count + kv_head_count {
                let offset = token * width + head * head_dim;
                let apply_inverse_rope = |column: usize| {
                    let angle = (token % SEQUENCE_LENGTH) as f64 * f64::from(frequencies[column % pair_count]);
                    let sine = if column < pair_count { angle.sin() } else { -angle.sin() };
                    let partner = gradient_values[offset + (column + pair_count) % head_dim].to_f64();
                    gradient_values[offset + column].to_f64() * angle.cos() + partner * sine
                };
                let expected = if head < query_head_count { &mut expected_query } else { &mut expected_key };
                let input = convert_to_f32(&qkv_values[offset..][..head_dim]);
                accumulate_norm_reference(expected, (0..head_dim).map(apply_inverse_rope), &input);
            }
        }
        assert_accumulated(&device, &query_gradient, &expected_query, &format!("queries, {token_count} tokens"));
        assert_accumulated(&device, &key_gradient, &expected_key, &format!("keys, {token_count} tokens"));
    }
}

fn large_weight_gradient_matches_float64<D: Device>(open_device: DeviceFactory<D>) {
    let device = open_device();
    // The shapes are those of an LM head, a router, an attention projection, and two expert projections in which either
    // operand has one row per routed token.
    for (token_count, group_count, row_count, column_count, gradient_rows_per_token, input_rows_per_token) in [
        (37, 1, 323usize, 192, 1, 1),
        (600, 1, 5, 128, 1, 1),
        (600, 1, 320, 384, 1, 1),
        (300, 7, 384, 320, 2, 1),
        (2, 7, 320, 192, 1, 2),
    ] {
        let top_k = group_count.min(2);
        let padded_width = row_count.next_multiple_of(WIDTH_ALIGNMENT);
        let routing = create_random_routing(&device, token_count, group_count, top_k);
        let gradient_values = sample_bf16(1, token_count * gradient_rows_per_token * padded_width);
        let input_values = sample_bf16(2, token_count * input_rows_per_token * column_count);
        let gemm = WeightGradientGemm {
            output_gradient: &device.upload(&gradient_values, padded_width).unwrap(),
            input: &device.upload(&input_values, column_count).unwrap(),
            routing: (group_count > 1).then_some(&routing),
            block_starts: &[],
        };
        let mut weight_gradient = upload_ones(&device, group_count * row_count, column_count);
        device.accumulate_weight_gradient(&mut weight_gradient, gemm).unwrap();

        let mut expected = vec![0.0; group_count * row_count * column_count];
        for (index, expert) in device.download(&routing.topk_ids).unwrap().into_iter().enumerate() {
            let input =
                convert_to_f32(&input_values[index * input_rows_per_token / top_k * column_count..][..column_count]);
            let gradients = &gradient_values[index * gradient_rows_per_token / top_k * padded_width..][..row_count];
            let expected_rows = expected[expert as usize * row_count * column_count..].chunks_mut(column_count);
            for (row, gradient) in expected_rows.zip(convert_to_f32(gradients)) {
                row.iter_mut().zip(&input).for_each(|(accumulator, value)| *accumulator += f64::from(gradient * value));
            }
        }
        assert_accumulated(
            &device,
            &weight_gradient,
            &expected,
            &format!("{group_count} x {row_count} x {column_count}"),
        );
    }
}

fn fused_lora_b_backward_matches_separate_gemms<D: Device>(open_device: DeviceFactory<D>) {
    let device = open_device();
    // The output gradient has one row per token or per routed token. With 2 tokens, some experts get no token.
    for (token_count, group_count, row_count, lora_rank, gradient_rows_per_token) in
        [(600, 1, 192, 16usize, 1), (300, 7, 1344, 11, 2), (2, 7, 64, 16, 1), (300, 7, 256, 20, 1)]
    {
        let case = format!("{group_count} x {row_count} x {lora_rank}");
        let top_k = group_count.min(2);
        let padded_rank = lora_rank.next_multiple_of(LORA_RANK_ALIGNMENT);
        let routing = create_random_routing(&device, token_count, group_count, top_k);
        let routing = (group_count > 1).then_some(&routing);
        let shape = MatrixShape { group_count, row_count, column_count: padded_rank, part_count: 1 };
        let lora_b = create_random_matrix(&device, shape, WeightFormat::Bf16).0;
        let output_gradient = &upload_random(&device, 1, token_count * gradient_rows_per_token, row_count);
        let input = &upload_random(&device, 2, token_count * top_k, padded_rank);
        let scales = device.upload(&RngKey::new(3).sample_uniform(padded_rank, 2.0), padded_rank).unwrap();
        let create_gemm =
            || Gemm { routing, column_scales: Some(&scales), ..Gemm::new_backward(output_gradient, &lora_b) };
        let create_weight_gemm = || WeightGradientGemm { output_gradient, input, routing, block_starts: &[] };

        let mut fused_gradient = upload_ones(&device, group_count * row_count, lora_rank);
        let mut separate_gradient = upload_ones(&device, group_count * row_count, lora_rank);
        let fused_output = device.lora_b_backward(create_gemm(), &mut fused_gradient, create_weight_gemm()).unwrap();
        let separate_output = device.run_gemm(create_gemm()).unwrap();
        device.accumulate_weight_gradient(&mut separate_gradient, create_weight_gemm()).unwrap();
        assert!(device.download(&fused_gradient).unwrap() == device.download(&separate_gradient).unwrap(), "{case}");
        // A GPU rounds its partial sums to bf16, so three roundings separate the two results.
        let error = compute_relative_error(
            &download_as_f32(&device, &fused_output),
            &download_as_f32(&device, &separate_output),
        );
        assert!(error < 0.004, "{case}");
    }
}
