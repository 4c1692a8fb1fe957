//! Decode steps as a graph runs them: padding rows, in-place batch updates and incremental page table updates.

use common::RngKey;
use ops::{
    AttentionInputs, AttentionLayout, Batch, Device, GqaConfig, IndexerConfig, IndexerInputs, LatentNorms, MlaInputs,
    MlaRope, NopeRopePair, PageTableEntry, QK_ROPE_HEAD_DIM, Rope, Tensor, bf16,
};

use crate::fixtures::{sample_bf16, upload_norm, upload_random};
use crate::mla::create_mla_config;
use crate::reference::create_mla_frequencies;
use crate::support::{DeviceFactory, test_on_every_device};

test_on_every_device!(gqa_padding_rows_write_only_dummy_slot, mla_padding_rows_write_only_dummy_slot);

/// The position of each sequence in the first step. The last sequence crosses a KV split in the second step.
const FIRST_POSITIONS: [usize; 3] = [5, 130, 1023];
const SEQUENCE_COUNT: usize = FIRST_POSITIONS.len();
const PADDED_ROW_COUNT: usize = 8;
/// The length of each sequence's range of the page table.
const MAX_SEQUENCE_LENGTH: usize = 1100;
const DUMMY_SLOT: usize = 0;
const SLOT_COUNT: usize = 1 + SEQUENCE_COUNT * MAX_SEQUENCE_LENGTH;

/// The operands of one decode step of one layer.
struct DecodeStep<'a, D: Device> {
    row_count: usize,
    metadata: &'a D::BatchMetadata,
    page_table: &'a Tensor<D, u32>,
    kv_cache: &'a mut Tensor<D, bf16>,
}

/// Returns the page table entry of a position. The slots of the sequences are interleaved.
fn get_entry(sequence: usize, position: usize) -> PageTableEntry {
    let index = sequence * MAX_SEQUENCE_LENGTH + position;
    PageTableEntry { index: index as u32, slot: (1 + position * SEQUENCE_COUNT + sequence) as u32 }
}

fn create_batch(step_index: usize, row_count: usize) -> Batch {
    let mut batch = Batch::default();
    for row in 0..row_count {
        let sequence = row.min(SEQUENCE_COUNT - 1);
        let position = FIRST_POSITIONS[sequence] + step_index;
        let is_padding = row > sequence;
        let slot = if is_padding { DUMMY_SLOT as u32 } else { get_entry(sequence, position).slot };
        let shared_length = if is_padding { position + 1 } else { 0 };
        batch.push_segment(&[0], &[slot], position, sequence * MAX_SEQUENCE_LENGTH, shared_length);
    }
    batch
}

/// Runs two decode steps of `run_layer` with and without padding. The padding rows get other inputs than the row that
/// they repeat, so a write to that row's slot would change the results.
fn assert_padding_is_inert<D: Device>(
    device: &D,
    layout: AttentionLayout,
    slot_width: usize,
    run_layer: impl Fn(DecodeStep<D>) -> Tensor<D, bf16>,
) {
    let initial_cache = sample_bf16(9, SLOT_COUNT * slot_width);
    let run_steps = |row_count: usize| {
        let mut kv_cache = device.upload(&initial_cache, slot_width).unwrap();
        let mut page_table = device.allocate_zeros(SEQUENCE_COUNT * MAX_SEQUENCE_LENGTH, 1).unwrap();
        let mut metadata = device.upload_batch(&create_batch(0, row_count), layout, MAX_SEQUENCE_LENGTH).unwrap();
        let mut outputs = Vec::new();
        for step_index in 0..2 {
            let iter_new_entries = |sequence: usize| {
                let last_position = FIRST_POSITIONS[sequence] + step_index;
                let first_position = if step_index == 0 { 0 } else { last_position };
                (first_position..=last_position).map(move |position| get_entry(sequence, position))
            };
            let entries: Vec<_> = (0..SEQUENCE_COUNT).flat_map(iter_new_entries).collect();
            device.update_page_table(&mut page_table, &entries).unwrap();
            device.update_page_table(&mut page_table, &[]).unwrap();
            device.update_batch(&mut metadata, &create_batch(step_index, row_count)).unwrap();
            let output = run_layer(DecodeStep {
                row_count,
                metadata: &metadata,
                page_table: &page_table,
                kv_cache: &mut kv_cache,
            });
            let real_element_count = output.element_count() / row_count * SEQUENCE_COUNT;
            outputs.extend_from_slice(&device.download(&output).unwrap()[..real_element_count]);
        }
        (outputs, device.download(&kv_cache).unwrap())
    };
    let (expected_outputs, expected_cache) = run_steps(SEQUENCE_COUNT);
    let (padded_outputs, padded_cache) = run_steps(PADDED_ROW_COUNT);
    assert!(padded_outputs == expected_outputs);
    assert!(padded_cache[slot_width..] == expected_cache[slot_width..]);
    assert!(expected_cache[slot_width..] != initial_cache[slot_width..]);
    assert_eq!(expected_cache[..slot_width], initial_cache[..slot_width]);
    assert_ne!(padded_cache[..slot_width], initial_cache[..slot_width]);
}

