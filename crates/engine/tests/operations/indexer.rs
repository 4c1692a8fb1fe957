//! The top-k key selection of the DSA indexer.

use common::RngKey;
use ops::{AttentionLayout, Device, IndexerConfig, IndexerInputs, QK_ROPE_HEAD_DIM, bf16};

use crate::batches::PagedBatch;
use crate::fixtures::{download_as_f32, is_gpu, sample_bf16, select_rows, upload_norm};
use crate::reference::{apply_mla_rope, apply_rms_norm, assert_rows_close, compute_dot, create_mla_frequencies};
use crate::support::{DeviceFactory, convert_to_f32, test_on_every_device};

test_on_every_device!(indexer_selects_highest_scores_and_breaks_ties_by_position);

const HEAD_DIM: usize = IndexerConfig::HEAD_DIM;
/// The width of a row of `keys_and_weights`, with padding.
const PROJECTION_WIDTH: usize = 192;
/// The indexer key is at the end of a KV cache row, after these columns.
const KEY_COLUMN: usize = 64;

fn indexer_selects_highest_scores_and_breaks_ties_by_position<D: Device>(open_device: DeviceFactory<D>) {
    let device = open_device();
    // On a GPU, the last case has more scores than one chunk.
    let cases = [(3, 20, 1), (32, 1030, 6), (5, 100, 40)];
    for (head_count, top_k, tree_scale) in cases.into_iter().take(if is_gpu::<D>() { 3 } else { 2 }) {
        assert_selection_matches_float64(&device, IndexerConfig { head_count, top_k }, tree_scale);
    }
}

fn assert_selection_matches_float64<D: Device>(device: &D, config: IndexerConfig, tree_scale: usize) {
    let IndexerConfig { head_count, top_k } = config;
    let paged = PagedBatch::from_default_tree(tree_scale);
    let token_count = paged.token_count();
    let query_width = head_count * HEAD_DIM;
    let queries = sample_bf16(1, token_count * query_width);
    let mut projection = RngKey::new(2).sample_uniform(token_count * PROJECTION_WIDTH, 1.0);
    // With all head weights 0, all scores tie. With a single negative weight, the highest half of the scores tie.
    let fully_tied_token = token_count - 4 * tree_scale;
    let half_tied_token = token_count - 5 * tree_scale;
    for (token, first_weight) in [(fully_tied_token, 0.0), (half_tied_token, -1.0)] {
        projection[token * PROJECTION_WIDTH + HEAD_DIM..][..head_count].fill(0.0);
        projection[token * PROJECTION_WIDTH + HEAD_DIM] = first_weight;
    }
    let bias = RngKey::new(3).sample_uniform(HEAD_DIM, 0.5);
    let page_table = device.upload(&paged.page_table, 1).unwrap();
    let mut kv_cache = device.allocate_zeros(token_count, KEY_COLUMN + HEAD_DIM).unwrap();
    let mut select_keys = |paged: &PagedBatch, rows: &[u32]| {
        let inputs = IndexerInputs {
            config,
            queries: device.upload(&select_rows(&queries, query_width, rows), query_width).unwrap(),
            keys_and_weights: &device
                .upload(&select_rows(&projection, PROJECTION_WIDTH, rows), PROJECTION_WIDTH)
                .unwrap(),
            key_norm: &upload_norm(device, HEAD_DIM),
            key_norm_bias: &device.upload(&bias, HEAD_DIM).unwrap(),
            inverse_frequencies: &device.upload(&create_mla_frequencies(), QK_ROPE_HEAD_DIM / 2).unwrap(),
        };
        let metadata = device.upload_batch(&paged.batch, AttentionLayout::Mla, 0).unwrap();
        device.download(&device.select_topk_keys(inputs, &metadata, &page_table, &mut kv_cache).unwrap()).unwrap()
    };
    let topk_keys = select_keys(&paged, &paged.list_all_rows());
    let checked_tokens = (0..token_count).step_by(token_count / 60).chain([fully_tied_token, half_tied_token]);
    let decode_rows: Vec<u32> = checked_tokens.clone().map(|token| token as u32).collect();
    let decode_keys = select_keys(&paged.create_decode_step(&decode_rows), &decode_rows);
    assert!(decode_keys == select_rows(&topk_keys, top_k, &decode_rows));

    let kv_cache = download_as_f32(device, &kv_cache);
    let get_key = |slot: u32| &kv_cache[slot as usize * (KEY_COLUMN + HEAD_DIM) + KEY_COLUMN..][..HEAD_DIM];
    for token in checked_tokens {
        let slots = paged.get_causal_slots(token);
        let position = slots.len() as f32 - 1.0;
        let (raw_key, head_weights) = projection[token * PROJECTION_WIDTH..].split_at(HEAD_DIM);
        let mean = raw_key.iter().sum::<f32>() / HEAD_DIM as f32;
        let mut expected_key: Vec<_> = raw_key.iter().map(|value| value - mean).collect();
        apply_rms_norm(&mut expected_key);
        expected_key.iter_mut().zip(&bias).for_each(|(value, bias)| *value += bias);
        apply_mla_rope(&mut expected_key, position);
        assert_rows_close(get_key(token as u32), &expected_key, HEAD_DIM, 0.004);

        let mut heads = convert_to_f32(&queries[token * query_width..][..query_width]);
        heads.chunks_mut(HEAD_DIM).for_each(|head| apply_mla_rope(head, position));
        heads.iter_mut().for_each(|value| *value = bf16::from_f32(*value).to_f32());
        let compute_score = |slot: u32| -> f64 {
            let score_head = |(head, &weight)| f64::from(weight) * compute_dot(head, get_key(slot)).max(0.0);
            // Adding 0 makes -0 equal to 0.
            heads.chunks(HEAD_DIM).zip(head_weights).map(score_head).sum::<f64>() + 0.0
        };
        let mut scored_slots: Vec<_> = slots.iter().map(|&slot| (compute_score(slot), slot)).collect();
        scored_slots.sort_by(|(left, _), (right, _)| right.total_cmp(left));
        let mut expected: Vec<_> = scored_slots.into_iter().take(top_k).map(|(_, slot)| slot).collect();
        expected.sort_unstable();
        assert_eq!(topk_keys[token * top_k..][..expected.len()], expected);
    }
}
