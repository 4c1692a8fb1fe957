//! The shapes of weight matrices and GEMMs.

use common::RngKey;
use half::bf16;
use nvfp4::Recipe;

use super::device::{MetaDevice, MetaTensor};
use super::memory_tracker::Allocation;
use crate::error::Result;
use crate::gemm::{Gemm, GemmOps, QuantizedRows, SwigluGradients, SwigluOutput, WeightGradientGemm};
use crate::matrix::{HostMatrix, Matrix, MatrixOps, MatrixShape, WeightFormat};
use crate::moe::Routing;
use crate::profile::WorkspaceQuery;
use crate::tensor::TensorOps;

impl MatrixOps for MetaDevice {
    type MatrixData = Allocation;

    fn allocate_matrix(&self, shape: MatrixShape, format: WeightFormat) -> Result<Matrix<Self>> {
        let global_scale_bytes = shape.group_count * shape.part_count * size_of::<f32>();
        Ok(Matrix { shape, format, data: self.allocate_bytes(shape.byte_count(format) + global_scale_bytes)? })
    }

    fn write_matrix_group(&self, matrix: &mut Matrix<Self>, _: usize, _: &HostMatrix) -> Result<()> {
        self.record_workspace(WorkspaceQuery::MatrixTransfer { shape: matrix.shape, format: matrix.format })
    }

    fn read_matrix_group(&self, matrix: &Matrix<Self>, _: usize) -> Result<HostMatrix> {
        let Matrix { shape, format, .. } = *matrix;
        self.record_workspace(WorkspaceQuery::MatrixTransfer { shape, format })?;
        let weight_count = shape.row_count * shape.column_count;
        let create_part = |_| nvfp4::Packed {
            codes: vec![0; weight_count / shape.part_count / 2],
            scales: vec![0; weight_count / shape.part_count / nvfp4::BLOCK_SIZE],
            global_scale: 1.0,
        };
        Ok(match format {
            WeightFormat::Bf16 => HostMatrix::Bf16(bytemuck::zeroed_vec(weight_count)),
            WeightFormat::Nvfp4 => HostMatrix::Nvfp4((0..shape.part_count).map(create_part).collect()),
        })
    }

    fn copy_master_to_matrix(&self, _: &mut Matrix<Self>, _: &MetaTensor<f32>) -> Result<()> {
        Ok(())
    }

    fn quantize_master_to_matrix(&self, _: &mut Matrix<Self>, _: &MetaTensor<f32>, _: Recipe) -> Result<()> {
        Ok(())
    }

    fn randomize_matrix(&self, _: &mut Matrix<Self>, _: RngKey, _: f32) -> Result<()> {
        Ok(())
    }
}

impl GemmOps for MetaDevice {
    fn quantize_rows(&self, input: &MetaTensor<bf16>, _: Recipe) -> Result<QuantizedRows<Self>> {
        Ok(QuantizedRows { values: self.allocate_like(input)?, scales: self.allocate_zeros(input.row_count(), 1)? })
    }

    fn fake_quantize_rows(&self, input: &MetaTensor<bf16>, _: Recipe) -> Result<MetaTensor<bf16>> {
        self.allocate_like(input)
    }

    fn run_gemm(&self, gemm: Gemm<Self>) -> Result<MetaTensor<bf16>> {
        self.allocate_zeros(gemm.size_m(), gemm.size_n())
    }

    fn run_gemm_f32(&self, input: &MetaTensor<bf16>, weights: &Matrix<Self>) -> Result<MetaTensor<f32>> {
        self.allocate_zeros(input.row_count(), Gemm::new_forward(input, weights).size_n())
    }

    fn run_gemm_swiglu(&self, gemm: Gemm<Self>, save_gate_up: bool) -> Result<SwigluOutput<Self>> {
        let size_m = gemm.size_m();
        let size_n = gemm.size_n();
        Ok(SwigluOutput {
            activation: self.allocate_zeros(size_m, size_n / 2)?,
            gate_up: save_gate_up.then(|| self.allocate_zeros(size_m, size_n)).transpose()?,
        })
    }

    fn swiglu_backward(
        &self,
        _: &MetaTensor<bf16>,
        gate_up: &MetaTensor<bf16>,
        _: Option<&Routing<Self>>,
    ) -> Result<SwigluGradients<Self>> {
        Ok(SwigluGradients {
            gate_up: self.allocate_like(gate_up)?,
            topk_weights: self.allocate_zeros(gate_up.row_count(), 1)?,
        })
    }

    fn accumulate_weight_gradient(
        &self,
        weight_gradient: &mut MetaTensor<f32>,
        gemm: WeightGradientGemm<Self>,
    ) -> Result<()> {
        self.record_workspace(WorkspaceQuery::WeightGradient(gemm.get_shape(weight_gradient)))
    }

    fn lora_b_backward(
        &self,
        input_gradient_gemm: Gemm<Self>,
        weight_gradient: &mut MetaTensor<f32>,
        weight_gradient_gemm: WeightGradientGemm<Self>,
    ) -> Result<MetaTensor<bf16>> {
        let query = WorkspaceQuery::LoraBBackward {
            weight_gradient: weight_gradient_gemm.get_shape(weight_gradient),
            size_m: input_gradient_gemm.size_m(),
            size_n: input_gradient_gemm.size_n(),
            size_k: input_gradient_gemm.size_k(),
        };
        let input_gradient = self.run_gemm(input_gradient_gemm)?;
        self.record_workspace(query)?;
        Ok(input_gradient)
    }
}
