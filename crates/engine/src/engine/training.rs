//! Scoring, training and checkpoints. Generation requests may be in flight during all of them.

use std::path::Path;

use checkpoint::peft::AdapterLayout;
use common::ensure_not_cancelled;
use model::Parameter;
use ops::{Device, TokenScore};

use super::state::Engine;
use crate::adapter_id::AdapterId;
use crate::checkpointing;
use crate::command::{WorkerCommand, WorkerReply};
use crate::error::{Error, Result};
use crate::memory_manager::validate_kv_capacity;
use crate::memory_planner::TrainingShape;
use crate::trainer::{MicroBatchStep, create_micro_batch_steps};
use crate::training::datum::{Datum, Loss, TrainingOutput};
use crate::training::micro_batch::MicroBatch;
use crate::training::optimizer::{AdamWConfig, get_missing_state_bytes};

impl<D: Device> Engine<D> {
    /// Returns the scores of each datum's targets. They equal the sampler's log-probabilities to the bit.
    pub fn score<I>(&mut self, adapter: AdapterId, data: &[Datum<I>]) -> Result<Vec<Vec<TokenScore>>> {
        self.score_with_progress(adapter, data, |_| {})
    }

    /// Like [`Self::score`], and calls `on_progress` with the number of data in each finished micro-batch.
    pub fn score_with_progress<I>(
        &mut self,
        adapter: AdapterId,
        data: &[Datum<I>],
        mut on_progress: impl FnMut(usize),
    ) -> Result<Vec<Vec<TokenScore>>> {
        self.validate_adapter(adapter)?;
        let dp_size = self.executor.get_parallel_config().dp_size();
        let steps = create_micro_batch_steps(self.model().config(), data, self.limits, dp_size)?;
        let mut results = vec![Vec::new(); data.len()];
        for micro_batches in steps {
            ensure_not_cancelled(&self.cancellation_token)?;
            self.reclaim_micro_batch_memory(adapter, get_step_shape(&micro_batches), false)?;
            let step = MicroBatchStep::from_forward(&mut self.executor, adapter, &micro_batches, self.limits, None)?;
            for (micro_batch, scores) in micro_batches.iter().zip(step.score_targets()?) {
                for member in &micro_batch.members {
                    results[member.datum_index] = member.target_indices.iter().map(|&index| scores[index]).collect();
                }
                on_progress(micro_batch.members.len());
            }
        }
        Ok(results)
    }

    /// Adds the gradient of `loss` to the gradients of `adapter`. The loss is evaluated once for each datum.
    pub fn forward_backward<I>(
        &mut self,
        adapter: AdapterId,
        data: &[Datum<I>],
        loss: &mut dyn Loss<I>,
    ) -> Result<TrainingOutput> {
        if let Some(index) = data.iter().position(|datum| datum.targets.is_empty()) {
            return Err(Error::NoTargets { index });
        }
        let dp_size = self.executor.get_parallel_config().dp_size();
        let steps = create_micro_batch_steps(self.model().config(), data, self.limits, dp_size)?;
        self.allocate_optimizer_state(adapter)?;
        let mut output = TrainingOutput::default();
        // Measuring free memory waits for the device, so it is repeated only after the KV cache is released.
        let mut cached_budget_bytes = None;
        for micro_batches in steps {
            ensure_not_cancelled(&self.cancellation_token)?;
            let shape = get_step_shape(&micro_batches);
            let has_released = self.reclaim_micro_batch_memory(adapter, shape, true)?;
            let budget_bytes = match cached_budget_bytes {
                Some(bytes) if !has_released => bytes,
                _ => *cached_budget_bytes.insert(self.reclaim_memory(0)?),
            };
            let profiler = self.memory.get_profiler(&self.executor, adapter)?;
            let saved_layer_count =
                Some(profiler.select_saved_layer_count(adapter, shape, self.limits, budget_bytes)?);
            MicroBatchStep::from_forward(&mut self.executor, adapter, &micro_batches, self.limits, saved_layer_count)?
                .backpropagate_loss(data, loss)?;
            output.token_count += micro_batches.iter().map(|micro_batch| micro_batch.batch.tokens.len()).sum::<usize>();
            output.micro_batch_count += micro_batches.len();
        }
        Ok(output)
    }

