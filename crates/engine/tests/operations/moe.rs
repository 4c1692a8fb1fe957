//! Routers, and the dispatch and combine steps of expert parallelism.

use common::RngKey;
use ops::{Device, Gemm, MatrixShape, RouterConfig, SigmoidScoring, WeightFormat};

use crate::fixtures::{create_random_matrix, create_random_routing, download_as_f32, upload_random};
use crate::reference::{assert_rows_close, sum_rows};
use crate::support::{DeviceFactory, compute_relative_error, test_on_every_device};

test_on_every_device!(
    router_ties_go_to_lowest_index,
    routed_tokens_are_sorted_by_expert,
    sigmoid_routing_matches_float64,
    local_routing_computes_rows_of_local_experts,
);

fn router_ties_go_to_lowest_index<D: Device>(open_device: DeviceFactory<D>) {
    let device = open_device();
    let mut logits = vec![-1.0; 2 * 128];
    // Column 127 is padding.
    for (column, logit) in [(99, 2.0), (35, 0.0), (3, -0.0), (4, 0.0), (127, 9.0)] {
        logits[column] = logit;
    }
    let config = RouterConfig { expert_count: 100, top_k: 3, renormalize: false };
    let routing = device.route_by_softmax(&device.upload(&logits, 128).unwrap(), config).unwrap();
    assert_eq!(device.download(&routing.topk_ids).unwrap(), [99, 3, 4, 0, 1, 2]);
    assert_eq!(device.download(&routing.sorted_token_ids).unwrap(), [3, 4, 5, 1, 2, 0]);
    let denominator = 2f32.exp() + 3.0 + 96.0 / 1f32.exp();
    let expected = [2f32.exp() / denominator, 1.0 / denominator, 1.0 / denominator, 0.01, 0.01, 0.01];
    assert!(compute_relative_error(&device.download(&routing.topk_weights).unwrap(), &expected) < 1e-5);
}

fn routed_tokens_are_sorted_by_expert<D: Device>(open_device: DeviceFactory<D>) {
    let device = open_device();
    for (token_count, expert_count, top_k) in
        [(33, 5, 3), (341, 2, 1), (1025, 1, 1), (4096, 64, 8), (11_111, 7, 3), (30_001, 3, 3)]
    {
        let logits = device.upload(&RngKey::new(3).sample_uniform(token_count * 64, 1.0), 64).unwrap();
        let routing =
            device.route_by_softmax(&logits, RouterConfig { expert_count, top_k, renormalize: true }).unwrap();
        let topk_ids = device.download(&routing.topk_ids).unwrap();
        let mut expected_ids = Vec::from_iter(0..(token_count * top_k) as u32);
        expected_ids.sort_by_key(|&index| topk_ids[index as usize]);
        assert!(device.download(&routing.sorted_token_ids).unwrap() == expected_ids, "{token_count} tokens");
        let count_before = |expert| topk_ids.iter().filter(|&&id| id < expert).count() as u32;
        let expected_offsets: Vec<_> = (0..=expert_count as u32).map(count_before).collect();
        assert_eq!(device.download(&routing.expert_offsets).unwrap(), expected_offsets);
    }
}

