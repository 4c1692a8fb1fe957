//! Measures what a step allocates by running its commands on a shape-only device, and sizes steps to fit a budget.

use std::collections::HashMap;
use std::sync::Arc;

use common::RngKey;
use model::{AdapterMode, LoraAdapter, LoraSpec, Model};
use ops::meta::MetaDevice;
use ops::{Batch, Device, Shard, TokenGradient};

use crate::adapter_id::AdapterId;
use crate::adapter_registry::AdapterEntry;
use crate::cache::{PAGE_SIZE, PageTableShape};
use crate::command::WorkerCommand;
use crate::config::EngineLimits;
use crate::error::{Error, Result};
use crate::graph_cache::DecodeLengths;
use crate::model_runner::{KvCacheResize, ModelInput};
use crate::request::SamplingParams;
use crate::sampler::SampleSpec;
use crate::training::logits::ForwardInput;
use crate::training::micro_batch::LogprobTarget;
use crate::worker::Worker;

/// The part of free memory that the engine plans to use. The rest allows for fragmentation and uneven routing.
const USABLE_PERCENT: usize = 94;

pub fn get_memory_budget(free_bytes: usize) -> usize {
    free_bytes / 100 * USABLE_PERCENT
}

/// Returns the least free memory that gives `budget_bytes`.
pub fn get_free_bytes_for_budget(budget_bytes: usize) -> usize {
    budget_bytes.div_ceil(USABLE_PERCENT).saturating_mul(100)
}

/// The size of a micro-batch.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct TrainingShape {
    pub token_count: usize,
    pub max_sequence_length: usize,
}

impl TrainingShape {
    /// Returns the largest micro-batch of `sequence_count` sequences of up to `max_sequence_length` tokens.
    pub fn from_worst_case(sequence_count: usize, max_sequence_length: usize, limits: EngineLimits) -> Self {
        let total_count = sequence_count.saturating_mul(max_sequence_length);
        Self { token_count: limits.max_batch_tokens.min(total_count).max(max_sequence_length), max_sequence_length }
    }

    /// Rounds up, the token count by at most 1/64, so that similar micro-batches share their measurements.
    fn round_to_bucket(self) -> Self {
        let token_count = self.token_count.next_multiple_of((self.token_count.next_power_of_two() / 128).max(1));
        Self { token_count, max_sequence_length: self.max_sequence_length.next_power_of_two().min(token_count) }
    }
}

/// The size of generation steps.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct SamplingShape {
    pub prefill_token_count: usize,
    pub request_count: usize,
    pub max_sequence_length: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum StepShape {
    Training { shape: TrainingShape, logits_chunk_size: usize, saved_layer_count: Option<usize> },
    Sampling(SamplingShape),
}

pub struct MemoryProfiler {
    pub(super) worker: Worker<MetaDevice>,
    measurements: HashMap<(AdapterId, StepShape), usize>,
}

impl MemoryProfiler {
    pub fn new(model: Model<MetaDevice>) -> Self {
        Self { worker: Worker::new(model), measurements: HashMap::new() }
    }

    /// Creates a profiler for a shape-only copy of `model`.
    pub fn from_model<D: Device>(model: &Model<D>) -> Result<Self> {
        let rank = Shard { index: model.rank().index, count: model.rank().config.world_size };
        Ok(Self::new(model.create_meta_twin(MetaDevice::new(D::PROFILE, rank))?))
    }

    pub fn has_adapter(&self, id: AdapterId) -> bool {
        self.worker.adapters.get(id).is_ok()
    }

    pub fn add_adapter(&mut self, id: AdapterId, specs: &[LoraSpec], mode: AdapterMode) -> Result<()> {
        let lora = LoraAdapter::from_specs(&self.worker.model, specs, mode)?;
        self.worker.adapters.insert(id, AdapterEntry::from_lora(lora));
        Ok(())
    }

    pub fn remove_adapter(&mut self, id: AdapterId) {
        if id != AdapterId::BASE {
            self.worker.adapters.remove(id);
            self.measurements.retain(|(adapter, _), _| *adapter != id);
        }
    }

