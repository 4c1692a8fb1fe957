//! Token sampling and log-probabilities.

use common::RngKey;
use ops::{Device, Logits, SamplingRow, TokenGradient};

use crate::support::{DeviceFactory, test_on_every_device};

test_on_every_device!(samples_follow_truncated_distribution, per_row_parameters_match_unbatched_results);

const VOCAB_SIZE: usize = 5003;
const PADDED_VOCAB_SIZE: usize = 5056;

/// Returns logits with a few likely tokens. The padding columns are larger than every logit.
fn create_logit_row() -> Vec<f32> {
    let uniform = RngKey::new(6).sample_uniform(PADDED_VOCAB_SIZE, 1.0);
    let mut row: Vec<f32> = uniform.into_iter().map(|value| 9.0 * value.powi(301)).collect();
    row[VOCAB_SIZE - 1] = 8.5;
    row[VOCAB_SIZE..].fill(100.0);
    row
}

/// Evenly spaced random bits select each token in proportion to its probability, to within one sample.
fn samples_follow_truncated_distribution<D: Device>(open_device: DeviceFactory<D>) {
    const SAMPLE_COUNT: usize = 512;
    const SCALE: f32 = 1.7;
    let device = open_device();
    let row = create_logit_row();
    let logits = Logits {
        values: &device.upload(&row.repeat(SAMPLE_COUNT), PADDED_VOCAB_SIZE).unwrap(),
        vocab_size: VOCAB_SIZE,
        scales: &device.upload(&[SCALE; SAMPLE_COUNT], 1).unwrap(),
    };
    let sample_tokens = |top_k, top_p| {
        let create_row = |index: u64| SamplingRow { random_bits: (2 * index + 1) << 54, top_k, top_p };
        let rows = device.upload(&Vec::from_iter((0..SAMPLE_COUNT as u64).map(create_row)), 1).unwrap();
        device.download(&device.sample_tokens(&logits, &rows).unwrap()).unwrap()
    };

    let mut ranked_tokens: Vec<usize> = (0..VOCAB_SIZE).collect();
    ranked_tokens.sort_by(|&left, &right| row[right].total_cmp(&row[left]));
    let get_weight = |token: &usize| f64::from(row[*token] * SCALE).exp();
    let sum_weights = |tokens: &[usize]| tokens.iter().map(get_weight).sum::<f64>();
    assert_eq!(sample_tokens(1, 1.0), [ranked_tokens[0] as u32; SAMPLE_COUNT]);
    for (top_k, top_p) in [(u32::MAX, 1.0), (3, 1.0), (u32::MAX, 0.8), (4, 0.6), (u32::MAX, 1e-9)] {
        let topk_tokens = &ranked_tokens[..VOCAB_SIZE.min(top_k as usize)];
        let min_weight = f64::from(top_p) * sum_weights(topk_tokens);
        let nucleus_size = (1..topk_tokens.len()).find(|&count| sum_weights(&topk_tokens[..count]) >= min_weight);
        let nucleus = &topk_tokens[..nucleus_size.unwrap_or(topk_tokens.len())];
        let nucleus_weight = sum_weights(nucleus);
        let samples = sample_tokens(top_k, top_p);
        assert!(samples.iter().all(|&token| nucleus.contains(&(token as usize))));
        for token in nucleus {
            let actual_count = samples.iter().filter(|&&sample| sample as usize == *token).count();
            let expected_count = get_weight(token) / nucleus_weight * SAMPLE_COUNT as f64;
            assert!((actual_count as f64 - expected_count).abs() <= 1.0, "top_k {top_k}, top_p {top_p}: token {token}");
        }
    }

    let total_weight = sum_weights(&ranked_tokens);
    let probabilities = ranked_tokens.iter().map(|token| get_weight(token) / total_weight);
    let entropy: f64 = probabilities.map(|probability| -probability * probability.ln()).sum();
    let target_ids = device.upload(&[7; SAMPLE_COUNT], 1).unwrap();
    let score = device.download(&device.compute_logprobs(&logits, &target_ids).unwrap()).unwrap()[0];
    assert!((f64::from(score.logprob) - (get_weight(&7) / total_weight).ln()).abs() < 1e-5);
    assert!((f64::from(score.entropy) - entropy).abs() < 1e-5);
}

fn per_row_parameters_match_unbatched_results<D: Device>(open_device: DeviceFactory<D>) {
    const ROW_COUNT: usize = 30;
    let device = open_device();
    let row = create_logit_row();
    let scales: Vec<f32> = (0..ROW_COUNT).map(|index| [1.0, 0.4, 1.7][index % 3]).collect();
    let create_row = |index: usize| {
        let (top_k, top_p) = [(1, 1.0), (u32::MAX, 1.0), (3, 1.0), (u32::MAX, 0.8), (40, 0.6)][index % 5];
        SamplingRow { random_bits: RngKey::new(index as u64).random_bits(), top_k, top_p }
    };
    let sampling_rows: Vec<_> = (0..ROW_COUNT).map(create_row).collect();
    let run_batch = |scales: &[f32], sampling_rows: &[SamplingRow]| -> Vec<_> {
        let logits = Logits {
            values: &device.upload(&row.repeat(scales.len()), PADDED_VOCAB_SIZE).unwrap(),
            vocab_size: VOCAB_SIZE,
            scales: &device.upload(scales, 1).unwrap(),
        };
        let tokens = device.sample_tokens(&logits, &device.upload(sampling_rows, 1).unwrap()).unwrap();
        let scores = device.compute_logprobs(&logits, &tokens).unwrap();
        let token_gradients =
            device.upload(&vec![TokenGradient { logprob: 1.0, entropy: 0.25 }; scales.len()], 1).unwrap();
        let gradient = device.compute_logprobs_backward(&token_gradients, &logits, &tokens, &scores).unwrap();
        let gradient = device.download(&gradient).unwrap();
        let outputs = device.download(&tokens).unwrap().into_iter().zip(device.download(&scores).unwrap());
        outputs.zip(gradient.chunks(PADDED_VOCAB_SIZE).map(<[_]>::to_vec)).collect()
    };
    for (index, batched) in run_batch(&scales, &sampling_rows).into_iter().enumerate() {
        assert!(run_batch(&scales[index..=index], &sampling_rows[index..=index]) == [batched], "row {index}");
    }
}