    /// Applies the gradients of `adapter` and zeroes them. Returns their norm before clipping.
    ///
    /// A gradient that is not finite is an error; it is zeroed, and the weights and moments stay as they were. Unfinished
    /// requests on `adapter` continue with the new weights.
    pub fn optim_step(&mut self, adapter: AdapterId, config: &AdamWConfig) -> Result<f64> {
        config.validate_values()?;
        self.allocate_optimizer_state(adapter)?;
        let replies = self.executor.broadcast_command(WorkerCommand::ReduceGradients(adapter))?;
        let get_squared_norm = |reply| if let WorkerReply::SquaredNorm(squared) = reply { squared } else { 0.0 };
        let gradient_norm = replies.into_iter().map(get_squared_norm).sum::<f64>().sqrt();
        if !gradient_norm.is_finite() {
            self.zero_gradients(adapter)?;
            return Err(Error::NonFiniteGradient);
        }
        let entry = self.executor.worker.adapters.get_mut(adapter)?;
        entry.optimizer_step_count += 1;
        let update = config.create_update(entry.optimizer_step_count, gradient_norm);
        self.invalidate_cached_prefixes(adapter);
        self.executor.broadcast_command(WorkerCommand::ApplyUpdate(adapter, update))?;
        Ok(gradient_norm)
    }

    /// Discards what [`Self::forward_backward`] has accumulated since the last optimizer step.
    pub fn zero_gradients(&mut self, adapter: AdapterId) -> Result<()> {
        self.validate_adapter(adapter)?;
        self.executor.broadcast_command(WorkerCommand::ZeroGradients(adapter)).map(drop)
    }

    /// Returns the number of optimizer steps of `adapter`, including those before [`Self::load_checkpoint`].
    pub fn get_optimizer_step_count(&self, adapter: AdapterId) -> Result<u64> {
        Ok(self.executor.worker.adapters.get(adapter)?.optimizer_step_count)
    }

    /// Allocates the optimizer state, and checks that `sequence_count` sequences of up to `max_sequence_length` tokens
    /// can then be sampled and trained on, so that a run fails at its start instead of running out of memory later.
    pub fn validate_training_memory(
        &mut self,
        adapter: AdapterId,
        sequence_count: usize,
        max_sequence_length: usize,
    ) -> Result<()> {
        self.allocate_optimizer_state(adapter)?;
        self.release_kv_cache()?;
        let max_sequence_length = max_sequence_length.clamp(1, self.model().config().max_position_embeddings);
        let max_page_count = self.get_max_page_count(max_sequence_length)?;
        validate_kv_capacity(&self.executor, max_sequence_length, max_page_count)?;
        let shape = TrainingShape::from_worst_case(sequence_count, max_sequence_length, self.limits);
        let budget_bytes = self.reclaim_memory(0)?;
        let profiler = self.memory.get_profiler(&self.executor, adapter)?;
        profiler.select_saved_layer_count(adapter, shape, self.limits, budget_bytes).map(drop)
    }

    /// Writes the optimizer state and the adapter to `directory`. In full-weight training it writes the master weights
    /// and the model instead of an adapter.
    pub fn save_checkpoint(&mut self, adapter: AdapterId, directory: &Path) -> Result<()> {
        self.allocate_optimizer_state(adapter)?;
        checkpointing::save_checkpoint(&mut self.executor, adapter, directory, &self.tokenizer_overrides)
    }

    /// Replaces `adapter` by what [`Self::save_checkpoint`] wrote, under any parallel configuration. If a file is
    /// invalid, the adapter is unchanged.
    pub fn load_checkpoint(&mut self, adapter: AdapterId, directory: &Path) -> Result<()> {
        self.validate_adapter(adapter)?;
        if self.model().is_trainable() {
            self.allocate_optimizer_state(adapter)?;
        }
        self.release_kv_cache()?;
        self.memory.remove_adapter(adapter);
        let staging_id = self.allocate_adapter_id();
        checkpointing::load_checkpoint(&mut self.executor, adapter, staging_id, directory)
    }

