//! Multi-head latent attention, and the norms and RoPE that precede it.

use common::RngKey;
use ops::{AttentionLayout, Device, LatentNorms, MlaConfig, MlaInputs, MlaRope, NopeRopePair, QK_ROPE_HEAD_DIM};

use crate::batches::PagedBatch;
use crate::fixtures::{
    download_as_f32, download_concatenated, is_gpu, sample_bf16, select_rows, upload_norm, upload_random,
};
use crate::reference::{
    add_scaled, apply_mla_rope, apply_rms_norm, assert_rows_close, compute_dot, compute_inverse_rms,
    compute_key_coefficients, create_mla_frequencies, create_norm_weight,
};
use crate::support::{DeviceFactory, convert_to_f32, test_on_every_device};

test_on_every_device!(mla_matches_float64, mla_norms_and_rope_match_float64);

pub fn create_mla_config(head_count: usize, kv_lora_rank: usize) -> MlaConfig {
    let softmax_scale = 4.0 / kv_lora_rank as f32;
    MlaConfig { head_count, q_lora_rank: 192, kv_lora_rank, qk_nope_head_dim: 128, v_head_dim: 64, softmax_scale }
}

/// Returns up to `top_k` random causal slots of `token`, in ascending order.
fn sample_selected_slots(paged: &PagedBatch, token: usize, top_k: usize) -> Vec<u32> {
    let mut slots = paged.get_causal_slots(token).to_vec();
    slots.sort_by_key(|&slot| RngKey::new(token as u64).fold_in(slot.into()).random_bits());
    slots.truncate(top_k);
    slots.sort_unstable();
    slots
}

fn mla_matches_float64<D: Device>(open_device: DeviceFactory<D>) {
    let device = open_device();
    // On a GPU, the last case has more tokens than one chunk of the backward pass.
    let cases = [(3, 64, 70, 1), (5, 512, 7, 1), (64, 512, 200, 1), (2, 512, 130, 4)];
    for (head_count, kv_lora_rank, top_k, tree_scale) in cases.into_iter().take(if is_gpu::<D>() { 4 } else { 2 }) {
        println!("{head_count} heads, kv_lora_rank {kv_lora_rank}");
        let paged = PagedBatch::from_default_tree(tree_scale);
        assert_mla_matches_float64(&device, create_mla_config(head_count, kv_lora_rank), top_k, &paged);
    }
}

fn assert_mla_matches_float64<D: Device>(device: &D, config: MlaConfig, top_k: usize, paged: &PagedBatch) {
    let MlaConfig { head_count, kv_lora_rank, .. } = config;
    let token_count = paged.token_count();
    let key_width = config.key_width();
    let slot_width = key_width + 128;
    let nope_values = sample_bf16(1, token_count * head_count * kv_lora_rank);
    let rope_values = sample_bf16(2, token_count * head_count * QK_ROPE_HEAD_DIM);
    let gradient_values = sample_bf16(3, token_count * head_count * kv_lora_rank);
    let kv_values = sample_bf16(4, token_count * slot_width);
    let selected_slots: Vec<_> = (0..token_count).map(|token| sample_selected_slots(paged, token, top_k)).collect();
    let padded_slots: Vec<_> = selected_slots
        .iter()
        .flat_map(|slots| (0..top_k).map(|index| slots.get(index).copied().unwrap_or(0)))
        .collect();
    let kv_cache = &device.upload(&kv_values, slot_width).unwrap();
    let run_mla = |paged: &PagedBatch, rows: &[u32]| {
        let upload_heads =
            |values, width| device.upload(&select_rows(values, head_count * width, rows), width).unwrap();
        let queries = &NopeRopePair {
            nope: upload_heads(&nope_values, kv_lora_rank),
            rope: upload_heads(&rope_values, QK_ROPE_HEAD_DIM),
        };
        let topk_keys = &device.upload(&select_rows(&padded_slots, top_k, rows), top_k).unwrap();
        let metadata = &device.upload_batch(&paged.batch, AttentionLayout::Mla, 0).unwrap();
        let create_inputs = || MlaInputs { config, queries, kv_cache, topk_keys, metadata };
        let forward_output = device.mla_forward(create_inputs()).unwrap();
        let gradients = (rows.len() == token_count).then(|| {
            device
                .mla_backward(&upload_heads(&gradient_values, kv_lora_rank), &forward_output, create_inputs())
                .unwrap()
        });
        (download_as_f32(device, &forward_output.output), gradients)
    };
    let (output, gradients) = run_mla(paged, &paged.list_all_rows());
    let gradients = gradients.unwrap();
    let decode_rows = [0, 63, 64, 139, 289, 292];
    let decode_output = run_mla(&paged.create_decode_step(&decode_rows), &decode_rows).0;
    assert!(decode_output == select_rows(&output, head_count * kv_lora_rank, &decode_rows));

    let kv_values = convert_to_f32(&kv_values);
    let get_key = |slot: u32| &kv_values[slot as usize * slot_width..][..key_width];
    let mut expected_output = vec![0.0; output.len()];
    let mut expected_query_gradient = vec![0.0; token_count * head_count * key_width];
    let mut expected_key_gradient = vec![0.0; token_count * key_width];
    for row in 0..token_count * head_count {
        let nope_part = &nope_values[row * kv_lora_rank..][..kv_lora_rank];
        let query = convert_to_f32(&[nope_part, &rope_values[row * QK_ROPE_HEAD_DIM..][..QK_ROPE_HEAD_DIM]].concat());
        let output_gradient = convert_to_f32(&gradient_values[row * kv_lora_rank..][..kv_lora_rank]);
        let slots = &selected_slots[row / head_count];
        let compute_dots = |values| Vec::from_iter(slots.iter().map(|&slot| compute_dot(values, get_key(slot))));
        let keys =
            compute_key_coefficients(&compute_dots(&query), &compute_dots(&output_gradient), config.softmax_scale);
        for (&slot, key) in slots.iter().zip(keys) {
            add_scaled(&mut expected_output[row * kv_lora_rank..][..kv_lora_rank], key.probability, get_key(slot));
            add_scaled(&mut expected_query_gradient[row * key_width..], key.score_gradient, get_key(slot));
            add_scaled(&mut expected_key_gradient[slot as usize * key_width..], key.score_gradient, &query);
            add_scaled(&mut expected_key_gradient[slot as usize * key_width..], key.probability, &output_gradient);
        }
    }
    let download_pair = |pair: &NopeRopePair<D>| download_concatenated(device, &[&pair.nope, &pair.rope]);
    assert_rows_close(&output, &expected_output, head_count * kv_lora_rank, 0.004);
    assert_rows_close(&download_pair(&gradients.queries), &expected_query_gradient, head_count * key_width, 0.01);
    assert_rows_close(&download_pair(&gradients.keys), &expected_key_gradient, key_width, 0.01);
}