fn gqa_padding_rows_write_only_dummy_slot<D: Device>(open_device: DeviceFactory<D>) {
    let device = &open_device();
    let config = GqaConfig { query_head_count: 6, kv_head_count: 2, head_dim: 64, softmax_scale: 0.5 };
    let inverse_frequencies = &device.upload(&create_mla_frequencies(), config.head_dim / 2).unwrap();
    assert_padding_is_inert(device, AttentionLayout::Gqa(config), config.kv_width(), |step| {
        let DecodeStep { row_count, metadata, page_table, kv_cache } = step;
        let qkv = upload_random(device, 1, row_count, config.query_width() + config.kv_width());
        let rope = Rope { config, inverse_frequencies, qk_norms: None };
        let queries = &device.apply_rope_and_store_kv(&qkv, &rope, metadata, kv_cache).unwrap();
        device.attention_forward(AttentionInputs { config, queries, kv_cache, metadata, page_table }).unwrap().output
    });
}

fn mla_padding_rows_write_only_dummy_slot<D: Device>(open_device: DeviceFactory<D>) {
    const INDEXER_DIM: usize = IndexerConfig::HEAD_DIM;
    let device = &open_device();
    let config = create_mla_config(3, 64);
    let indexer_config = IndexerConfig { head_count: 5, top_k: 100 };
    let inverse_frequencies = device.upload(&create_mla_frequencies(), QK_ROPE_HEAD_DIM / 2).unwrap();
    let rope = MlaRope { config, inverse_frequencies };
    assert_padding_is_inert(device, AttentionLayout::Mla, config.key_width() + INDEXER_DIM, |step| {
        let DecodeStep { row_count, metadata, page_table, kv_cache } = step;
        let projection = upload_random(device, 1, row_count, config.q_lora_rank + config.key_width());
        let norms = LatentNorms {
            query: &upload_norm(device, config.q_lora_rank),
            kv: &upload_norm(device, config.kv_lora_rank),
        };
        device.split_latents_and_store_kv(&projection, norms, &rope, metadata, kv_cache).unwrap();
        let indexer_inputs = IndexerInputs {
            config: indexer_config,
            queries: upload_random(device, 2, row_count, indexer_config.head_count * INDEXER_DIM),
            keys_and_weights: &device.upload(&RngKey::new(3).sample_uniform(row_count * 192, 1.0), 192).unwrap(),
            key_norm: &upload_norm(device, INDEXER_DIM),
            key_norm_bias: &device.allocate_zeros(1, INDEXER_DIM).unwrap(),
            inverse_frequencies: &rope.inverse_frequencies,
        };
        let topk_keys = &device.select_topk_keys(indexer_inputs, metadata, page_table, kv_cache).unwrap();
        let queries = &NopeRopePair {
            nope: upload_random(device, 4, row_count * config.head_count, config.kv_lora_rank),
            rope: upload_random(device, 5, row_count * config.head_count, QK_ROPE_HEAD_DIM),
        };
        device.mla_forward(MlaInputs { config, queries, kv_cache, topk_keys, metadata }).unwrap().output
    });
}
