//! Dense and grouped GEMMs with fused LoRA and SwiGLU, their gradients, and the quantization of their inputs.

use half::bf16;
use nvfp4::Recipe;

use crate::error::Result;
use crate::matrix::{Matrix, MatrixOps, WIDTH_ALIGNMENT, WeightFormat};
use crate::moe::Routing;
use crate::tensor::{Tensor, TensorOps};

/// The operands of `row_scale * global_scale * (input @ weights^T) + lora.input @ lora.weights^T`, which is
/// accumulated in that order.
///
/// With `routing` this is a grouped GEMM: output row `i` belongs to routed token `i` and uses the group of its expert.
/// An input then has one row per routed token or one row per token.
pub struct Gemm<'a, D: MatrixOps> {
    /// The left operand.
    pub input: &'a Tensor<D, bf16>,
    /// The right operand.
    pub weights: &'a Matrix<D>,
    /// Whether to multiply by `weights` and `lora.weights` instead of their transposes, as the backward pass does.
    pub transposed: bool,
    /// The assignment of output rows to groups.
    pub routing: Option<&'a Routing<D>>,
    /// The LoRA term. It is added to the `f32` accumulators, so small updates are not rounded away.
    pub lora: Option<LoraTerm<'a, D>>,
    /// A scale for each row of `input`. Only forward GEMMs with NVFP4 weights accept it.
    pub row_scales: Option<&'a Tensor<D, f32>>,
    /// A final scale for each output column. Only GEMMs with bf16 weights accept it.
    pub column_scales: Option<&'a Tensor<D, f32>>,
}

/// The low-rank term of a [`Gemm`].
pub struct LoraTerm<'a, D: MatrixOps> {
    /// The low-rank activations, with one row per routed token or per token.
    pub input: &'a Tensor<D, bf16>,
    /// A bf16 matrix. If it has one group, all experts share that group.
    pub weights: &'a Matrix<D>,
}

impl<'a, D: MatrixOps> Gemm<'a, D> {
    /// Describes `input @ weights^T`.
    pub fn new_forward(input: &'a Tensor<D, bf16>, weights: &'a Matrix<D>) -> Self {
        Self { input, weights, transposed: false, routing: None, lora: None, row_scales: None, column_scales: None }
    }

    /// Describes `output_gradient @ weights`.
    pub fn new_backward(output_gradient: &'a Tensor<D, bf16>, weights: &'a Matrix<D>) -> Self {
        Self { transposed: true, ..Self::new_forward(output_gradient, weights) }
    }

    /// Returns M, the number of output rows.
    pub fn size_m(&self) -> usize {
        self.routing.map_or(self.input.row_count(), Routing::routed_token_count)
    }

    /// Returns N, the number of output columns, and asserts that the shapes of all operands agree.
    pub fn size_n(&self) -> usize {
        let get_k_and_n = |matrix: &Matrix<D>| match self.transposed {
            false => (matrix.shape.column_count, matrix.shape.row_count),
            true => (matrix.shape.row_count, matrix.shape.column_count),
        };
        let (size_k, size_n) = get_k_and_n(self.weights);
        assert_eq!(size_k, self.size_k());
        assert!(size_k.is_multiple_of(WIDTH_ALIGNMENT));
        assert_eq!(self.weights.shape.group_count, self.routing.map_or(1, Routing::expert_count));
        assert!(self.size_m().is_multiple_of(self.input.row_count()));
        if let Some(scales) = self.column_scales {
            assert_eq!(scales.element_count(), size_n);
            assert_eq!(self.weights.format, WeightFormat::Bf16);
        }
        if let Some(scales) = self.row_scales {
            assert_eq!(scales.element_count(), self.input.row_count());
            assert_eq!(self.weights.format, WeightFormat::Nvfp4);
            assert!(!self.transposed);
        }
        if let Some(LoraTerm { input, weights }) = self.lora {
            assert_eq!(get_k_and_n(weights), (input.column_count(), size_n));
            assert!(self.size_m().is_multiple_of(input.row_count()));
            assert_eq!(weights.format, WeightFormat::Bf16);
            assert!([1, self.weights.shape.group_count].contains(&weights.shape.group_count));
        }
        size_n
    }

    /// Returns K, the size of the reduced dimension.
    pub fn size_k(&self) -> usize {
        self.input.column_count()
    }
}

/// The first element of a block of a block-diagonal matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockStart {
    /// The first row of the block.
    pub row: usize,
    /// The first column of the block.
    pub column: usize,
}

/// The operands of `weight_gradient[group] += output_gradient^T @ input`, summed over the routed tokens of each group
/// in ascending order.
///
/// Columns of the operands beyond the dimensions of the gradient are padding and are ignored.
pub struct WeightGradientGemm<'a, D: TensorOps> {
    /// The gradient of the output of the forward GEMM.
    pub output_gradient: &'a Tensor<D, bf16>,
    /// The input of the forward GEMM.
    pub input: &'a Tensor<D, bf16>,
    /// The routing of the forward GEMM. Without it there is one group, and either operand may still have one row per
    /// routed token.
    pub routing: Option<&'a Routing<D>>,
    /// The starts of all blocks but the first, if the weight is block-diagonal; at most two. Elements outside the
    /// blocks get no gradient.
    pub block_starts: &'a [BlockStart],
}

