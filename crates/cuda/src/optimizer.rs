//! [`OptimizerOps`]: the gradient norm and AdamW.

use ops::{AdamWUpdate, OptimizerOps, OptimizerState, Result, TensorOps};

use crate::device::{Cuda, Tensor};
use crate::runtime::{DevicePointerMut, LaunchConfig, Program, ProgramSource, Target, kernel_struct};

/// The number of partial sums of squares per tensor. It determines the summation order.
const SUM_SQUARES_BLOCK_COUNT: usize = 1024;

kernel_struct! {
    #[kernel(sum_squares)]
    struct SumSquaresArguments<'a> {
        partials: DevicePointerMut<'a>,
        values: &'a Tensor<f32>,
        element_count: u64,
    }
}

kernel_struct! {
    #[kernel(apply_adamw)]
    struct AdamWArguments<'a> {
        master_weights: &'a mut Tensor<f32>,
        gradient: &'a mut Tensor<f32>,
        first_moment: &'a mut Tensor<f32>,
        second_moment: &'a mut Tensor<f32>,
        element_count: u64,
        gradient_scale: f32,
        beta1: f32,
        beta2: f32,
        step_size: f32,
        inverse_bias_correction2: f32,
        epsilon: f32,
        weight_decay_scale: f32,
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct OptimizerProgram;

impl Program for OptimizerProgram {
    fn create_source(self, _target: Target) -> ProgramSource {
        ProgramSource::new("optimizer.cu").with_kernel::<SumSquaresArguments>().with_kernel::<AdamWArguments>()
    }
}

impl OptimizerOps for Cuda {
    fn sum_squares(&self, tensors: &[&Tensor<f32>]) -> Result<f64> {
        let partials = self.allocate_uninitialized::<f32>(tensors.len(), SUM_SQUARES_BLOCK_COUNT)?;
        for (index, &values) in tensors.iter().enumerate() {
            let arguments = SumSquaresArguments {
                partials: DevicePointerMut::at_element(&partials, index * SUM_SQUARES_BLOCK_COUNT),
                values,
                element_count: values.element_count() as u64,
            };
            self.launch_kernel(OptimizerProgram, LaunchConfig::new(SUM_SQUARES_BLOCK_COUNT, 256), arguments)?;
        }
        Ok(self.download(&partials)?.into_iter().map(f64::from).sum())
    }

    fn apply_adamw(
        &self,
        master_weights: &mut Tensor<f32>,
        state: &mut OptimizerState<Self>,
        update: AdamWUpdate,
    ) -> Result<()> {
        let element_count = master_weights.element_count();
        let arguments = AdamWArguments {
            master_weights,
            gradient: &mut state.gradient,
            first_moment: &mut state.first_moment,
            second_moment: &mut state.second_moment,
            element_count: element_count as u64,
            gradient_scale: update.gradient_scale,
            beta1: update.beta1,
            beta2: update.beta2,
            step_size: update.step_size,
            inverse_bias_correction2: update.inverse_bias_correction2,
            epsilon: update.epsilon,
            weight_decay_scale: update.weight_decay_scale,
        };
        self.launch_kernel(OptimizerProgram, LaunchConfig::per_element(element_count), arguments)
    }
}
