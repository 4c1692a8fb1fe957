//! The driver's side of scoring and training.
//!
//! In a step, each data-parallel rank runs one micro-batch, and its tensor-parallel ranks share the targets. The scores
//! come to the driver, which evaluates the loss, and the gradients go back.

use std::ops::Range;

use distributed::ParallelRank;
use model::ModelConfig;
use ops::{Device, TokenGradient, TokenScore};

use crate::adapter_id::AdapterId;
use crate::command::{WorkerCommand, WorkerReply};
use crate::config::EngineLimits;
use crate::error::{Error, Result};
use crate::executor::Executor;
use crate::training::datum::{Datum, Loss};
use crate::training::logits::ForwardInput;
use crate::training::micro_batch::{MicroBatch, partition_data};
use crate::validation::{validate_temperature, validate_tokens};

/// Validates `data`, and returns its micro-batches in steps of at most `dp_size`.
pub fn create_micro_batch_steps<'a, I>(
    config: &ModelConfig,
    data: &'a [Datum<I>],
    limits: EngineLimits,
    dp_size: usize,
) -> Result<impl Iterator<Item = Vec<MicroBatch>> + use<'a, I>> {
    for (index, Datum { tokens, targets, temperature, .. }) in data.iter().enumerate() {
        validate_temperature(*temperature)?;
        validate_tokens(config, tokens, 0)?;
        let is_ascending = targets.is_sorted_by(|left, right| left < right);
        if !is_ascending || targets.first() == Some(&0) || targets.last() >= Some(&tokens.len()) {
            return Err(Error::InvalidTargets { index });
        }
    }
    let mut groups = partition_data(data, limits.max_batch_tokens, dp_size).into_iter();
    Ok(std::iter::from_fn(move || {
        let step: Vec<_> = groups.by_ref().take(dp_size).map(|group| MicroBatch::new(data, &group)).collect();
        (!step.is_empty()).then_some(step)
    }))
}

/// Indices into the targets of each micro-batch of a step.
type TargetChunks = Vec<Vec<usize>>;

/// Micro-batches whose forward pass has run.
pub struct MicroBatchStep<'a, D: Device> {
    executor: &'a mut Executor<D>,
    /// One for each data-parallel rank; later ranks may have none.
    micro_batches: &'a [MicroBatch],
    /// The number of targets of one micro-batch whose logits are computed at once, over all its ranks.
    chunk_size: usize,
}

impl<'a, D: Device> MicroBatchStep<'a, D> {
    /// Runs the forward pass. With a `saved_layer_count` it saves activations for [`Self::backpropagate_loss`].
    pub fn from_forward(
        executor: &'a mut Executor<D>,
        adapter: AdapterId,
        micro_batches: &'a [MicroBatch],
        limits: EngineLimits,
        saved_layer_count: Option<usize>,
    ) -> Result<Self> {
        let parallel_config = executor.get_parallel_config();
        let dummy = MicroBatch::create_dummy();
        let get_batch = |dp_index: usize| &micro_batches.get(dp_index).unwrap_or(&dummy).batch;
        let dp_token_counts: std::sync::Arc<[_]> =
            (0..parallel_config.dp_size()).map(|dp_index| get_batch(dp_index).tokens.len()).collect();
        executor.execute_commands(|rank| {
            let batch = get_batch(rank.dp_rank().index).clone();
            WorkerCommand::Forward(ForwardInput {
                adapter,
                batch,
                dp_token_counts: dp_token_counts.clone(),
                saved_layer_count,
            })
        })?;
        Ok(Self { executor, micro_batches, chunk_size: limits.get_logits_chunk_size() * parallel_config.tp_size })
    }

    /// Returns the scores of each micro-batch's targets.
    pub fn score_targets(mut self) -> Result<Vec<Vec<TokenScore>>> {
        let all_targets =
            self.micro_batches.iter().map(|micro_batch| (0..micro_batch.targets.len()).collect()).collect();
        let mut scores = vec![Vec::new(); self.micro_batches.len()];
        for chunks in split_into_chunks(all_targets, self.chunk_size) {
            scores.iter_mut().zip(self.compute_logprobs(&chunks)?).for_each(|(all, chunk)| all.extend(chunk));
        }
        Ok(scores)
    }