/// Converts `gradient` from the gradient of the output of [`apply_rms_norm`] to that of `input`.
fn backpropagate_rms_norm(gradient: &mut [f32], input: &[f32]) {
    gradient.iter_mut().zip(create_norm_weight(input.len())).for_each(|(gradient, weight)| *gradient *= weight);
    let inverse_rms = compute_inverse_rms(input);
    let mean_dot = compute_dot(input, gradient) as f32 / input.len() as f32;
    for (gradient, value) in gradient.iter_mut().zip(input) {
        *gradient = inverse_rms * (*gradient - value * mean_dot * inverse_rms.powi(2));
    }
}

fn mla_norms_and_rope_match_float64<D: Device>(open_device: DeviceFactory<D>) {
    let device = &open_device();
    let batch = PagedBatch::from_default_tree(1).batch;
    let token_count = batch.tokens.len();
    let metadata = &device.upload_batch(&batch, AttentionLayout::Mla, 0).unwrap();
    for config in [create_mla_config(3, 64), MlaConfig { q_lora_rank: 2112, ..create_mla_config(64, 512) }] {
        let width = config.q_lora_rank + config.key_width();
        let rope_column = width - QK_ROPE_HEAD_DIM;
        let head_dim = config.qk_nope_head_dim + QK_ROPE_HEAD_DIM;
        let inverse_frequencies = device.upload(&create_mla_frequencies(), QK_ROPE_HEAD_DIM / 2).unwrap();
        let rope = &MlaRope { config, inverse_frequencies };
        let query_norm = upload_norm(device, config.q_lora_rank);
        let kv_norm = upload_norm(device, config.kv_lora_rank);
        let get_norms = || LatentNorms { query: &query_norm, kv: &kv_norm };
        let projection = upload_random(device, 1, token_count, width);
        let latent_gradient = upload_random(device, 2, token_count, config.q_lora_rank);
        let key_gradient = NopeRopePair {
            nope: upload_random(device, 3, token_count, config.kv_lora_rank),
            rope: upload_random(device, 5, token_count, QK_ROPE_HEAD_DIM),
        };
        let query_projection = upload_random(device, 4, token_count, config.head_count * head_dim);
        let mut kv_cache = device.allocate_zeros(token_count, config.key_width()).unwrap();
        let latents =
            device.split_latents_and_store_kv(&projection, get_norms(), rope, metadata, &mut kv_cache).unwrap();
        let projection_gradient = device
            .split_latents_backward(&latent_gradient, &key_gradient, &projection, get_norms(), rope, metadata)
            .unwrap();
        let queries = device.split_queries(&query_projection, rope, metadata).unwrap();
        let round_trip = device.split_queries_backward(&queries, rope, metadata).unwrap();

        let mut expected_rows = download_as_f32(device, &projection);
        let mut expected_gradient =
            download_concatenated(device, &[&latent_gradient, &key_gradient.nope, &key_gradient.rope]);
        let mut expected_queries = download_as_f32(device, &query_projection);
        for (token, position) in batch.iter_positions().enumerate() {
            let row = &mut expected_rows[token * width..][..width];
            let gradient = &mut expected_gradient[token * width..][..width];
            for latent_columns in [0..config.q_lora_rank, config.q_lora_rank..rope_column] {
                backpropagate_rms_norm(&mut gradient[latent_columns.clone()], &row[latent_columns.clone()]);
                apply_rms_norm(&mut row[latent_columns]);
            }
            apply_mla_rope(&mut row[rope_column..], position as f32);
            apply_mla_rope(&mut gradient[rope_column..], -(position as f32));
            for head in expected_queries.chunks_mut(head_dim).skip(token * config.head_count).take(config.head_count) {
                apply_mla_rope(&mut head[config.qk_nope_head_dim..], position as f32);
            }
        }
        assert_rows_close(&download_concatenated(device, &[&latents, &kv_cache]), &expected_rows, 64, 0.004);
        assert_rows_close(&download_as_f32(device, &projection_gradient), &expected_gradient, 64, 0.004);
        assert_rows_close(
            &download_concatenated(device, &[&queries.nope, &queries.rope]),
            &expected_queries,
            64,
            0.004,
        );
        assert_rows_close(
            &download_as_f32(device, &round_trip),
            &download_as_f32(device, &query_projection),
            64,
            0.008,
        );
    }
}