    /// Returns the size of one token's keys and values, over all layers.
    pub fn get_kv_bytes_per_token(&self) -> usize {
        self.worker.model.get_cache_specs().iter().map(|spec| spec.bytes_per_token()).sum()
    }

    /// Returns the memory that generation needs beside the KV cache, at the limits of the engine.
    pub fn get_sampling_reserve(&mut self, max_sequence_length: usize, limits: EngineLimits) -> Result<usize> {
        let shape = SamplingShape {
            prefill_token_count: limits.max_batch_tokens,
            request_count: limits.get_max_decode_batch_size(),
            max_sequence_length: max_sequence_length.next_power_of_two(),
        };
        self.measure_sampling(AdapterId::BASE, shape)
    }

    /// Returns the number of KV cache pages that fit in `budget_bytes` beside the sampling reserve.
    pub fn count_fitting_pages(
        &mut self,
        max_sequence_length: usize,
        limits: EngineLimits,
        budget_bytes: usize,
    ) -> Result<usize> {
        let cache_bytes = budget_bytes.saturating_sub(self.get_sampling_reserve(max_sequence_length, limits)?);
        Ok(cache_bytes / (PAGE_SIZE * self.get_kv_bytes_per_token()))
    }

    /// Returns the least memory in which a micro-batch can be scored, or trained with every layer recomputed.
    pub fn get_min_micro_batch_bytes(
        &mut self,
        adapter: AdapterId,
        shape: TrainingShape,
        limits: EngineLimits,
        is_training: bool,
    ) -> Result<usize> {
        self.measure_micro_batch(adapter, shape.round_to_bucket(), limits, is_training.then_some(0))
    }

    /// Returns the largest number of layers that can save their activations within `budget_bytes`.
    pub fn select_saved_layer_count(
        &mut self,
        adapter: AdapterId,
        shape: TrainingShape,
        limits: EngineLimits,
        budget_bytes: usize,
    ) -> Result<usize> {
        let layer_count = self.worker.model.config().layers.len();
        let mut measure_bytes = |count| self.measure_micro_batch(adapter, shape.round_to_bucket(), limits, Some(count));
        // Micro-batches of varying size fragment the heap, so optional activations leave a further margin.
        let target_bytes = budget_bytes - budget_bytes / 16;
        let max_bytes = measure_bytes(layer_count)?;
        let mut count = layer_count;
        if max_bytes > target_bytes {
            let min_bytes = measure_bytes(0)?;
            if min_bytes > budget_bytes {
                let token_count = shape.token_count;
                return Err(Error::MicroBatchTooLarge {
                    token_count,
                    required_bytes: min_bytes,
                    free_bytes: budget_bytes,
                });
            }
            // Layers are about equally large, so interpolation lands within a layer or two.
            let layer_bytes = max_bytes.saturating_sub(min_bytes).div_ceil(layer_count).max(1);
            count = target_bytes.saturating_sub(min_bytes) / layer_bytes;
            while measure_bytes(count + 1)? <= target_bytes {
                count += 1;
            }
            while count > 0 && measure_bytes(count)? > target_bytes {
                count -= 1;
            }
        }
        Ok(limits.saved_layer_count.unwrap_or(count).min(layer_count))
    }

    /// Returns the peak of a micro-batch in which every token is a target, beyond the weights and optimizer state.
    pub(super) fn measure_micro_batch(
        &mut self,
        adapter: AdapterId,
        shape: TrainingShape,
        limits: EngineLimits,
        saved_layer_count: Option<usize>,
    ) -> Result<usize> {
        let logits_chunk_size = limits.get_logits_chunk_size();
        self.measure_step(adapter, StepShape::Training { shape, logits_chunk_size, saved_layer_count })
    }

    /// Returns the peak of a prefill step while a decode graph exists, beyond the weights and the KV cache.
    pub(super) fn measure_sampling(&mut self, adapter: AdapterId, shape: SamplingShape) -> Result<usize> {
        self.measure_step(adapter, StepShape::Sampling(shape))
    }