    /// Evaluates `loss` for each datum, and adds its gradient to those of the parameters.
    ///
    /// The loss needs all scores of a datum before it returns any gradient. So targets are scored datum by datum, and
    /// the logits of a chunk are kept while the next chunk is scored. Those whose gradients are still unknown by then
    /// are discarded, and recomputed at the end.
    pub fn backpropagate_loss<I>(mut self, data: &[Datum<I>], loss: &mut dyn Loss<I>) -> Result<()> {
        let mut states: Vec<_> = self.micro_batches.iter().map(LossState::new).collect();
        let scoring_order = states.iter().map(|state| state.scoring_order.clone()).collect();
        let mut deferred_targets = vec![Vec::new(); states.len()];
        let mut kept_chunks = None;
        for chunks in split_into_chunks(scoring_order, self.chunk_size).into_iter().map(Some).chain([None]) {
            if let Some(chunks) = &chunks {
                for ((state, chunk), scores) in states.iter_mut().zip(chunks).zip(self.compute_logprobs(chunks)?) {
                    state.add_scores(chunk, scores, data, loss)?;
                }
            }
            let Some(previous) = std::mem::replace(&mut kept_chunks, chunks) else { continue };
            let is_ready: Vec<_> = states.iter().zip(&previous).map(|(state, chunk)| state.is_ready(chunk)).collect();
            self.backpropagate_logits(&previous, &states, |dp_index| is_ready[dp_index])?;
            for dp_index in (0..states.len()).filter(|&dp_index| !is_ready[dp_index]) {
                deferred_targets[dp_index].extend(&previous[dp_index]);
            }
        }
        for (targets, state) in deferred_targets.iter_mut().zip(&states) {
            targets.retain(|&target| state.has_gradient(target));
            targets.sort_unstable();
        }
        for chunks in split_into_chunks(deferred_targets, self.chunk_size) {
            self.compute_logprobs(&chunks)?;
            self.backpropagate_logits(&chunks, &states, |_| true)?;
        }
        if states.iter().flat_map(|state| &state.gradients).any(|&gradient| gradient != TokenGradient::default()) {
            self.executor.broadcast_command(WorkerCommand::BackpropagateLayers)?;
        }
        Ok(())
    }

    /// Gives each rank that has a part of `chunks` the command for its target indices.
    fn execute_on_chunks(
        &mut self,
        chunks: &TargetChunks,
        create_command: impl Fn(usize, &[usize]) -> WorkerCommand,
    ) -> Result<Vec<WorkerReply>> {
        self.executor.execute_commands(|rank: ParallelRank| {
            let dp_index = rank.dp_rank().index;
            let chunk = chunks.get(dp_index).map_or(&[][..], Vec::as_slice);
            let local_range: Range<usize> = rank.tp_rank().get_range(chunk.len());
            if local_range.is_empty() { WorkerCommand::Idle } else { create_command(dp_index, &chunk[local_range]) }
        })
    }

    fn compute_logprobs(&mut self, chunks: &TargetChunks) -> Result<Vec<Vec<TokenScore>>> {
        let micro_batches = self.micro_batches;
        let replies = self.execute_on_chunks(chunks, |dp_index, indices| {
            WorkerCommand::ComputeLogprobs(
                indices.iter().map(|&index| micro_batches[dp_index].targets[index]).collect(),
            )
        })?;
        let tp_size = self.executor.get_parallel_config().tp_size;
        let mut scores = vec![Vec::new(); chunks.len()];
        for (rank, reply) in replies.into_iter().enumerate() {
            if let WorkerReply::Scores(rank_scores) = reply {
                scores[rank / tp_size].extend(rank_scores);
            }
        }
        let is_finite = scores.iter().flatten().all(|score: &TokenScore| score.logprob.is_finite());
        if is_finite { Ok(scores) } else { Err(Error::NonFiniteLogprob) }
    }

    /// Backpropagates the oldest kept chunks of the micro-batches that are ready, and discards the others.
    fn backpropagate_logits(
        &mut self,
        chunks: &TargetChunks,
        states: &[LossState],
        is_ready: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let create_command = |dp_index: usize, indices: &[usize]| match is_ready(dp_index) {
            true => WorkerCommand::BackpropagateLogits(
                indices.iter().map(|&index| states[dp_index].gradients[index]).collect(),
            ),
            false => WorkerCommand::DiscardLogits,
        };
        self.execute_on_chunks(chunks, create_command).map(drop)
    }
}

