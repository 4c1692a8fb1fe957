//! One rank's side of generation: the KV cache, the page table, and eager or graph-replayed forward passes over them.

use model::{DeviceBatch, ForwardMode, LoraAdapter, Model, ModelBatch};
use ops::{Batch, Device, PageTableEntry, Tensor, bf16};
use serde::{Deserialize, Serialize};

use crate::adapter_id::AdapterId;
use crate::cache::{DUMMY_SLOT, DUMMY_TABLE_OFFSET};
use crate::graph_cache::{DecodeLengths, DecodeShape, GraphCache, GraphKey};
use crate::request::SampledToken;
use crate::sampler::{SampleSpec, SamplerInputs, SamplerOutputs};

/// One data-parallel rank's part of a generation step.
#[derive(Serialize, Deserialize)]
pub struct ModelInput {
    pub adapter: AdapterId,
    /// It is empty on an idle rank.
    pub batch: Batch,
    pub samples: Vec<SampleSpec>,
    pub page_table_entries: Vec<PageTableEntry>,
    /// The number of rows in the batch of each data-parallel rank.
    pub dp_token_counts: Vec<usize>,
    /// Set if every row of every rank samples, so that the step can be a graph.
    pub decode_lengths: Option<DecodeLengths>,
}

/// The size of the KV cache and the page table.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct KvCacheResize {
    pub slot_count: usize,
    /// The contents of this many leading slots are kept.
    pub preserved_slot_count: usize,
    /// If this differs from the present size, the page table is replaced by zeros.
    pub page_table_size: usize,
}

/// The tensors that a forward pass reads and writes, and that graphs therefore refer to.
struct KvCache<D: Device> {
    layers: Vec<Tensor<D, bf16>>,
    page_table: Tensor<D, u32>,
}

struct DeviceInputs<D: Device> {
    batch: DeviceBatch<D>,
    /// The rows that need logits, unless all do.
    logits_indices: Option<Tensor<D, u32>>,
    /// Present on the rank that samples.
    sampler: Option<SamplerInputs<D>>,
}

struct DecodeGraph<D: Device> {
    graph: D::Graph,
    inputs: DeviceInputs<D>,
    outputs: Option<SamplerOutputs<D>>,
}

pub struct ModelRunner<D: Device> {
    kv_cache: Option<KvCache<D>>,
    graphs: GraphCache<DecodeGraph<D>>,
}

impl<D: Device> Default for ModelRunner<D> {
    fn default() -> Self {
        Self { kv_cache: None, graphs: GraphCache::default() }
    }
}

impl<D: Device> ModelRunner<D> {
    /// Allocates or grows the KV cache, one layer at a time. After an error there is no cache.
    pub fn resize_kv_cache(&mut self, model: &Model<D>, resize: KvCacheResize) -> ops::Result<()> {
        let device = model.device();
        self.graphs = GraphCache::default();
        let (old_layers, old_table) = self.kv_cache.take().map(|cache| (cache.layers, cache.page_table)).unzip();
        let page_table = match old_table.filter(|table| table.element_count() == resize.page_table_size) {
            Some(table) => table,
            None => device.allocate_zeros(resize.page_table_size, 1)?,
        };
        let mut old_layers = old_layers.into_iter().flatten();
        let resize_layer = |layer_index| match old_layers.next() {
            Some(old_layer) if old_layer.row_count() == resize.slot_count => Ok(old_layer),
            old_layer => {
                let mut layer = model.allocate_kv_cache(layer_index, resize.slot_count)?;
                let preserved = 0..resize.preserved_slot_count * layer.column_count();
                old_layer.map(|old_layer| device.copy_elements(&mut layer, 0, &old_layer, preserved)).transpose()?;
                Ok(layer)
            }
        };
        let layers = (0..model.config().layers.len()).map(resize_layer).collect::<ops::Result<_>>()?;
        self.kv_cache = Some(KvCache { layers, page_table });
        Ok(())
    }

    pub fn remove_adapter(&mut self, adapter: AdapterId) {
        self.graphs.remove_adapter(adapter);
    }