fn sigmoid_routing_matches_float64<D: Device>(open_device: DeviceFactory<D>) {
    const TOKEN_COUNT: usize = 40;
    const TOP_K: usize = 8;
    const LOGIT_WIDTH: usize = 256;
    let device = open_device();
    for (expert_count, renormalize) in [(250, true), (9, false)] {
        let config = RouterConfig { expert_count, top_k: TOP_K, renormalize };
        let mut logit_values = RngKey::new(1).sample_uniform(TOKEN_COUNT * LOGIT_WIDTH, 3.0);
        // As in GLM-5.2, the biases are close together and far from 0. The sigmoids of the first token are negligible
        // in comparison, so experts 2 and 5 tie.
        let mut bias: Vec<f32> =
            RngKey::new(2).sample_uniform(expert_count, 0.12).iter().map(|bias| bias + 7.0).collect();
        bias[2] = 7.125;
        bias[5] = 7.125;
        logit_values[..expert_count].fill(-30.0);
        let correction_bias = device.upload(&bias, expert_count).unwrap();
        let scoring = SigmoidScoring { correction_bias, routed_scaling_factor: 2.5 };
        let logits = device.upload(&logit_values, LOGIT_WIDTH).unwrap();
        let gradient_values = RngKey::new(3).sample_uniform(TOKEN_COUNT * TOP_K, 1.0);
        let weight_gradient = device.upload(&gradient_values, 1).unwrap();
        let routing = device.route_by_sigmoid(&logits, config, &scoring).unwrap();
        let logit_gradient =
            device.route_by_sigmoid_backward(&weight_gradient, &logits, &routing, config, &scoring).unwrap();
        let topk_ids = device.download(&routing.topk_ids).unwrap();
        let topk_weights = device.download(&routing.topk_weights).unwrap();
        assert_eq!(topk_ids[..2], [2, 5]);

        let mut expected_gradient = vec![0.0; logit_values.len()];
        for (token, logits) in logit_values.chunks(LOGIT_WIDTH).enumerate() {
            let compute_sigmoid =
                |expert: u32, delta: f64| 1.0 / (1.0 + (-f64::from(logits[expert as usize]) - delta).exp());
            let compute_score = |&expert: &u32| compute_sigmoid(expert, 0.0) + f64::from(bias[expert as usize]);
            let mut expected_ids: Vec<u32> = (0..expert_count as u32).collect();
            expected_ids.sort_by(|left, right| compute_score(right).total_cmp(&compute_score(left)));
            expected_ids.truncate(TOP_K);
            assert_eq!(topk_ids[token * TOP_K..][..TOP_K], expected_ids);
            let compute_weights = |perturbed_expert: u32, delta: f64| {
                let get_delta = |expert| if expert == perturbed_expert { delta } else { 0.0 };
                let sigmoids = expected_ids.iter().map(|&expert| compute_sigmoid(expert, get_delta(expert)));
                let denominator = if renormalize { sigmoids.clone().sum::<f64>() + 1e-20 } else { 1.0 };
                Vec::from_iter(sigmoids.map(|sigmoid| 2.5 * sigmoid / denominator))
            };
            let expected_weights = Vec::from_iter(compute_weights(0, 0.0).into_iter().map(|weight| weight as f32));
            assert!(compute_relative_error(&topk_weights[token * TOP_K..][..TOP_K], &expected_weights) < 1e-5);
            for &expert in &expected_ids {
                let compute_loss = |delta| -> f64 {
                    let terms = compute_weights(expert, delta).into_iter().zip(&gradient_values[token * TOP_K..]);
                    terms.map(|(weight, &gradient)| weight * f64::from(gradient)).sum()
                };
                let central_difference = (compute_loss(1e-4) - compute_loss(-1e-4)) / 2e-4;
                expected_gradient[token * LOGIT_WIDTH + expert as usize] = central_difference as f32;
            }
        }
        assert_rows_close(&download_as_f32(&device, &logit_gradient), &expected_gradient, LOGIT_WIDTH, 0.004);
    }
}

fn local_routing_computes_rows_of_local_experts<D: Device>(open_device: DeviceFactory<D>) {
    const EXPERT_COUNT: usize = 12;
    const TOP_K: usize = 5;
    const SIZE_N: usize = 4224;
    let device = open_device();
    let shape = MatrixShape { group_count: EXPERT_COUNT, row_count: SIZE_N, column_count: 64, part_count: 2 };
    let global_weights = create_random_matrix(&device, shape, WeightFormat::Nvfp4).0;
    // With one token, some ranks get no routed token.
    for (token_count, local_count) in [(1, 1), (1, 4), (150, 4)] {
        let routing = create_random_routing(&device, token_count, EXPERT_COUNT, TOP_K);
        let input = upload_random(&device, 1, token_count, 64);
        let topk_ids = device.download(&routing.topk_ids).unwrap();
        let topk_weights = device.download(&routing.topk_weights).unwrap();
        let global_gemm = Gemm { routing: Some(&routing), ..Gemm::new_forward(&input, &global_weights) };
        let global_output = device.download(&device.run_gemm(global_gemm).unwrap()).unwrap();
        for first_expert in (0..EXPERT_COUNT).step_by(local_count) {
            let local_experts = first_expert..first_expert + local_count;
            let local_shape = MatrixShape { group_count: local_count, ..shape };
            let mut local_weights = device.allocate_matrix(local_shape, WeightFormat::Nvfp4).unwrap();
            for (group_index, expert) in local_experts.clone().enumerate() {
                let values = device.read_matrix_group(&global_weights, expert).unwrap();
                device.write_matrix_group(&mut local_weights, group_index, &values).unwrap();
            }
            let is_local = |row: &usize| local_experts.contains(&(topk_ids[*row] as usize));
            let list_local_rows = |token| (token * TOP_K..(token + 1) * TOP_K).filter(is_local).collect();
            let expected_output = sum_rows(&global_output, SIZE_N, token_count, list_local_rows);
            let expected_weights: Vec<_> =
                (0..topk_weights.len()).map(|row| if is_local(&row) { topk_weights[row] } else { 0.0 }).collect();
            for is_packed in [false, true] {
                let case = format!("{token_count} tokens, experts {local_experts:?}, packed: {is_packed}");
                let local = device.select_local_routing(&routing, local_experts.clone(), is_packed).unwrap();
                let packed_input =
                    local.token_indices.as_ref().map(|tokens| device.gather_rows(&input, tokens).unwrap());
                let local_input = packed_input.as_ref().unwrap_or(&input);
                let gemm = Gemm { routing: Some(&local.routing), ..Gemm::new_forward(local_input, &local_weights) };
                let output =
                    device.combine_expert_outputs(&device.run_gemm(gemm).unwrap(), &local.row_indices).unwrap();
                assert!(device.download(&output).unwrap() == expected_output, "{case}");
                let weights = device.gather_routed_values(&local.routing.topk_weights, &local.row_indices).unwrap();
                assert_eq!(device.download(&weights).unwrap(), expected_weights, "{case}");
            }
        }
    }
}