impl<D: Device> Drop for MicroBatchStep<'_, D> {
    /// Frees the activations. This fails only if the ranks are out of step, which the next command reports.
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let _ = self.executor.broadcast_command(WorkerCommand::DiscardMicroBatch);
        }
    }
}

/// Splits the target indices of each micro-batch into chunks, and sorts each chunk.
fn split_into_chunks(mut indices: TargetChunks, chunk_size: usize) -> Vec<TargetChunks> {
    indices.iter_mut().flat_map(|indices| indices.chunks_mut(chunk_size)).for_each(|chunk| chunk.sort_unstable());
    let chunk_count = indices.iter().map(|indices| indices.len().div_ceil(chunk_size)).max().unwrap_or(0);
    let get_chunk =
        |indices: &Vec<usize>, position| indices.chunks(chunk_size).nth(position).unwrap_or_default().to_vec();
    (0..chunk_count).map(|position| indices.iter().map(|indices| get_chunk(indices, position)).collect()).collect()
}

/// What is known so far about the targets of one micro-batch.
struct LossState<'a> {
    micro_batch: &'a MicroBatch,
    /// The target indices in order of their first use by a member.
    scoring_order: Vec<usize>,
    /// For each member, the length of the prefix of `scoring_order` that holds all its targets.
    member_ends: Vec<usize>,
    scored_count: usize,
    evaluated_member_count: usize,
    scores: Vec<TokenScore>,
    gradients: Vec<TokenGradient>,
    /// For each target, the number of members that have yet to add their gradient.
    pending_counts: Vec<usize>,
}

impl<'a> LossState<'a> {
    fn new(micro_batch: &'a MicroBatch) -> Self {
        let target_count = micro_batch.targets.len();
        let mut scoring_order = Vec::with_capacity(target_count);
        let mut member_ends = Vec::new();
        let mut pending_counts = vec![0; target_count];
        for member in &micro_batch.members {
            for &target in &member.target_indices {
                scoring_order.extend((pending_counts[target] == 0).then_some(target));
                pending_counts[target] += 1;
            }
            member_ends.push(scoring_order.len());
        }
        Self {
            micro_batch,
            scoring_order,
            member_ends,
            scored_count: 0,
            evaluated_member_count: 0,
            scores: vec![TokenScore::default(); target_count],
            gradients: vec![TokenGradient::default(); target_count],
            pending_counts,
        }
    }

    /// Records the scores of the next chunk, and evaluates the loss of each member whose scores are now complete.
    fn add_scores<I>(
        &mut self,
        chunk: &[usize],
        scores: Vec<TokenScore>,
        data: &[Datum<I>],
        loss: &mut dyn Loss<I>,
    ) -> Result<()> {
        chunk.iter().zip(scores).for_each(|(&target, score)| self.scores[target] = score);
        self.scored_count += chunk.len();
        while self.member_ends.get(self.evaluated_member_count).is_some_and(|&end| end <= self.scored_count) {
            let member = &self.micro_batch.members[self.evaluated_member_count];
            let scores: Vec<_> = member.target_indices.iter().map(|&target| self.scores[target]).collect();
            let gradients = loss.compute_gradients(&data[member.datum_index], &scores);
            if gradients.len() != scores.len() {
                return Err(Error::GradientCountMismatch { actual: gradients.len(), expected: scores.len() });
            }
            for (&target, gradient) in member.target_indices.iter().zip(gradients) {
                self.gradients[target] += gradient;
                self.pending_counts[target] -= 1;
            }
            self.evaluated_member_count += 1;
        }
        Ok(())
    }

    fn has_gradient(&self, target: usize) -> bool {
        self.gradients[target] != TokenGradient::default()
    }

    /// Returns whether to backpropagate `chunk` now. If at most half of its targets have a gradient, two GEMMs over
    /// those cost less than one over all.
    fn is_ready(&self, chunk: &[usize]) -> bool {
        let nonzero_count = chunk.iter().filter(|&&target| self.has_gradient(target)).count();
        chunk.iter().all(|&target| self.pending_counts[target] == 0) && 2 * nonzero_count > chunk.len()
    }
}
