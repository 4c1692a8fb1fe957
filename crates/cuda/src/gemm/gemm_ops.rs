//! The implementation of [`GemmOps`].

use nvfp4::Recipe;
use ops::{
    Gemm, GemmOps, QuantizedRows, Result, Routing, SwigluGradients, SwigluOutput, TensorOps, WeightGradientGemm, bf16,
};

use super::launch::GemmProgram;
use super::tile_config::Epilogue;
use super::weight_gradient::{LoraBPartialsProgram, WeightGradientProgram, get_lora_b_partial_count};
use crate::device::{Cuda, Matrix, Tensor};
use crate::runtime::{DevicePointerMut, LaunchConfig, Program, ProgramSource, Target, kernel_struct};

kernel_struct! {
    #[kernel(swiglu_backward)]
    struct SwigluBackwardArguments<'a> {
        gate_up_gradient: &'a mut Tensor<bf16>,
        topk_weight_gradient: &'a mut Tensor<f32>,
        activation_gradient: &'a Tensor<bf16>,
        gate_up: &'a Tensor<bf16>,
        topk_weights: Option<&'a Tensor<f32>>,
        row_count: usize,
        intermediate_size: usize,
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct SwigluBackwardProgram;

impl Program for SwigluBackwardProgram {
    fn create_source(self, _target: Target) -> ProgramSource {
        ProgramSource::new("gemm/swiglu_backward.cu").with_kernel::<SwigluBackwardArguments>()
    }
}

pub fn list_programs(target: Target) -> Vec<ProgramSource> {
    let mut sources: Vec<_> = GemmProgram::list_variants(target).map(|program| program.create_source(target)).collect();
    sources.extend(WeightGradientProgram::VARIANTS.map(|program| program.create_source(target)));
    sources.extend([LoraBPartialsProgram.create_source(target), SwigluBackwardProgram.create_source(target)]);
    sources
}

impl GemmOps for Cuda {
    fn quantize_rows(&self, input: &Tensor<bf16>, recipe: Recipe) -> Result<QuantizedRows<Self>> {
        let mut scales = self.allocate_uninitialized(input.row_count(), 1)?;
        let values = self.launch_quantize_rows(input, Some(&mut scales), recipe)?;
        Ok(QuantizedRows { values, scales })
    }

    fn fake_quantize_rows(&self, input: &Tensor<bf16>, recipe: Recipe) -> Result<Tensor<bf16>> {
        self.launch_quantize_rows(input, None, recipe)
    }

    fn run_gemm(&self, gemm: Gemm<Self>) -> Result<Tensor<bf16>> {
        let output = self.allocate_uninitialized(gemm.size_m(), gemm.size_n())?;
        self.launch_gemm(&gemm, Epilogue::Bf16, DevicePointerMut::new(&output), None)?;
        Ok(output)
    }

    fn run_gemm_f32(&self, input: &Tensor<bf16>, weights: &Matrix) -> Result<Tensor<f32>> {
        let output = self.allocate_uninitialized(input.row_count(), weights.shape.row_count)?;
        self.launch_gemm(&Gemm::new_forward(input, weights), Epilogue::F32, DevicePointerMut::new(&output), None)?;
        Ok(output)
    }

    fn run_gemm_swiglu(&self, gemm: Gemm<Self>, save_gate_up: bool) -> Result<SwigluOutput<Self>> {
        let activation = self.allocate_uninitialized(gemm.size_m(), gemm.size_n() / 2)?;
        let mut gate_up =
            save_gate_up.then(|| self.allocate_uninitialized(gemm.size_m(), gemm.size_n())).transpose()?;
        self.launch_gemm(&gemm, Epilogue::Swiglu, DevicePointerMut::new(&activation), gate_up.as_mut())?;
        Ok(SwigluOutput { activation, gate_up })
    }

    fn swiglu_backward(
        &self,
        activation_gradient: &Tensor<bf16>,
        gate_up: &Tensor<bf16>,
        routing: Option<&Routing<Self>>,
    ) -> Result<SwigluGradients<Self>> {
        let row_count = activation_gradient.row_count();
        let intermediate_size = activation_gradient.column_count();
        let mut gradients = SwigluGradients {
            gate_up: self.allocate_uninitialized(row_count, 2 * intermediate_size)?,
            topk_weights: self.allocate_uninitialized(row_count, 1)?,
        };
        let arguments = SwigluBackwardArguments {
            gate_up_gradient: &mut gradients.gate_up,
            topk_weight_gradient: &mut gradients.topk_weights,
            activation_gradient,
            gate_up,
            topk_weights: routing.map(|routing| &routing.topk_weights),
            row_count,
            intermediate_size,
        };
        self.launch_kernel(SwigluBackwardProgram, LaunchConfig::per_element(32 * row_count), arguments)?;
        Ok(gradients)
    }

    fn accumulate_weight_gradient(
        &self,
        weight_gradient: &mut Tensor<f32>,
        gemm: WeightGradientGemm<Self>,
    ) -> Result<()> {
        self.launch_weight_gradient(weight_gradient, &gemm, None)
    }

    fn lora_b_backward(
        &self,
        input_gradient_gemm: Gemm<Self>,
        weight_gradient: &mut Tensor<f32>,
        weight_gradient_gemm: WeightGradientGemm<Self>,
    ) -> Result<Tensor<bf16>> {
        let partial_count = get_lora_b_partial_count(
            weight_gradient_gemm.routed_token_count(),
            input_gradient_gemm.size_m(),
            input_gradient_gemm.size_n(),
            input_gradient_gemm.size_k(),
        );
        let Some(partial_count) = partial_count else {
            self.accumulate_weight_gradient(weight_gradient, weight_gradient_gemm)?;
            return self.run_gemm(input_gradient_gemm);
        };
        self.launch_fused_lora_b_backward(&input_gradient_gemm, weight_gradient, &weight_gradient_gemm, partial_count)
    }
}
