//! The forward and backward pass of the whole model.

use std::sync::Arc;

use ops::{AddNormOutput, Device, Gemm, Result, Tensor, WeightGradientGemm, bf16};

use super::activations::{Activations, SavedLayer};
use super::batch::ModelBatch;
use super::model::Model;
use crate::layers::{DecoderLayer, ForwardContext, LayerGradient, LayerInput, accumulate_matrix_gradient};
use crate::lora::LoraAdapter;

/// The purpose of a forward pass. The hidden states are bitwise identical in all modes.
pub enum ForwardMode<'a, D: Device> {
    /// Keys and values are written to and read from persistent caches.
    Sample {
        /// One cache per layer.
        kv_caches: &'a mut [Tensor<D, bf16>],
        /// The rows to return, or `None` for all. The other rows stop after the last layer's attention.
        logits_indices: Option<&'a Tensor<D, u32>>,
    },
    /// The batch holds whole sequences, and nothing is saved.
    Score,
    /// The batch holds whole sequences, and [`Activations`] are saved.
    Train {
        /// The number of final layers that save all activations. The backward pass recomputes the others exactly.
        saved_layer_count: usize,
    },
}

/// The result of [`Model::forward`].
pub struct ForwardOutput<D: Device> {
    /// The output of the final norm.
    pub hidden_states: Tensor<D, bf16>,
    /// The input of [`Model::backward`].
    pub activations: Activations<D>,
}

impl<D: Device> Model<D> {
    /// Runs `batch` through the final norm. All ranks must call this together, each data-parallel rank with its batch.
    pub fn forward(
        &self,
        adapter: &LoraAdapter<D>,
        batch: ModelBatch<D>,
        mut mode: ForwardMode<D>,
    ) -> Result<ForwardOutput<D>> {
        let layer_count = self.layers.len();
        let (logits_indices, first_saved_layer) = match mode {
            ForwardMode::Sample { logits_indices, .. } => (logits_indices, layer_count),
            ForwardMode::Score => (None, layer_count),
            ForwardMode::Train { saved_layer_count } => (None, layer_count.saturating_sub(saved_layer_count)),
        };
        // With expert parallelism, the other ranks expect all rows of `dp_token_counts` to reach the experts.
        let drops_rows_early = self.rank.config.expert_group_size() == 1;

        let model_context = self.create_context(batch, &self.layers[0]);
        let embedding = self.weights.get_matrix(self.embedding);
        let embeddings = self.device.embed_tokens(embedding, model_context.metadata, self.config.embedding_scale)?;
        let token_count = embeddings.row_count();
        let mut input = LayerInput { residual: Arc::new(embeddings), sublayer_output: None, topk_keys: None };
        let mut saved_layers = Vec::new();
        for (layer_index, layer) in self.layers.iter().enumerate() {
            let context = ForwardContext {
                logits_indices: logits_indices.filter(|_| drops_rows_early && layer_index + 1 == layer_count),
                saves_activations: layer_index >= first_saved_layer,
                ..self.create_context(batch, layer)
            };
            let mut temporary_cache = None;
            let kv_cache = match &mut mode {
                ForwardMode::Sample { kv_caches, .. } => &mut kv_caches[layer_index],
                _ => temporary_cache.insert(self.allocate_kv_cache(layer_index, token_count)?),
            };
            input.topk_keys.take_if(|_| !layer.mixer.reuses_topk_keys());
            let activations;
            (input, activations) = layer.run_forward(&context, adapter, input, kv_cache)?;
            if let (ForwardMode::Train { .. }, Some(kv_cache)) = (&mode, temporary_cache) {
                saved_layers.push(match context.saves_activations {
                    true => SavedLayer::Full { activations: Box::new(activations), kv_cache },
                    false => SavedLayer::Checkpoint {
                        residual: activations.mixer_residual,
                        topk_keys: input.topk_keys.clone(),
                    },
                });
            }
        }

        let AddNormOutput { residual: final_residual, mut hidden_states } =
            self.final_norm.run_forward(&model_context, &input.residual, input.sublayer_output.as_ref())?;
        if let Some(logits_indices) = logits_indices.filter(|_| !drops_rows_early) {
            hidden_states = self.device.gather_rows(&hidden_states, logits_indices)?;
        }
        Ok(ForwardOutput { hidden_states, activations: Activations { layers: saved_layers, final_residual } })
    }