    /// Runs one step. The first tensor-parallel rank returns the sampled tokens, and the others return none.
    pub fn execute_model(
        &mut self,
        model: &Model<D>,
        adapter: &LoraAdapter<D>,
        input: &ModelInput,
    ) -> ops::Result<Vec<SampledToken>> {
        let device = model.device();
        let kv_cache = self.kv_cache.as_mut().expect("the driver has allocated the KV cache");
        device.update_page_table(&mut kv_cache.page_table, &input.page_table_entries)?;
        let is_sampling_rank = model.rank().tp_rank().index == 0;
        let download_tokens = |outputs: &Option<SamplerOutputs<D>>| match outputs {
            Some(outputs) if !input.samples.is_empty() => outputs.download_tokens(model, &input.samples),
            _ => Ok(Vec::new()),
        };

        let Some(lengths) = input.decode_lengths.filter(|_| D::PROFILE.supports_graphs) else {
            let dp_token_counts: Vec<_> = input.dp_token_counts.iter().map(|&count| count.max(1)).collect();
            let rows: Vec<_> = input.samples.iter().map(|sample| sample.row).collect();
            let has_sampler = is_sampling_rank && !rows.is_empty();
            let inputs = DeviceInputs {
                batch: model.upload_batch(&pad_batch(&input.batch, 1), 0)?,
                logits_indices: Some(device.upload(if rows.is_empty() { &[0] } else { &rows[..] }, 1)?),
                sampler: has_sampler.then(|| SamplerInputs::new(model, &input.samples, rows.len())).transpose()?,
            };
            return download_tokens(&run_forward(model, adapter, kv_cache, &inputs, &dp_token_counts)?);
        };

        let dp_index = model.rank().dp_rank().index;
        let capture_graph = |key: &GraphKey| -> ops::Result<_> {
            let row_count = key.dp_batch_sizes[dp_index];
            let inputs = DeviceInputs {
                batch: model.upload_batch(&pad_batch(&input.batch, row_count), key.max_sequence_length)?,
                logits_indices: None,
                sampler: is_sampling_rank.then(|| SamplerInputs::new(model, &input.samples, row_count)).transpose()?,
            };
            let (graph, outputs) =
                device.capture_graph(|| run_forward(model, adapter, kv_cache, &inputs, &key.dp_batch_sizes))?;
            Ok(DecodeGraph { graph, inputs, outputs })
        };
        let shape = DecodeShape { adapter: input.adapter, dp_batch_sizes: &input.dp_token_counts, lengths };
        let (key, DecodeGraph { graph, inputs, outputs }) = self.graphs.get_or_capture(&shape, capture_graph)?;
        model.update_batch(&mut inputs.batch, &pad_batch(&input.batch, key.dp_batch_sizes[dp_index]))?;
        inputs.sampler.iter_mut().try_for_each(|sampler| sampler.update_samples(model, &input.samples))?;
        device.replay_graph(graph)?;
        download_tokens(outputs)
    }
}

fn run_forward<D: Device>(
    model: &Model<D>,
    adapter: &LoraAdapter<D>,
    kv_cache: &mut KvCache<D>,
    inputs: &DeviceInputs<D>,
    dp_token_counts: &[usize],
) -> ops::Result<Option<SamplerOutputs<D>>> {
    let batch = ModelBatch { metadata: &inputs.batch, page_table: &kv_cache.page_table, dp_token_counts };
    let mode = ForwardMode::Sample { kv_caches: &mut kv_cache.layers, logits_indices: inputs.logits_indices.as_ref() };
    let output = model.forward(adapter, batch, mode)?;
    let Some(sampler) = &inputs.sampler else { return Ok(None) };
    let logits = model.compute_logits(&output.hidden_states)?;
    drop(output);
    sampler.sample_tokens(model, logits).map(Some)
}

/// Pads `batch` to at least `row_count` rows, which write the dummy slot.
///
/// A padding row reads what the last row reads, so it is routed to no further experts. An idle rank has no last row,
/// but its experts still serve the other ranks' tokens, so it runs one token that attends to the dummy slot.
fn pad_batch(batch: &Batch, row_count: usize) -> Batch {
    let mut padded = batch.clone();
    if batch.tokens.is_empty() {
        padded.push_segment(&[0], &[DUMMY_SLOT], 0, DUMMY_TABLE_OFFSET, 0);
    }
    let token = padded.tokens[padded.tokens.len() - 1];
    let last = padded.segments[padded.segments.len() - 1].clone();
    for _ in padded.tokens.len()..row_count {
        padded.push_segment(
            &[token],
            &[DUMMY_SLOT],
            last.sequence_length() - 1,
            last.table_offset,
            last.sequence_length(),
        );
    }
    padded
}
