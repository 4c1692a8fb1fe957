//! The memory that a run will take on each device, from the model's config alone.

use checkpoint::peft::AdapterMetadata;
use distributed::ParallelConfig;
use model::{AdapterMode, BackwardMode, LoraSpec, Model, ModelConfig, ShapeOnlyWeights};
use ops::meta::MetaDevice;
use ops::{DeviceProfile, Shard};
use serde::Serialize;

use super::profiler::{MemoryProfiler, SamplingShape, TrainingShape, get_free_bytes_for_budget, get_memory_budget};
use super::workload::Workload;
use crate::adapter_id::AdapterId;
use crate::adapter_registry::AdapterEntry;
use crate::cache::{PAGE_SIZE, get_slot_count};
use crate::command::WorkerCommand;
use crate::config::EngineLimits;
use crate::error::Result;

const POLICY: AdapterId = AdapterId(1);
const REFERENCE: AdapterId = AdapterId(2);

/// The run that a [`MemoryPlan`] is computed for.
#[derive(Clone, Debug)]
pub struct MemoryPlanRequest {
    /// The model.
    pub model_config: ModelConfig,
    /// Which of its weights are stored in NVFP4.
    pub weights: ShapeOnlyWeights,
    /// How weights and activations are quantized on loading.
    pub metadata: AdapterMetadata,
    /// How the model is sharded.
    pub parallel_config: ParallelConfig,
    /// Set for full-weight training.
    pub backward_mode: Option<BackwardMode>,
    /// The shape of the adapter; empty in full-weight training.
    pub lora_specs: Vec<LoraSpec>,
    /// Whether a frozen copy of the initial policy is kept, for a KL term.
    pub holds_reference: bool,
    /// The sequences of a step.
    pub workload: Workload,
    /// The engine's limits.
    pub limits: EngineLimits,
    /// The device type.
    pub device_profile: DeviceProfile,
    /// The free memory of each device before loading.
    pub free_bytes: usize,
}

/// The bytes on each device. The KV cache is freed before training, so it and the activations share their memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct MemoryPlan {
    /// The model's matrices.
    pub weights_bytes: usize,
    /// The adapter's bf16 weights.
    pub adapter_bytes: usize,
    /// The gradients of all trainable parameters.
    pub gradients_bytes: usize,
    /// The master weights and both moments.
    pub optimizer_bytes: usize,
    /// The reference policy of a KL term.
    pub reference_bytes: usize,
    /// The KV cache; if the run does not fit, that of one sequence.
    pub kv_cache_bytes: usize,
    /// What generation needs beside the KV cache.
    pub sampling_bytes: usize,
    /// The peak of a micro-batch; if the run does not fit, the free memory that the engine requires after loading.
    pub activations_bytes: usize,
    /// The overall peak; if the run does not fit, `min_free_bytes`.
    pub total_bytes: usize,
    /// The least free memory with which the engine starts the run.
    #[serde(rename = "least_bytes")]
    pub min_free_bytes: usize,
    /// The free memory before loading.
    pub free_bytes: usize,
    /// Whether `free_bytes` is at least `min_free_bytes`.
    pub fits: bool,
    /// The number of trainable parameters on this device.
    #[serde(rename = "trained_parameters")]
    pub trainable_parameter_count: usize,
    /// The token count of the largest micro-batch.
    #[serde(rename = "pass_tokens")]
    pub micro_batch_tokens: usize,
    /// The number of layers that save their activations in that micro-batch. The others are recomputed.
    #[serde(rename = "kept_layers")]
    pub saved_layer_count: usize,
}

