//! The AdamW update and the gradient norm.

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::tensor::{Tensor, TensorOps};

/// The coefficients of one AdamW step.
#[repr(C)]
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable, Serialize, Deserialize)]
pub struct AdamWUpdate {
    /// The multiplier that is applied to the gradient first, for clipping.
    pub gradient_scale: f32,
    /// The decay rate of the first moment.
    pub beta1: f32,
    /// The decay rate of the second moment.
    pub beta2: f32,
    /// The learning rate divided by the bias correction of the first moment.
    pub step_size: f32,
    /// The reciprocal of the bias correction of the second moment.
    pub inverse_bias_correction2: f32,
    /// The term that is added to the square root of the second moment.
    pub epsilon: f32,
    /// The multiplier of the weights that implements weight decay: `1 - learning_rate * weight_decay`.
    pub weight_decay_scale: f32,
}

/// The training state of one parameter. All tensors have the shape of the parameter.
pub struct OptimizerState<D: TensorOps> {
    /// The sum of the gradients since the last optimizer step.
    pub gradient: Tensor<D, f32>,
    /// Adam's moving average of the gradient.
    pub first_moment: Tensor<D, f32>,
    /// Adam's moving average of the squared gradient.
    pub second_moment: Tensor<D, f32>,
}

/// The operations of an optimizer step.
pub trait OptimizerOps: TensorOps {
    /// Returns the sum of the squares of all elements of `tensors`.
    fn sum_squares(&self, tensors: &[&Tensor<Self, f32>]) -> Result<f64>;

    /// Updates `master_weights` and the moments in `state`, and zeroes `state.gradient`.
    fn apply_adamw(
        &self,
        master_weights: &mut Tensor<Self, f32>,
        state: &mut OptimizerState<Self>,
        update: AdamWUpdate,
    ) -> Result<()>;
}