    fn measure_step(&mut self, adapter: AdapterId, step: StepShape) -> Result<usize> {
        if let Some(&bytes) = self.measurements.get(&(adapter, step)) {
            return Ok(bytes);
        }
        let parallel_config = self.worker.model.rank().config;
        let commands = match step {
            StepShape::Sampling(shape) => create_sampling_commands(adapter, shape, parallel_config.dp_size()),
            StepShape::Training { shape, logits_chunk_size, saved_layer_count } => {
                if saved_layer_count.is_some() {
                    self.worker.execute_command(WorkerCommand::AllocateOptimizerState(adapter))?;
                }
                let input = create_forward_input(adapter, shape, parallel_config.dp_size(), saved_layer_count);
                create_micro_batch_commands(
                    input,
                    shape.token_count.div_ceil(parallel_config.tp_size),
                    logits_chunk_size,
                )
            }
        };
        let resident_bytes = self.worker.model.device().allocated_bytes();
        self.worker.model.device().reset_peak_bytes();
        commands.into_iter().try_for_each(|command| self.worker.execute_command(command).map(drop))?;
        let bytes = self.worker.model.device().peak_bytes() - resident_bytes;
        self.measurements.insert((adapter, step), bytes);
        Ok(bytes)
    }
}

fn create_forward_input(
    adapter: AdapterId,
    shape: TrainingShape,
    dp_size: usize,
    saved_layer_count: Option<usize>,
) -> ForwardInput {
    let mut batch = Batch::default();
    vec![0; shape.token_count].chunks(shape.max_sequence_length).for_each(|tokens| batch.push_tree_node(tokens, None));
    let dp_token_counts = vec![shape.token_count; dp_size].into();
    ForwardInput { adapter, batch: Arc::new(batch), dp_token_counts, saved_layer_count }
}

/// Returns the commands of a micro-batch up to its second chunk of logits, since at most two chunks exist at once.
fn create_micro_batch_commands(input: ForwardInput, target_count: usize, chunk_size: usize) -> Vec<WorkerCommand> {
    let is_training = input.saved_layer_count.is_some();
    let targets = vec![LogprobTarget { row: 0, token: 0, temperature_bits: 0 }; target_count.min(2 * chunk_size)];
    let chunks = targets.chunks(chunk_size);
    let mut commands = vec![WorkerCommand::Forward(input)];
    commands.extend(chunks.clone().map(|chunk| WorkerCommand::ComputeLogprobs(chunk.to_vec())));
    if is_training {
        commands.extend(
            chunks.map(|chunk| WorkerCommand::BackpropagateLogits(vec![TokenGradient::default(); chunk.len()])),
        );
        commands.push(WorkerCommand::BackpropagateLayers);
    }
    commands.push(WorkerCommand::DiscardMicroBatch);
    commands
}

fn create_sampling_commands(adapter: AdapterId, shape: SamplingShape, dp_size: usize) -> Vec<WorkerCommand> {
    let SamplingShape { prefill_token_count, request_count, max_sequence_length } = shape;
    let create_step = |token_count: usize| {
        let mut batch = Batch::default();
        let mut samples = Vec::new();
        for index in 0..request_count {
            let zeros = vec![0; Shard { index, count: request_count }.get_range(token_count).len()];
            batch.push_segment(&zeros, &zeros, max_sequence_length.saturating_sub(zeros.len()), 0, 0);
            samples.push(SampleSpec::new(batch.tokens.len() as u32 - 1, &SamplingParams::default(), RngKey::new(0)));
        }
        let lengths = DecodeLengths { current: max_sequence_length, max: max_sequence_length };
        WorkerCommand::ExecuteModel(Arc::new(ModelInput {
            adapter,
            batch,
            samples,
            page_table_entries: Vec::new(),
            dp_token_counts: vec![token_count; dp_size],
            decode_lengths: (token_count == request_count).then_some(lengths),
        }))
    };
    let page_table_size =
        PageTableShape { row_count: request_count, row_length: max_sequence_length }.get_entry_count();
    vec![
        WorkerCommand::ResizeKvCache(KvCacheResize { slot_count: 1, preserved_slot_count: 0, page_table_size }),
        create_step(request_count),
        create_step(prefill_token_count.max(request_count)),
        WorkerCommand::ReleaseKvCache,
    ]
}
