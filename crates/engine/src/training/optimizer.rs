//! AdamW: its settings, and one rank's part of a step.

use model::Parameter;
use ops::{AdamWUpdate, Device};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// The settings of AdamW.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AdamWConfig {
    /// The learning rate.
    pub lr: f64,
    /// The decay rates of the first and the second moment.
    pub betas: [f64; 2],
    /// The term that is added to the square root of the second moment.
    pub eps: f64,
    /// Decoupled weight decay: each step shrinks weights by `lr * weight_decay`. Norm weights are exempt.
    pub weight_decay: f64,
    /// Gradient clipping: the maximum global L2 norm.
    pub max_grad_norm: f64,
}

impl Default for AdamWConfig {
    fn default() -> Self {
        Self { lr: 1e-5, betas: [0.9, 0.98], eps: 1e-8, weight_decay: 0.0, max_grad_norm: 1.0 }
    }
}

impl AdamWConfig {
    /// Rejects settings that are out of range.
    pub fn validate_values(&self) -> Result<()> {
        let require = |is_valid: bool, name, value: &dyn std::fmt::Debug, expected| match is_valid {
            true => Ok(()),
            false => Err(Error::from_invalid_value(name, format!("{value:?}"), expected)),
        };
        require((0.0..=1.0).contains(&self.lr), "lr", &self.lr, "from 0 to 1")?;
        let are_betas_valid = self.betas.iter().all(|beta| (0.0..1.0).contains(beta));
        require(are_betas_valid, "betas", &self.betas, "at least 0 and below 1")?;
        require((1e-30..=1.0).contains(&self.eps), "eps", &self.eps, "from 1e-30 to 1")?;
        let is_decay_valid = self.weight_decay >= 0.0 && self.lr * self.weight_decay < 1.0;
        require(is_decay_valid, "weight_decay", &self.weight_decay, "at least 0 and below 1 / lr")?;
        let is_norm_valid = self.max_grad_norm > 0.0 && self.max_grad_norm.is_finite();
        require(is_norm_valid, "max_grad_norm", &self.max_grad_norm, "a finite number above 0")
    }

    /// Returns the coefficients of optimizer step number `step`, counted from 1.
    pub(crate) fn create_update(&self, step: u64, gradient_norm: f64) -> AdamWUpdate {
        let [bias_correction1, bias_correction2] = self.betas.map(|beta| 1.0 - beta.powf(step as f64));
        AdamWUpdate {
            gradient_scale: (self.max_grad_norm / (gradient_norm + 1e-6)).min(1.0) as f32,
            beta1: self.betas[0] as f32,
            beta2: self.betas[1] as f32,
            step_size: (self.lr / bias_correction1) as f32,
            inverse_bias_correction2: bias_correction2.recip() as f32,
            epsilon: self.eps as f32,
            weight_decay_scale: (1.0 - self.lr * self.weight_decay) as f32,
        }
    }
}

/// Returns the size of the gradients and moments that `parameters` have not allocated yet.
pub fn get_missing_state_bytes<D: Device>(parameters: &[&mut Parameter<D>]) -> usize {
    let missing = parameters.iter().filter(|parameter| parameter.state.is_none());
    missing.map(|parameter| 3 * size_of::<f32>() * parameter.values.element_count()).sum()
}

pub fn allocate_state<D: Device>(device: &D, parameters: Vec<&mut Parameter<D>>) -> ops::Result<()> {
    parameters.into_iter().try_for_each(|parameter| parameter.get_or_allocate_state(device).map(drop))
}

pub fn zero_gradients<D: Device>(device: &D, parameters: Vec<&mut Parameter<D>>) -> ops::Result<()> {
    for state in parameters.into_iter().flat_map(|parameter| &mut parameter.state) {
        state.gradient = device.allocate_resident_zeros(state.gradient.row_count(), state.gradient.column_count())?;
    }
    Ok(())
}

/// Sums the gradients of parameters that several ranks hold. Returns this rank's part of the squared global norm, in
/// which each element counts once.
pub fn reduce_gradients<D: Device>(device: &D, mut parameters: Vec<&mut Parameter<D>>) -> ops::Result<f64> {
    parameters.iter_mut().try_for_each(|parameter| parameter.all_reduce_gradient(device))?;
    let counted = parameters.iter().filter(|parameter| parameter.is_first_replica());
    let gradients: Vec<_> = counted.flat_map(|parameter| &parameter.state).map(|state| &state.gradient).collect();
    if gradients.is_empty() { Ok(0.0) } else { device.sum_squares(&gradients) }
}

/// Updates the master weights and the moments, and zeroes the gradients.
pub fn apply_update<D: Device>(device: &D, parameters: Vec<&mut Parameter<D>>, update: AdamWUpdate) -> ops::Result<()> {
    for parameter in parameters {
        let weight_decay_scale = if parameter.is_norm_weight() { 1.0 } else { update.weight_decay_scale };
        let (values, state) = parameter.get_or_allocate_state(device)?;
        device.apply_adamw(values, state, AdamWUpdate { weight_decay_scale, ..update })?;
    }
    Ok(())
}