/// The dimensions of a [`WeightGradientGemm`] and its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WeightGradientShape {
    /// The number of summed rows, over all groups.
    pub routed_token_count: usize,
    /// The number of groups.
    pub group_count: usize,
    /// The number of rows of one group's gradient.
    pub row_count: usize,
    /// The number of columns of the gradient.
    pub column_count: usize,
    /// Whether [`WeightGradientGemm::routing`] is set.
    pub is_grouped: bool,
    /// Whether [`WeightGradientGemm::block_starts`] is not empty.
    pub is_block_diagonal: bool,
}

impl<D: TensorOps> WeightGradientGemm<'_, D> {
    /// Returns the number of summed rows, over all groups.
    pub fn routed_token_count(&self) -> usize {
        let dense_row_count = self.input.row_count().max(self.output_gradient.row_count());
        self.routing.map_or(dense_row_count, Routing::routed_token_count)
    }

    /// Returns the dimensions of accumulating into `weight_gradient`, and asserts that the operands are wide enough.
    pub fn get_shape(&self, weight_gradient: &Tensor<D, f32>) -> WeightGradientShape {
        let group_count = self.routing.map_or(1, Routing::expert_count);
        let row_count = weight_gradient.row_count() / group_count;
        assert!(row_count <= self.output_gradient.column_count());
        assert!(weight_gradient.column_count() <= self.input.column_count());
        WeightGradientShape {
            routed_token_count: self.routed_token_count(),
            group_count,
            row_count,
            column_count: weight_gradient.column_count(),
            is_grouped: self.routing.is_some(),
            is_block_diagonal: !self.block_starts.is_empty(),
        }
    }
}

/// Activations in NVFP4, with one global scale per row.
pub struct QuantizedRows<D: TensorOps> {
    /// The values `code * block_scale`, which are exact in bf16.
    pub values: Tensor<D, bf16>,
    /// The `[row_count, 1]` global scales. The scale of a row with a non-finite element is NaN.
    pub scales: Tensor<D, f32>,
}

/// The result of [`GemmOps::run_gemm_swiglu`].
pub struct SwigluOutput<D: TensorOps> {
    /// `routing_weight * silu(gate) * up`, computed from gate and up rounded to bf16.
    pub activation: Tensor<D, bf16>,
    /// The concatenated gate and up projections, if `save_gate_up` was set.
    pub gate_up: Option<Tensor<D, bf16>>,
}

/// The result of [`GemmOps::swiglu_backward`].
pub struct SwigluGradients<D: TensorOps> {
    /// The gradient of the concatenated gate and up projections.
    pub gate_up: Tensor<D, bf16>,
    /// The gradient of each routed token's routing weight.
    pub topk_weights: Tensor<D, f32>,
}

/// Matrix multiplications.
pub trait GemmOps: MatrixOps {
    /// Quantizes each row of `input` as the reference quantizer in [`nvfp4`] quantizes a matrix.
    fn quantize_rows(&self, input: &Tensor<Self, bf16>, recipe: Recipe) -> Result<QuantizedRows<Self>>;

    /// Returns the result of [`GemmOps::quantize_rows`] with each row multiplied by its scale and rounded to bf16.
    fn fake_quantize_rows(&self, input: &Tensor<Self, bf16>, recipe: Recipe) -> Result<Tensor<Self, bf16>>;

    /// Computes `gemm` and rounds the result to bf16.
    fn run_gemm(&self, gemm: Gemm<Self>) -> Result<Tensor<Self, bf16>>;

    /// Computes the dense `input @ weights^T` with bf16 `weights`, and returns the `f32` accumulators.
    fn run_gemm_f32(&self, input: &Tensor<Self, bf16>, weights: &Matrix<Self>) -> Result<Tensor<Self, f32>>;

    /// Computes a forward `gemm` whose weights stack gate over up, then applies SwiGLU and the routing weight.
    fn run_gemm_swiglu(&self, gemm: Gemm<Self>, save_gate_up: bool) -> Result<SwigluOutput<Self>>;

    /// Backpropagates `activation_gradient` through the epilogue of [`GemmOps::run_gemm_swiglu`].
    fn swiglu_backward(
        &self,
        activation_gradient: &Tensor<Self, bf16>,
        gate_up: &Tensor<Self, bf16>,
        routing: Option<&Routing<Self>>,
    ) -> Result<SwigluGradients<Self>>;

    /// Adds the result of `gemm` to the `[group_count * row_count, column_count]` `weight_gradient`.
    fn accumulate_weight_gradient(
        &self,
        weight_gradient: &mut Tensor<Self, f32>,
        gemm: WeightGradientGemm<Self>,
    ) -> Result<()>;

    /// Backpropagates through LoRA's B: returns the result of `input_gradient_gemm`, which has column scales, and
    /// adds the result of `weight_gradient_gemm` to `weight_gradient`.
    ///
    /// Both GEMMs have the same routing and read the same output gradient, so a back end may fuse them.
    fn lora_b_backward(
        &self,
        input_gradient_gemm: Gemm<Self>,
        weight_gradient: &mut Tensor<Self, f32>,
        weight_gradient_gemm: WeightGradientGemm<Self>,
    ) -> Result<Tensor<Self, bf16>> {
        self.accumulate_weight_gradient(weight_gradient, weight_gradient_gemm)?;
        self.run_gemm(input_gradient_gemm)
    }
}
