//! The linear layer. It handles LoRA, quantized activations and the gradient of the base weights, so that other layers
//! are written once for every kind of training.

use ops::{Device, Gemm, Matrix, MatrixShape, Result, Routing, Tensor, WeightFormat, WeightGradientGemm, bf16};

use super::context::ForwardContext;
use crate::config::LinearConfig;
use crate::loader::WeightLoader;
use crate::lora::{LinearId, LoraAdapter};
use crate::weights::{BackwardMode, WeightId, WeightStore};

/// A dense or grouped GEMM with base weights.
#[derive(Clone, Copy)]
pub(crate) struct Linear {
    weight: WeightId,
    /// The address of its LoRA weights in an adapter. `None` if it cannot take LoRA.
    lora_id: Option<LinearId>,
}

/// The result of a linear layer's forward pass.
pub(crate) struct LinearOutput<D: Device, T = Tensor<D, bf16>> {
    pub output: T,
    /// `scales * (A input)`, if the adapter has weights for this layer.
    pub lora_a_output: Option<Tensor<D, bf16>>,
}

/// What [`Linear::run_backward`] needs from the forward pass.
pub(crate) struct LinearActivations<'a, D: Device> {
    /// May be `None` unless [`Linear::requires_saved_input`].
    pub input: Option<&'a Tensor<D, bf16>>,
    pub routing: Option<&'a Routing<D>>,
    pub lora_a_output: Option<&'a Tensor<D, bf16>>,
}

impl Linear {
    pub fn load<D: Device>(loader: &mut WeightLoader<D>, config: &LinearConfig) -> crate::error::Result<Self> {
        Ok(Self { weight: loader.load_linear(config)?, lora_id: Some(loader.get_linear_id(config)) })
    }

    /// Wraps a loaded matrix that cannot take LoRA.
    pub fn from_weight(weight: WeightId) -> Self {
        Self { weight, lora_id: None }
    }

    pub fn get_matrix<'a, D: Device>(self, context: &ForwardContext<'a, D>) -> &'a Matrix<D> {
        context.weights.get_matrix(self.weight)
    }

    /// Returns whether `adapter` has weights for this layer.
    pub fn is_adapted<D: Device>(self, adapter: &LoraAdapter<D>) -> bool {
        self.lora_id.and_then(|id| adapter.get_layer(id)).is_some()
    }

    /// Returns whether the backward pass computes a weight gradient, and therefore reads the input.
    pub fn requires_saved_input<D: Device>(self, context: &ForwardContext<D>, adapter: &LoraAdapter<D>) -> bool {
        self.is_adapted(adapter) || context.weights.is_trainable()
    }

    pub fn run_forward<D: Device>(
        self,
        context: &ForwardContext<D>,
        adapter: &LoraAdapter<D>,
        input: &Tensor<D, bf16>,
        routing: Option<&Routing<D>>,
    ) -> Result<LinearOutput<D>> {
        self.run_forward_with(context, adapter, input, routing, |gemm| context.device.run_gemm(gemm))
    }

    /// Runs the forward pass with `run_gemm`, which can fuse an epilogue. LoRA reads the input before quantization.
    pub fn run_forward_with<D: Device, T>(
        self,
        context: &ForwardContext<D>,
        adapter: &LoraAdapter<D>,
        input: &Tensor<D, bf16>,
        routing: Option<&Routing<D>>,
        run_gemm: impl FnOnce(Gemm<D>) -> Result<T>,
    ) -> Result<LinearOutput<D, T>> {
        let device = context.device;
        let weights = self.get_matrix(context);
        let recipe = context.weights.activation_recipe.filter(|_| weights.format == WeightFormat::Nvfp4);
        let quantized_input = recipe.map(|recipe| device.quantize_rows(input, recipe)).transpose()?;
        let lora = self.lora_id.and_then(|id| adapter.get_layer(id));
        let lora_a_output = lora.map(|lora| lora.apply_lora_a(device, input, routing)).transpose()?;
        let output = run_gemm(Gemm {
            routing,
            lora: lora.zip(lora_a_output.as_ref()).map(|(lora, lora_a_output)| lora.get_forward_term(lora_a_output)),
            row_scales: quantized_input.as_ref().map(|rows| &rows.scales),
            ..Gemm::new_forward(quantized_input.as_ref().map_or(input, |rows| &rows.values), weights)
        })?;
        Ok(LinearOutput { output, lora_a_output })
    }

    /// Accumulates the gradients of the LoRA weights and of trainable base weights, and returns that of the input.
    pub fn run_backward<D: Device>(
        self,
        context: &ForwardContext<D>,
        adapter: &mut LoraAdapter<D>,
        output_gradient: &Tensor<D, bf16>,
        LinearActivations { input, routing, lora_a_output }: LinearActivations<D>,
    ) -> Result<Tensor<D, bf16>> {
        let device = context.device;
        let weights = self.get_matrix(context);
        let get_input = || input.expect("the input of a trainable layer is saved");
        let mut unquantized_weights = None;
        if let Some(backward_mode) = context.weights.backward_mode {
            let nvfp4_mode = (weights.format == WeightFormat::Nvfp4).then_some(backward_mode);
            let recipe = context.weights.activation_recipe.filter(|_| nvfp4_mode == Some(BackwardMode::Dequantized));
            let dequantized_input = recipe.map(|recipe| device.fake_quantize_rows(get_input(), recipe)).transpose()?;
            self.accumulate_gradient(
                context,
                output_gradient,
                dequantized_input.as_ref().unwrap_or(get_input()),
                routing,
            )?;
            if nvfp4_mode == Some(BackwardMode::HighPrecision) {
                let mut matrix =
                    device.allocate_matrix(MatrixShape { part_count: 1, ..weights.shape }, WeightFormat::Bf16)?;
                device.copy_master_to_matrix(&mut matrix, &context.weights.lock_masters()[self.weight.0].values)?;
                unquantized_weights = Some(matrix);
            }
        }
        let gemm =
            Gemm { routing, ..Gemm::new_backward(output_gradient, unquantized_weights.as_ref().unwrap_or(weights)) };
        match self.lora_id.and_then(|id| adapter.get_layer_mut(id)).zip(lora_a_output) {
            Some((lora, lora_a_output)) => lora.run_backward(device, gemm, get_input(), lora_a_output),
            None => device.run_gemm(gemm),
        }
    }

    /// Adds `output_gradient^T input` to the gradient of the base weights, if they train.
    pub fn accumulate_gradient<D: Device>(
        self,
        context: &ForwardContext<D>,
        output_gradient: &Tensor<D, bf16>,
        input: &Tensor<D, bf16>,
        routing: Option<&Routing<D>>,
    ) -> Result<()> {
        let gemm = WeightGradientGemm { output_gradient, input, routing, block_starts: &[] };
        accumulate_matrix_gradient(context.device, context.weights, self.weight, gemm)
    }
}

/// Adds the result of `gemm` to the gradient of the matrix `weight`, if the base weights train.
pub(crate) fn accumulate_matrix_gradient<D: Device>(
    device: &D,
    weights: &WeightStore<D>,
    weight: WeightId,
    gemm: WeightGradientGemm<D>,
) -> Result<()> {
    weights.accumulate_gradients(device, [weight], |[gradient]| device.accumulate_weight_gradient(gradient, gemm))
}
