//! The implementation of [`GemmOps`].

use half::bf16;
use nvfp4::Recipe;
use ops::{Gemm, GemmOps, QuantizedRows, Result, Routing, SwigluGradients, SwigluOutput, WeightGradientGemm};

use super::epilogue::Epilogue;
use super::shared_rows::SharedRows;
use super::tiled::run_tiled_gemm;
use super::{quantize, swiglu, weight_gradient};
use crate::device::Cpu;
use crate::matrix::Matrix;
use crate::tensor::{Tensor, allocate_zeros};

impl GemmOps for Cpu {
    fn quantize_rows(&self, input: &Tensor<bf16>, recipe: Recipe) -> Result<QuantizedRows<Self>> {
        quantize::quantize_rows(input, recipe)
    }

    fn fake_quantize_rows(&self, input: &Tensor<bf16>, recipe: Recipe) -> Result<Tensor<bf16>> {
        quantize::fake_quantize_rows(input, recipe)
    }

    fn run_gemm(&self, gemm: Gemm<Self>) -> Result<Tensor<bf16>> {
        let mut output = allocate_zeros(gemm.size_m(), gemm.size_n())?;
        run_tiled_gemm(&self.kernels, &gemm, &Epilogue::Bf16(SharedRows::new(&mut output)));
        Ok(output)
    }

    fn run_gemm_f32(&self, input: &Tensor<bf16>, weights: &Matrix) -> Result<Tensor<f32>> {
        let gemm = Gemm::new_forward(input, weights);
        let mut output = allocate_zeros(gemm.size_m(), gemm.size_n())?;
        run_tiled_gemm(&self.kernels, &gemm, &Epilogue::F32(SharedRows::new(&mut output)));
        Ok(output)
    }

    fn run_gemm_swiglu(&self, gemm: Gemm<Self>, save_gate_up: bool) -> Result<SwigluOutput<Self>> {
        let mut activation = allocate_zeros(gemm.size_m(), gemm.size_n() / 2)?;
        let mut gate_up = save_gate_up.then(|| allocate_zeros(gemm.size_m(), gemm.size_n())).transpose()?;
        let epilogue = Epilogue::Swiglu {
            activation: SharedRows::new(&mut activation),
            gate_up: gate_up.as_mut().map(SharedRows::new),
        };
        run_tiled_gemm(&self.kernels, &gemm, &epilogue);
        Ok(SwigluOutput { activation, gate_up })
    }

    fn swiglu_backward(
        &self,
        activation_gradient: &Tensor<bf16>,
        gate_up: &Tensor<bf16>,
        routing: Option<&Routing<Self>>,
    ) -> Result<SwigluGradients<Self>> {
        swiglu::backpropagate_swiglu(activation_gradient, gate_up, routing)
    }

    fn accumulate_weight_gradient(&self, gradient: &mut Tensor<f32>, gemm: WeightGradientGemm<Self>) -> Result<()> {
        weight_gradient::accumulate_weight_gradient(&self.kernels, gradient, &gemm);
        Ok(())
    }
}