    /// Accumulates the gradients of `adapter` and of trainable base weights. `hidden_gradient` is this rank's partial sum
    /// of the gradient of [`ForwardOutput::hidden_states`], which is summed over the TP group.
    pub fn backward(
        &self,
        adapter: &mut LoraAdapter<D>,
        batch: ModelBatch<D>,
        Activations { layers: saved_layers, final_residual }: Activations<D>,
        hidden_gradient: Tensor<D, bf16>,
    ) -> Result<()> {
        assert_eq!(saved_layers.len(), self.layers.len(), "the forward pass did not run in ForwardMode::Train");
        let model_context = self.create_context(batch, &self.layers[0]);
        let hidden_gradient = model_context.all_reduce(hidden_gradient)?;
        let token_count = hidden_gradient.row_count();
        let mut residual = self.device.allocate_zeros(token_count, hidden_gradient.column_count())?;
        let sublayer_output =
            self.final_norm.run_backward(&model_context, &mut residual, &[&hidden_gradient], &final_residual)?;
        let mut gradient = LayerGradient { residual, sublayer_output };
        drop((hidden_gradient, final_residual));

        for (layer_index, saved_layer) in saved_layers.into_iter().enumerate().rev() {
            let layer = &self.layers[layer_index];
            let context =
                ForwardContext { saves_activations: true, is_recomputation: true, ..self.create_context(batch, layer) };
            let (activations, kv_cache) = match saved_layer {
                SavedLayer::Full { activations, kv_cache } => (*activations, kv_cache),
                SavedLayer::Checkpoint { residual, topk_keys } => {
                    let mut kv_cache = self.allocate_kv_cache(layer_index, token_count)?;
                    let input = LayerInput { residual: Arc::new(residual), sublayer_output: None, topk_keys };
                    let (_, activations) = layer.run_forward(&context, adapter, input, &mut kv_cache)?;
                    (activations, kv_cache)
                }
            };
            // Only the embedding precedes the first layer, and it takes no LoRA.
            let requires_input_gradient = layer_index > 0 || self.weights.is_trainable();
            layer.run_backward(&context, adapter, &mut gradient, activations, &kv_cache, requires_input_gradient)?;
        }

        if !model_context.accumulates_replicated_gradients() {
            return Ok(());
        }
        self.weights.accumulate_gradients(&self.device, [self.embedding], |[weight_gradient]| {
            let scale = self.config.embedding_scale;
            self.device.accumulate_embedding_gradient(
                weight_gradient,
                &gradient.residual,
                model_context.metadata,
                scale,
            )
        })
    }

    /// Applies the LM head, without [`crate::ModelConfig::logit_scale`]. Columns past the vocabulary are padding.
    pub fn compute_logits(&self, hidden_states: &Tensor<D, bf16>) -> Result<Tensor<D, f32>> {
        self.device.run_gemm_f32(hidden_states, self.weights.get_matrix(self.lm_head))
    }

    /// Returns the gradient of `hidden_states`, the input of [`Self::compute_logits`], and accumulates the gradient of a
    /// trainable LM head.
    pub fn compute_logits_backward(
        &self,
        logits_gradient: &Tensor<D, bf16>,
        hidden_states: &Tensor<D, bf16>,
    ) -> Result<Tensor<D, bf16>> {
        let gemm = WeightGradientGemm {
            output_gradient: logits_gradient,
            input: hidden_states,
            routing: None,
            block_starts: &[],
        };
        accumulate_matrix_gradient(&self.device, &self.weights, self.lm_head, gemm)?;
        self.device.run_gemm(Gemm::new_backward(logits_gradient, self.weights.get_matrix(self.lm_head)))
    }

    /// Returns a context with the batch metadata of `layer`. The embedding and the norms can use that of any layer.
    fn create_context<'a>(&'a self, batch: ModelBatch<'a, D>, layer: &DecoderLayer<D>) -> ForwardContext<'a, D> {
        let layout = layer.mixer.get_attention_layout();
        let layout_index = self.attention_layouts.iter().position(|&other| other == layout);
        ForwardContext {
            device: &self.device,
            weights: &self.weights,
            rank: self.rank,
            metadata: &batch.metadata.layouts[layout_index.expect("the layout of every layer is listed")],
            page_table: batch.page_table,
            dp_token_counts: batch.dp_token_counts,
            residual_scale: self.config.residual_scale,
            logits_indices: None,
            saves_activations: false,
            is_recomputation: false,
        }
    }
}
