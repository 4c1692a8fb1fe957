//! The low-rank update of one linear layer: `output += B (scales * (A input))`.
//!
//! The update is a separate term of the base GEMM's f32 accumulation, because adding it to bf16 weights would round
//! small updates away.

use distributed::{ParallelRank, ShardDimension, ShardedTensorSpec};
use ops::{
    BlockStart, Device, Gemm, LORA_RANK_ALIGNMENT, LoraTerm, Matrix, MatrixShape, Result, Routing, Tensor,
    WeightFormat, WeightGradientGemm, bf16,
};

use super::spec::{AdapterMode, LoraSpec};
use crate::weights::Parameter;

/// One rank's shards of A and B on the host.
pub(crate) struct LoraValues {
    pub lora_a: Vec<f32>,
    pub lora_b: Vec<f32>,
}

/// A or B of one linear layer.
pub(super) struct LoraMatrix<D: Device> {
    /// The bf16 copy that GEMMs read.
    pub weights: Matrix<D>,
    /// The f32 copy, in [`AdapterMode::Training`] only.
    pub master: Option<Parameter<D>>,
}

/// One rank's LoRA weights of one linear layer.
pub(crate) struct LoraLayer<D: Device> {
    pub(super) spec: LoraSpec,
    pub(super) lora_a: LoraMatrix<D>,
    pub(super) lora_b: LoraMatrix<D>,
    /// `alpha / rank` for each index of the padded rank.
    scales: Tensor<D, f32>,
    /// The start of each diagonal block of B but the first, if the modules have separate A matrices.
    block_starts: Vec<BlockStart>,
}

impl<D: Device> LoraMatrix<D> {
    fn new(
        device: &D,
        local_values: Option<&[f32]>,
        spec: ShardedTensorSpec,
        rank: ParallelRank,
        mode: AdapterMode,
    ) -> Result<Self> {
        let local_shape = spec.get_local_shape(rank);
        let shape = MatrixShape {
            group_count: local_shape.group_count,
            row_count: local_shape.row_count.next_multiple_of(LORA_RANK_ALIGNMENT),
            column_count: local_shape.column_count.next_multiple_of(LORA_RANK_ALIGNMENT),
            part_count: 1,
        };
        let master = Parameter::new(device, local_values, spec, rank)?;
        let mut weights = device.allocate_matrix(shape, WeightFormat::Bf16)?;
        device.copy_master_to_matrix(&mut weights, &master.values)?;
        Ok(Self { weights, master: (mode == AdapterMode::Training).then_some(master) })
    }

    /// Returns `routing` unless all experts share this matrix, which is then applied once per token.
    fn filter_routing<'a>(&self, routing: Option<&'a Routing<D>>) -> Option<&'a Routing<D>> {
        routing.filter(|routing| routing.expert_count() == self.weights.shape.group_count)
    }
}

impl<D: Device> LoraLayer<D> {
    /// Uploads `local_values`, or zeros for `None`. `shard_dimension` is that of the base weights.
    pub fn new(
        device: &D,
        rank: ParallelRank,
        spec: LoraSpec,
        shard_dimension: ShardDimension,
        local_values: Option<&LoraValues>,
        mode: AdapterMode,
    ) -> Result<Self> {
        let tensors = spec.get_tensor_specs(shard_dimension);
        let mut scales = Vec::new();
        let mut block_starts = Vec::new();
        let mut first_row = 0;
        for (config, region) in spec.rank_configs.iter().zip(tensors.lora_b.get_local_regions(rank)) {
            if first_row > 0 {
                block_starts.push(BlockStart { row: first_row, column: scales.len() });
            }
            scales.resize(scales.len() + config.rank, config.scale() as f32);
            first_row += region.rows.len();
        }
        scales.resize(scales.len().next_multiple_of(LORA_RANK_ALIGNMENT), 0.0);
        Ok(Self {
            lora_a: LoraMatrix::new(device, local_values.map(|values| &values.lora_a[..]), tensors.lora_a, rank, mode)?,
            lora_b: LoraMatrix::new(device, local_values.map(|values| &values.lora_b[..]), tensors.lora_b, rank, mode)?,
            scales: device.upload(&scales, scales.len())?,
            block_starts,
            spec,
        })
    }

    /// Computes `scales * (A input)`, the input of [`Self::get_forward_term`].
    pub fn apply_lora_a(
        &self,
        device: &D,
        input: &Tensor<D, bf16>,
        routing: Option<&Routing<D>>,
    ) -> Result<Tensor<D, bf16>> {
        device.run_gemm(Gemm {
            routing: self.lora_a.filter_routing(routing),
            column_scales: Some(&self.scales),
            ..Gemm::new_forward(input, &self.lora_a.weights)
        })
    }

    /// Returns the term that adds the update to the forward GEMM of the base weights.
    pub fn get_forward_term<'a>(&'a self, lora_a_output: &'a Tensor<D, bf16>) -> LoraTerm<'a, D> {
        LoraTerm { input: lora_a_output, weights: &self.lora_b.weights }
    }

    /// Accumulates the gradients of A and B, and returns the gradient of `input`. `base_gemm` is the backward GEMM of
    /// the base weights.
    pub fn run_backward(
        &mut self,
        device: &D,
        base_gemm: Gemm<D>,
        input: &Tensor<D, bf16>,
        lora_a_output: &Tensor<D, bf16>,
    ) -> Result<Tensor<D, bf16>> {
        let output_gradient = base_gemm.input;
        let routing = self.lora_b.filter_routing(base_gemm.routing);
        let lora_a_output_gradient = device.lora_b_backward(
            Gemm {
                routing,
                column_scales: Some(&self.scales),
                ..Gemm::new_backward(output_gradient, &self.lora_b.weights)
            },
            get_gradient(device, &mut self.lora_b.master)?,
            WeightGradientGemm { output_gradient, input: lora_a_output, routing, block_starts: &self.block_starts },
        )?;
        let routing = self.lora_a.filter_routing(base_gemm.routing);
        device.accumulate_weight_gradient(
            get_gradient(device, &mut self.lora_a.master)?,
            WeightGradientGemm { output_gradient: &lora_a_output_gradient, input, routing, block_starts: &[] },
        )?;
        let lora = LoraTerm { input: &lora_a_output_gradient, weights: &self.lora_a.weights };
        device.run_gemm(Gemm { lora: Some(lora), ..base_gemm })
    }
}

fn get_gradient<'a, D: Device>(device: &D, master: &'a mut Option<Parameter<D>>) -> Result<&'a mut Tensor<D, f32>> {
    master.as_mut().expect("the backward pass requires an adapter in training mode").get_or_allocate_gradient(device)
}
