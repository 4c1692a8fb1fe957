//! Lazy compilation, graph capture and profiling on a GPU.

use halfbyte_cuda::Cuda;
use ops::prelude::*;
use ops::{Logits, SamplingRow, Tensor};

const VOCAB_SIZE: usize = 1000;

/// Returns one row of logits whose two largest values are at `best_token` and `best_token + 1`.
fn create_logits(best_token: usize) -> Vec<f32> {
    let mut logits = vec![0.0; VOCAB_SIZE];
    logits[best_token] = 2.0;
    logits[best_token + 1] = 1.0;
    logits
}

fn sample_rows(
    device: &Cuda,
    values: &Tensor<Cuda, f32>,
    scales: &Tensor<Cuda, f32>,
    sampling_rows: &Tensor<Cuda, SamplingRow>,
) -> ops::Result<Tensor<Cuda, u32>> {
    device.sample_tokens(&Logits { values, vocab_size: VOCAB_SIZE, scales }, sampling_rows)
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_kernel_first_launched_during_capture_is_replayed_and_profiled() {
    let device = Cuda::new().unwrap();
    let mut values = device.upload(&create_logits(7), VOCAB_SIZE).unwrap();
    let scales = device.upload(&[1.0], 1).unwrap();
    let sampling_rows = device.upload(&[SamplingRow::GREEDY], 1).unwrap();
    device.start_profile().unwrap();
    let (graph, token_ids) = device.capture_graph(|| sample_rows(&device, &values, &scales, &sampling_rows)).unwrap();
    for best_token in [7, 500] {
        device.write_tensor(&mut values, &create_logits(best_token)).unwrap();
        device.replay_graph(&graph).unwrap();
        assert_eq!(device.download(&token_ids).unwrap(), [best_token as u32]);
    }
    let profile = device.finish_profile().unwrap();
    assert_eq!(profile["sample_tokens in 1 blocks"].launch_count, 2);
    assert_eq!(profile["host"].launch_count, 2);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_each_row_uses_its_sampling_parameters() {
    let device = Cuda::new().unwrap();
    // These random bits select the last token whose weight is not zero.
    let unrestricted = SamplingRow { random_bits: u64::MAX, top_k: u32::MAX, top_p: 1.0 };
    let sampling_rows = [
        unrestricted,
        SamplingRow::GREEDY,
        SamplingRow { top_k: 2, ..unrestricted },
        SamplingRow { top_p: 0.001, ..unrestricted },
        unrestricted,
    ];
    let values = device.upload(&create_logits(7).repeat(sampling_rows.len()), VOCAB_SIZE).unwrap();
    let scales = device.upload(&[1.0, 1.0, 1.0, 1.0, 100.0], 1).unwrap();
    let token_ids = sample_rows(&device, &values, &scales, &device.upload(&sampling_rows, 1).unwrap()).unwrap();
    assert_eq!(device.download(&token_ids).unwrap(), [VOCAB_SIZE as u32 - 1, 7, 8, 7, 7]);
}