impl MemoryPlanRequest {
    /// Loads the model on a shape-only device, takes the decisions that the engine will take, and runs the steps.
    pub fn compute_plan(&self) -> Result<MemoryPlan> {
        let Self { workload, limits, free_bytes, .. } = *self;
        let mut plan = MemoryPlan { free_bytes, ..MemoryPlan::default() };
        let mut profiler = self.load_resident_tensors(&mut plan)?;
        let resident_bytes = profiler.worker.model.device().allocated_bytes();
        let budget_bytes = get_memory_budget(free_bytes.saturating_sub(resident_bytes));

        // These are the checks of `Engine::validate_training_memory`.
        let max_sequence_length = workload.max_sequence_length().min(self.model_config.max_position_embeddings);
        let worst_case = TrainingShape::from_worst_case(workload.get_sequence_count(), max_sequence_length, limits);
        let min_page_count = max_sequence_length.div_ceil(PAGE_SIZE);
        let kv_bytes_per_token = profiler.get_kv_bytes_per_token();
        let min_sampling_bytes = min_page_count * PAGE_SIZE * kv_bytes_per_token
            + profiler.get_sampling_reserve(max_sequence_length, limits)?;
        let min_training_bytes = profiler.get_min_micro_batch_bytes(POLICY, worst_case, limits, true)?;
        let state_bytes = 3 * plan.gradients_bytes;
        plan.min_free_bytes = (resident_bytes - state_bytes + get_free_bytes_for_budget(state_bytes))
            .max(resident_bytes + get_free_bytes_for_budget(min_training_bytes.max(min_sampling_bytes)));
        plan.fits = plan.min_free_bytes <= free_bytes;

        plan.micro_batch_tokens = workload.get_max_micro_batch_tokens(limits.max_batch_tokens);
        plan.activations_bytes = plan.min_free_bytes - resident_bytes;
        if plan.fits {
            let shape =
                TrainingShape { token_count: plan.micro_batch_tokens.min(worst_case.token_count), max_sequence_length };
            plan.saved_layer_count = profiler.select_saved_layer_count(POLICY, shape, limits, budget_bytes)?;
            plan.activations_bytes =
                profiler.measure_micro_batch(POLICY, shape, limits, Some(plan.saved_layer_count))?;
        }

        if workload.completion_tokens > 0 {
            let request_count = workload.get_sequence_count().min(limits.get_max_decode_batch_size());
            let max_page_count = match plan.fits {
                true => profiler.count_fitting_pages(max_sequence_length, limits, budget_bytes)?,
                false => min_page_count,
            };
            let page_count = workload.count_active_pages(request_count).min(max_page_count);
            plan.kv_cache_bytes = get_slot_count(page_count) * kv_bytes_per_token;
            let prompt_token_count = workload.prompt_count * (workload.prompt_tokens - 1) + request_count;
            let prefill_token_count = prompt_token_count.min(limits.max_batch_tokens);
            let shape = SamplingShape { prefill_token_count, request_count, max_sequence_length };
            plan.sampling_bytes = profiler.measure_sampling(POLICY, shape)?;
        }
        plan.total_bytes = match plan.fits {
            true => resident_bytes + plan.activations_bytes.max(plan.kv_cache_bytes + plan.sampling_bytes),
            false => plan.min_free_bytes,
        };
        Ok(plan)
    }

    /// Allocates the weights, the policy with its optimizer state, and any reference. Records their sizes in `plan`.
    fn load_resident_tensors(&self, plan: &mut MemoryPlan) -> Result<MemoryProfiler> {
        let device = MetaDevice::new(self.device_profile, Shard { index: 0, count: self.parallel_config.world_size });
        let config = self.model_config.clone();
        let mut model = Model::load(device, self.parallel_config, config, &self.weights, self.metadata.clone())?;
        if let Some(backward_mode) = self.backward_mode {
            model.unfreeze_weights(&self.weights, backward_mode)?;
        }
        plan.weights_bytes = model.weight_bytes();
        let mut profiler = MemoryProfiler::new(model);
        profiler.add_adapter(POLICY, &self.lora_specs, AdapterMode::Training)?;
        profiler.worker.execute_command(WorkerCommand::AllocateOptimizerState(POLICY))?;
        plan.adapter_bytes = profiler.worker.adapters.get(POLICY)?.lora.weight_bytes();
        let parameters = profiler.worker.get_parameters_mut(POLICY)?.1;
        plan.trainable_parameter_count = parameters.iter().map(|parameter| parameter.values.element_count()).sum();
        plan.gradients_bytes = plan.trainable_parameter_count * size_of::<f32>();
        plan.optimizer_bytes = 3 * plan.gradients_bytes;

        if self.holds_reference && self.backward_mode.is_some() {
            let snapshot = AdapterEntry::from_snapshot(&profiler.worker.model)?;
            profiler.worker.adapters.insert(REFERENCE, snapshot);
            plan.reference_bytes = plan.weights_bytes;
        } else if self.holds_reference {
            profiler.add_adapter(REFERENCE, &self.lora_specs, AdapterMode::Inference)?;
            plan.reference_bytes = plan.adapter_bytes;
        }
        Ok(profiler)
    }
}
