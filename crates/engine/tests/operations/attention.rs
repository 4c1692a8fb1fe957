//! Grouped-query attention.

use ops::{AttentionInputs, AttentionLayout, Device, GqaConfig};

use crate::batches::PagedBatch;
use crate::fixtures::{download_as_f32, sample_bf16, select_rows};
use crate::reference::{add_scaled, compute_dot, compute_key_coefficients};
use crate::support::{DeviceFactory, compute_relative_error, convert_to_f32, test_on_every_device};

test_on_every_device!(tree_attention_matches_float64, long_context_decode_matches_prefill);

fn list_configs(softmax_scale: f32) -> [GqaConfig; 2] {
    [
        GqaConfig { query_head_count: 8, kv_head_count: 1, head_dim: 128, softmax_scale },
        GqaConfig { query_head_count: 6, kv_head_count: 2, head_dim: 64, softmax_scale },
    ]
}

struct ReferenceOutput {
    output: Vec<f32>,
    /// The query gradient of row `r` and the key and value gradients of slot `r`, concatenated.
    qkv_gradient: Vec<f32>,
}

fn compute_reference(
    paged: &PagedBatch,
    config: GqaConfig,
    queries: &[f32],
    kv_cache: &[f32],
    output_gradient: &[f32],
) -> ReferenceOutput {
    let head_dim = config.head_dim;
    let qkv_width = config.query_width() + config.kv_width();
    let mut output = vec![0.0; queries.len()];
    let mut qkv_gradient = vec![0.0; kv_cache.len() / config.kv_width() * qkv_width];
    for token in 0..paged.token_count() {
        let slots = paged.get_causal_slots(token);
        for head in 0..config.query_head_count {
            let head_offset = token * config.query_width() + head * head_dim;
            let query = &queries[head_offset..][..head_dim];
            let head_gradient = &output_gradient[head_offset..][..head_dim];
            let key_column = head / config.group_size() * head_dim;
            let value_column = config.kv_width() / 2 + key_column;
            let get_cached =
                |slot: u32, column: usize| &kv_cache[slot as usize * config.kv_width() + column..][..head_dim];
            let compute_dots = |values, column| -> Vec<_> {
                slots.iter().map(|&slot| compute_dot(values, get_cached(slot, column))).collect()
            };
            let scores = compute_dots(query, key_column);
            let keys =
                compute_key_coefficients(&scores, &compute_dots(head_gradient, value_column), config.softmax_scale);
            for (&slot, key) in slots.iter().zip(keys) {
                let query_offset = token * qkv_width + head * head_dim;
                let kv_offset = slot as usize * qkv_width + config.query_width();
                add_scaled(&mut output[head_offset..], key.probability, get_cached(slot, value_column));
                add_scaled(&mut qkv_gradient[query_offset..], key.score_gradient, get_cached(slot, key_column));
                add_scaled(&mut qkv_gradient[kv_offset + key_column..], key.score_gradient, query);
                add_scaled(&mut qkv_gradient[kv_offset + value_column..], key.probability, head_gradient);
            }
        }
    }
    ReferenceOutput { output, qkv_gradient }
}

fn tree_attention_matches_float64<D: Device>(open_device: DeviceFactory<D>) {
    let device = open_device();
    let paged = PagedBatch::from_default_tree(1);
    let page_table = &device.upload(&paged.page_table, 1).unwrap();
    for config in list_configs(0.5) {
        let upload_operand = |seed, width| {
            let values = sample_bf16(seed, paged.token_count() * width);
            (device.upload(&values, width).unwrap(), convert_to_f32(&values))
        };
        let (queries, query_values) = &upload_operand(1, config.query_width());
        let (kv_cache, kv_values) = &upload_operand(2, config.kv_width());
        let (output_gradient, gradient_values) = &upload_operand(3, config.query_width());
        let metadata = &device.upload_batch(&paged.batch, AttentionLayout::Gqa(config), 0).unwrap();
        let create_inputs = || AttentionInputs { config, queries, kv_cache, metadata, page_table };
        let forward_output = device.attention_forward(create_inputs()).unwrap();
        let qkv_gradient = device.attention_backward(output_gradient, &forward_output, create_inputs()).unwrap();

        let expected = compute_reference(&paged, config, query_values, kv_values, gradient_values);
        assert!(compute_relative_error(&download_as_f32(&device, &forward_output.output), &expected.output) < 0.004);
        let width = qkv_gradient.column_count();
        let actual = download_as_f32(&device, &qkv_gradient);
        for (token, (actual, expected)) in actual.chunks(width).zip(expected.qkv_gradient.chunks(width)).enumerate() {
            assert!(compute_relative_error(actual, expected) < 0.01, "head_dim {}, token {token}", config.head_dim);
        }
    }
}

fn long_context_decode_matches_prefill<D: Device>(open_device: DeviceFactory<D>) {
    let device = open_device();
    // The tree branches before and after position 1024, where a GPU starts a new KV split.
    let prefill = PagedBatch::from_tree(&[(1010, None), (190, Some(0)), (930, Some(1)), (170, Some(1)), (50, Some(0))]);
    let rows: Vec<u32> =
        [0, 63, 64, 1022, 1023, 1024, 2047, 2048, 2313, 2314].into_iter().chain((900..2350).step_by(41)).collect();
    let decode = prefill.create_decode_step(&rows);
    let page_table = &device.upload(&prefill.page_table, 1).unwrap();
    for config in list_configs(1.0) {
        let width = config.query_width();
        let query_values = sample_bf16(1, prefill.token_count() * width);
        let kv_values = sample_bf16(2, prefill.token_count() * config.kv_width());
        let queries = device.upload(&query_values, width).unwrap();
        let kv_cache = &device.upload(&kv_values, config.kv_width()).unwrap();
        let row_indices = device.upload(&rows, 1).unwrap();
        let run_attention = |queries, paged: &PagedBatch| {
            let metadata = &device.upload_batch(&paged.batch, AttentionLayout::Gqa(config), 0).unwrap();
            device
                .attention_forward(AttentionInputs { config, queries, kv_cache, metadata, page_table })
                .unwrap()
                .output
        };
        let prefill_rows = device.gather_rows(&run_attention(&queries, &prefill), &row_indices).unwrap();
        let prefill_output = device.download(&prefill_rows).unwrap();
        let decode_queries = device.gather_rows(&queries, &row_indices).unwrap();
        assert!(device.download(&run_attention(&decode_queries, &decode)).unwrap() == prefill_output);

        let query_values = convert_to_f32(&select_rows(&query_values, width, &rows));
        let expected = compute_reference(&decode, config, &query_values, &convert_to_f32(&kv_values), &query_values);
        for (row, (actual, expected)) in prefill_output.chunks(width).zip(expected.output.chunks(width)).enumerate() {
            let error = compute_relative_error(&convert_to_f32(actual), expected);
            assert!(error < 0.004, "head_dim {}, row {row}", config.head_dim);
        }
    }
}
