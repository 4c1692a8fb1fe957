//! The shapes of the row-wise and element-wise operations: norms, sampling and the optimizer.

use half::bf16;

use super::device::{MetaDevice, MetaTensor};
use crate::device::Device;
use crate::error::Result;
use crate::norm::{AddNormOutput, NormOps, PartialSums, RmsNorm};
use crate::optimizer::{AdamWUpdate, OptimizerOps, OptimizerState};
use crate::profile::{DeviceProfile, WorkspaceQuery};
use crate::sampling::{Logits, SamplingOps, SamplingRow, TokenGradient, TokenScore};
use crate::tensor::TensorOps;

impl Device for MetaDevice {
    /// The profile of the type itself is neutral. [`MetaDevice::profile`] returns that of the simulated device.
    const PROFILE: DeviceProfile =
        DeviceProfile { default_batch_tokens: 512, supports_graphs: true, get_workspace_bytes: |_| 0 };
}

impl NormOps for MetaDevice {
    fn add_rms_norm(
        &self,
        residual: &MetaTensor<f32>,
        _: Option<&MetaTensor<bf16>>,
        _: f32,
        _: &RmsNorm<Self>,
    ) -> Result<AddNormOutput<Self>> {
        Ok(AddNormOutput { residual: self.allocate_like(residual)?, hidden_states: self.allocate_like(residual)? })
    }

    fn add_rms_norm_backward(
        &self,
        _: &mut MetaTensor<f32>,
        _: &PartialSums<Self>,
        norm_input: &MetaTensor<f32>,
        _: f32,
        _: &RmsNorm<Self>,
    ) -> Result<MetaTensor<bf16>> {
        self.allocate_like(norm_input)
    }

    fn accumulate_norm_weight_gradient(
        &self,
        _: &mut MetaTensor<f32>,
        _: &PartialSums<Self>,
        norm_input: &MetaTensor<f32>,
        _: &RmsNorm<Self>,
    ) -> Result<()> {
        self.record_workspace(WorkspaceQuery::NormWeightGradient {
            token_count: norm_input.row_count(),
            weight_size: norm_input.column_count(),
        })
    }
}

impl SamplingOps for MetaDevice {
    fn sample_tokens(&self, logits: &Logits<Self>, _: &MetaTensor<SamplingRow>) -> Result<MetaTensor<u32>> {
        self.allocate_zeros(logits.values.row_count(), 1)
    }

    fn compute_logprobs(&self, logits: &Logits<Self>, _: &MetaTensor<u32>) -> Result<MetaTensor<TokenScore>> {
        self.allocate_zeros(logits.values.row_count(), 1)
    }

    fn compute_logprobs_backward(
        &self,
        _: &MetaTensor<TokenGradient>,
        logits: &Logits<Self>,
        _: &MetaTensor<u32>,
        _: &MetaTensor<TokenScore>,
    ) -> Result<MetaTensor<bf16>> {
        self.allocate_like(logits.values)
    }
}

impl OptimizerOps for MetaDevice {
    fn sum_squares(&self, _: &[&MetaTensor<f32>]) -> Result<f64> {
        Ok(0.0)
    }

    fn apply_adamw(&self, _: &mut MetaTensor<f32>, _: &mut OptimizerState<Self>, _: AdamWUpdate) -> Result<()> {
        Ok(())
    }
}