    /// Writes `adapter`, which must have been added for training, as a PEFT directory.
    pub fn save_adapter(&mut self, adapter: AdapterId, directory: &Path, layout: AdapterLayout) -> Result<()> {
        checkpointing::save_adapter(&mut self.executor, adapter, directory, layout)
    }

    /// Writes the model of full-weight training as a directory that servers load.
    pub fn save_model(&mut self, directory: &Path) -> Result<()> {
        checkpointing::save_model(&mut self.executor, directory)
    }

    /// Returns the device, and rank 0's shards of all that trains with `adapter`. After changing their values, call
    /// [`Self::copy_master_to_model_weights`].
    pub fn get_parameters_mut(&mut self, adapter: AdapterId) -> Result<(&D, Vec<&mut Parameter<D>>)> {
        self.executor.worker.get_parameters_mut(adapter)
    }

    /// Makes rank 0's forward passes use the present values of [`Self::get_parameters_mut`].
    pub fn copy_master_to_model_weights(&mut self, adapter: AdapterId) -> Result<()> {
        self.invalidate_cached_prefixes(adapter);
        let worker = &mut self.executor.worker;
        worker.adapters.get_mut(adapter)?.copy_master_to_model_weights(&mut worker.model)
    }

    /// Forgets the keys and values that an update of `adapter` makes stale: all of them, if the model's weights train.
    fn invalidate_cached_prefixes(&mut self, adapter: AdapterId) {
        let stale_ids =
            if self.model().is_trainable() { self.executor.worker.adapters.list_ids() } else { vec![adapter] };
        stale_ids.into_iter().for_each(|id| self.generator.invalidate_adapter(id));
    }

    fn allocate_optimizer_state(&mut self, adapter: AdapterId) -> Result<()> {
        self.validate_adapter(adapter)?;
        if !self.executor.worker.adapters.get(adapter)?.is_trainable(self.model()) {
            return Err(Error::NotTrainable);
        }
        let required_bytes = get_missing_state_bytes(&self.executor.worker.get_parameters_mut(adapter)?.1);
        if required_bytes > 0 {
            let free_bytes = self.reclaim_memory(required_bytes)?;
            if free_bytes < required_bytes {
                return Err(Error::OptimizerStateTooLarge { required_bytes, free_bytes });
            }
            self.memory.on_memory_allocated();
        }
        self.executor.broadcast_command(WorkerCommand::AllocateOptimizerState(adapter)).map(drop)
    }

    /// Releases the KV cache, unless requests are in flight and a micro-batch fits beside it. Returns whether it did.
    fn reclaim_micro_batch_memory(
        &mut self,
        adapter: AdapterId,
        shape: TrainingShape,
        is_training: bool,
    ) -> Result<bool> {
        if self.generator.get_page_count() == 0 {
            return Ok(false);
        }
        if self.generator.has_requests() {
            let profiler = self.memory.get_profiler(&self.executor, adapter)?;
            let required_bytes = profiler.get_min_micro_batch_bytes(adapter, shape, self.limits, is_training)?;
            self.reclaim_memory(required_bytes)?;
        } else {
            self.release_kv_cache()?;
        }
        Ok(self.generator.get_page_count() == 0)
    }
}

/// Returns the shape that bounds all micro-batches of a step.
fn get_step_shape(micro_batches: &[MicroBatch]) -> TrainingShape {
    let batches = || micro_batches.iter().map(|micro_batch| &micro_batch.batch);
    TrainingShape {
        token_count: batches().map(|batch| batch.tokens.len()).max().unwrap_or(0),
        max_sequence_length: batches().map(|batch| batch.max_sequence_length()).max().unwrap_or(0),
    }
}
