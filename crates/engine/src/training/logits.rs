//! One rank's state between the forward and the backward pass of a micro-batch.
//!
//! Logits never exist for all tokens: the driver asks for them a chunk of targets at a time.

use std::collections::VecDeque;
use std::sync::Arc;

use model::{Activations, DeviceBatch, ForwardMode, LoraAdapter, Model, ModelBatch};
use ops::{Batch, Device, Logits, Result, Tensor, TokenGradient, TokenScore, bf16};
use serde::{Deserialize, Serialize};

use super::micro_batch::LogprobTarget;
use crate::adapter_id::AdapterId;
use crate::sampler::compute_logit_scale;

/// One data-parallel rank's micro-batch.
#[derive(Clone, Serialize, Deserialize)]
pub struct ForwardInput {
    pub adapter: AdapterId,
    pub batch: Arc<Batch>,
    /// The number of rows in the micro-batch of each data-parallel rank.
    pub dp_token_counts: Arc<[usize]>,
    /// `None` if no backward pass follows.
    pub saved_layer_count: Option<usize>,
}

/// The logits of some targets, kept until their gradients are known.
struct LogitsChunk<D: Device> {
    rows: Tensor<D, u32>,
    target_ids: Tensor<D, u32>,
    logit_scales: Tensor<D, f32>,
    hidden_states: Tensor<D, bf16>,
    logits: Tensor<D, f32>,
}

impl<D: Device> LogitsChunk<D> {
    fn get_scaled_logits(&self, model: &Model<D>) -> Logits<'_, D> {
        Logits { values: &self.logits, vocab_size: model.config().vocab_size, scales: &self.logit_scales }
    }
}

pub struct MicroBatchState<D: Device> {
    input: ForwardInput,
    metadata: DeviceBatch<D>,
    page_table: Tensor<D, u32>,
    hidden_states: Tensor<D, bf16>,
    activations: Activations<D>,
    /// Present in training.
    hidden_gradient: Option<Tensor<D, bf16>>,
    /// With their scores, oldest first.
    chunks: VecDeque<(LogitsChunk<D>, Tensor<D, TokenScore>)>,
}

impl<D: Device> MicroBatchState<D> {
    /// Runs the forward pass up to the final norm.
    pub fn from_forward(model: &Model<D>, adapter: &LoraAdapter<D>, input: ForwardInput) -> Result<Self> {
        let metadata = model.upload_batch(&input.batch, 0)?;
        let page_table = model.device().upload(&input.batch.build_page_table(), 1)?;
        let batch =
            ModelBatch { metadata: &metadata, page_table: &page_table, dp_token_counts: &input.dp_token_counts };
        let mode =
            input.saved_layer_count.map_or(ForwardMode::Score, |count| ForwardMode::Train { saved_layer_count: count });
        let output = model.forward(adapter, batch, mode)?;
        let hidden_states = output.hidden_states;
        let allocate_gradient =
            |_| model.device().allocate_zeros(hidden_states.row_count(), hidden_states.column_count());
        let hidden_gradient = input.saved_layer_count.map(allocate_gradient).transpose()?;
        let activations = output.activations;
        Ok(Self { input, metadata, page_table, hidden_states, activations, hidden_gradient, chunks: VecDeque::new() })
    }

    pub fn get_adapter(&self) -> AdapterId {
        self.input.adapter
    }

    /// Scores `targets`. In training their logits are kept for [`Self::backpropagate_logits`].
    pub fn compute_logprobs(&mut self, model: &Model<D>, targets: &[LogprobTarget]) -> Result<Vec<TokenScore>> {
        let device = model.device();
        let rows: Vec<_> = targets.iter().map(|target| target.row).collect();
        let target_ids: Vec<_> = targets.iter().map(|target| target.token).collect();
        let compute_scale =
            |target: &LogprobTarget| compute_logit_scale(model, f32::from_bits(target.temperature_bits));
        let rows = device.upload(&rows, 1)?;
        let target_ids = device.upload(&target_ids, 1)?;
        let logit_scales = device.upload(&targets.iter().map(compute_scale).collect::<Vec<_>>(), 1)?;
        let hidden_states = device.gather_rows(&self.hidden_states, &rows)?;
        let logits = model.compute_logits(&hidden_states)?;
        let chunk = LogitsChunk { rows, target_ids, logit_scales, hidden_states, logits };
        let scores = device.compute_logprobs(&chunk.get_scaled_logits(model), &chunk.target_ids)?;
        let host_scores = device.download(&scores)?;
        if self.hidden_gradient.is_some() {
            self.chunks.push_back((chunk, scores));
        }
        Ok(host_scores)
    }

    /// Frees the logits of the oldest chunk.
    pub fn discard_logits(&mut self) {
        self.chunks.pop_front();
    }

    /// Backpropagates `token_gradients` of the oldest chunk through the log-softmax and the LM head, and adds the result
    /// to the gradient of the hidden states.
    pub fn backpropagate_logits(&mut self, model: &Model<D>, token_gradients: &[TokenGradient]) -> Result<()> {
        let device = model.device();
        let (chunk, scores) = self.chunks.pop_front().expect("the driver has computed the chunk");
        let token_gradients = device.upload(token_gradients, 1)?;
        let logits = chunk.get_scaled_logits(model);
        let logits_gradient =
            device.compute_logprobs_backward(&token_gradients, &logits, &chunk.target_ids, &scores)?;
        let gradient = model.compute_logits_backward(&logits_gradient, &chunk.hidden_states)?;
        device.scatter_add_rows(
            self.hidden_gradient.as_mut().expect("only training keeps logits"),
            &gradient,
            &chunk.rows,
        )
    }

    /// Backpropagates through all layers, and adds to the gradients of the parameters.
    pub fn backpropagate_layers(self, model: &Model<D>, adapter: &mut LoraAdapter<D>) -> Result<()> {
        drop(self.hidden_states);
        let dp_token_counts = &self.input.dp_token_counts;
        let batch = ModelBatch { metadata: &self.metadata, page_table: &self.page_table, dp_token_counts };
        model.backward(
            adapter,
            batch,
            self.activations,
            self.hidden_gradient.expect("the forward pass was for training"),
        )
    }
}
