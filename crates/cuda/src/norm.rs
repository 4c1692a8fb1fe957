//! [`NormOps`]: the residual addition fused with RMSNorm, and its gradients.

use ops::{AddNormOutput, NormOps, PartialSums, Result, RmsNorm, TensorOps, bf16};

use crate::device::{Cuda, Tensor};
use crate::runtime::{LaunchConfig, Program, ProgramSource, Target, kernel_struct};

/// Returns the number of partial sums of a norm weight's gradient. It determines the summation order, and therefore
/// must not depend on the GPU.
pub(crate) fn get_norm_partial_count(token_count: usize) -> usize {
    token_count.min(512)
}

kernel_struct! {
    struct PartialRows<'a> {
        values: Option<&'a Tensor<bf16>>,
        rows_per_token: usize,
    }
}

impl<'a> PartialRows<'a> {
    fn new(values: Option<&'a Tensor<bf16>>, token_count: usize) -> Self {
        Self { values, rows_per_token: values.map_or(0, |values| values.row_count() / token_count) }
    }

    fn from_partial_sums(partial_sums: &PartialSums<'a, Cuda>, token_count: usize) -> [Self; 2] {
        assert!(partial_sums.len() <= 2);
        [0, 1].map(|index| Self::new(partial_sums.get(index).copied(), token_count))
    }
}

kernel_struct! {
    #[kernel(add_rms_norm)]
    struct AddRmsNormArguments<'a> {
        updated_residual: &'a mut Tensor<f32>,
        output: &'a mut Tensor<bf16>,
        residual: &'a Tensor<f32>,
        sublayer_output: PartialRows<'a>,
        weight: &'a Tensor<f32>,
        hidden_size: usize,
        residual_scale: f32,
        epsilon: f32,
    }
}

kernel_struct! {
    #[kernel(add_rms_norm_backward)]
    struct AddRmsNormBackwardArguments<'a> {
        residual_gradient: &'a mut Tensor<f32>,
        sublayer_gradient: &'a mut Tensor<bf16>,
        output_gradients: [PartialRows<'a>; 2],
        input: &'a Tensor<f32>,
        weight: &'a Tensor<f32>,
        hidden_size: usize,
        residual_scale: f32,
        epsilon: f32,
    }
}

kernel_struct! {
    #[kernel(norm_weight_gradient)]
    struct NormWeightGradientArguments<'a> {
        partials: &'a mut Tensor<f32>,
        output_gradients: [PartialRows<'a>; 2],
        input: &'a Tensor<f32>,
        token_count: usize,
        hidden_size: usize,
        epsilon: f32,
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct NormProgram;

impl Program for NormProgram {
    fn create_source(self, _target: Target) -> ProgramSource {
        ProgramSource::new("norm.cu")
            .with_kernel::<AddRmsNormArguments>()
            .with_kernel::<AddRmsNormBackwardArguments>()
            .with_kernel::<NormWeightGradientArguments>()
    }
}

impl NormOps for Cuda {
    fn add_rms_norm(
        &self,
        residual: &Tensor<f32>,
        sublayer_output: Option<&Tensor<bf16>>,
        residual_scale: f32,
        norm: &RmsNorm<Self>,
    ) -> Result<AddNormOutput<Self>> {
        let token_count = residual.row_count();
        let hidden_size = residual.column_count();
        let mut output = AddNormOutput {
            residual: self.allocate_uninitialized(token_count, hidden_size)?,
            hidden_states: self.allocate_uninitialized(token_count, hidden_size)?,
        };
        let arguments = AddRmsNormArguments {
            updated_residual: &mut output.residual,
            output: &mut output.hidden_states,
            residual,
            sublayer_output: PartialRows::new(sublayer_output, token_count),
            weight: &norm.weight,
            hidden_size,
            residual_scale,
            epsilon: norm.epsilon,
        };
        let format_shape = || format!("{} rows into {token_count}", sublayer_output.map_or(0, Tensor::row_count));
        self.launch_labeled_kernel(
            NormProgram,
            LaunchConfig::per_row(token_count, hidden_size),
            arguments,
            format_shape,
        )?;
        Ok(output)
    }

    fn add_rms_norm_backward(
        &self,
        residual_gradient: &mut Tensor<f32>,
        output_gradient: &PartialSums<Self>,
        norm_input: &Tensor<f32>,
        residual_scale: f32,
        norm: &RmsNorm<Self>,
    ) -> Result<Tensor<bf16>> {
        let token_count = norm_input.row_count();
        let hidden_size = norm_input.column_count();
        let mut sublayer_gradient = self.allocate_uninitialized(token_count, hidden_size)?;
        let arguments = AddRmsNormBackwardArguments {
            residual_gradient,
            sublayer_gradient: &mut sublayer_gradient,
            output_gradients: PartialRows::from_partial_sums(output_gradient, token_count),
            input: norm_input,
            weight: &norm.weight,
            hidden_size,
            residual_scale,
            epsilon: norm.epsilon,
        };
        self.launch_kernel(NormProgram, LaunchConfig::per_row(token_count, hidden_size), arguments)?;
        Ok(sublayer_gradient)
    }

    fn accumulate_norm_weight_gradient(
        &self,
        weight_gradient: &mut Tensor<f32>,
        output_gradient: &PartialSums<Self>,
        norm_input: &Tensor<f32>,
        norm: &RmsNorm<Self>,
    ) -> Result<()> {
        let token_count = norm_input.row_count();
        let hidden_size = norm_input.column_count();
        assert_eq!(weight_gradient.element_count(), hidden_size);
        let partial_count = get_norm_partial_count(token_count);
        let mut partials = self.allocate_zeros(partial_count, hidden_size)?;
        let arguments = NormWeightGradientArguments {
            partials: &mut partials,
            output_gradients: PartialRows::from_partial_sums(output_gradient, token_count),
            input: norm_input,
            token_count,
            hidden_size,
            epsilon: norm.epsilon,
        };
        self.launch_kernel(NormProgram, LaunchConfig::per_row(partial_count, hidden_size), arguments)?;
        self.accumulate_partials(weight_gradient, &partials)
    }
}
