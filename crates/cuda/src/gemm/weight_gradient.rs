//! The launches of `gemm/weight_gradient.cu`, alone and fused with the backward GEMM through LoRA's B.

use ops::{
    BlockStart, Gemm, LORA_RANK_ALIGNMENT, Result, TensorOps, WIDTH_ALIGNMENT, WeightGradientGemm, WeightGradientShape,
    bf16,
};

use super::launch::get_row_multiplier;
use crate::device::{Cuda, Matrix, Tensor};
use crate::runtime::{LaunchConfig, Program, ProgramSource, Target, kernel_struct};

/// The columns of the wide operand per block.
const WIDE_COLUMNS: usize = 128;

kernel_struct! {
    struct GradientOperand<'a> {
        values: &'a Tensor<bf16>,
        row_multiplier: u64,
        column_count: usize,
        valid_column_count: usize,
        gradient_stride: usize,
    }
}

kernel_struct! {
    struct BlockStarts {
        wide: [usize; 2],
        narrow: [usize; 2],
    }
}

kernel_struct! {
    #[kernel(weight_gradient)]
    struct WeightGradientArguments<'a> {
        gradient: &'a mut Tensor<f32>,
        sorted_token_ids: Option<&'a Tensor<u32>>,
        expert_offsets: Option<&'a Tensor<u32>>,
        wide: GradientOperand<'a>,
        narrow: GradientOperand<'a>,
        routed_token_count: usize,
        block_starts: BlockStarts,
        lora_b: Option<&'a Tensor<u8>>,
        lora_partials: Option<&'a mut Tensor<bf16>>,
    }
}

kernel_struct! {
    #[kernel(reduce_lora_b_partials)]
    struct ReduceLoraBPartialsArguments<'a> {
        output: &'a mut Tensor<bf16>,
        partials: &'a Tensor<bf16>,
        sorted_token_ids: Option<&'a Tensor<u32>>,
        column_scales: Option<&'a Tensor<f32>>,
        routed_token_count: usize,
        partial_count: usize,
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct WeightGradientProgram {
    /// The columns of the narrow operand per block.
    narrow_columns: usize,
    fuses_lora_b: bool,
}

impl WeightGradientProgram {
    const FUSED: Self = Self { narrow_columns: LORA_RANK_ALIGNMENT, fuses_lora_b: true };
    pub const VARIANTS: [Self; 4] = [Self::new_unfused(16), Self::new_unfused(64), Self::new_unfused(128), Self::FUSED];

    const fn new_unfused(narrow_columns: usize) -> Self {
        Self { narrow_columns, fuses_lora_b: false }
    }
}

impl Program for WeightGradientProgram {
    fn create_source(self, target: Target) -> ProgramSource {
        let shared_bytes = (2 + self.narrow_columns.div_ceil(64)) * (24 << 10);
        ProgramSource::new("gemm/weight_gradient.cu")
            .with_kernel::<WeightGradientArguments>()
            .with_define("NARROW_COLUMNS", self.narrow_columns)
            .with_define("FUSE_LORA_B", u8::from(self.fuses_lora_b))
            .with_tensor_cores(target.is_hopper && self.narrow_columns > 64, shared_bytes)
    }

    fn list_related_variants(self, _target: Target) -> Vec<Self> {
        Self::VARIANTS.to_vec()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct LoraBPartialsProgram;

impl Program for LoraBPartialsProgram {
    fn create_source(self, _target: Target) -> ProgramSource {
        ProgramSource::new("gemm/lora_b_partials.cu").with_kernel::<ReduceLoraBPartialsArguments>()
    }
}

/// The assignment of a weight gradient to thread blocks.
struct Tiling {
    /// Whether the wide operand is the output gradient, whose columns are the rows of the weight gradient.
    is_output_gradient_wide: bool,
    narrow_columns: usize,
    wide_block_count: usize,
    narrow_block_count: usize,
    /// The split-K factor: the number of partial gradients, or 1.
    split_count: usize,
}

impl Tiling {
    fn new(shape: WeightGradientShape) -> Self {
        let WeightGradientShape { row_count, column_count, is_block_diagonal, .. } = shape;
        let is_large =
            !is_block_diagonal && row_count.min(column_count) >= 128 && column_count.is_multiple_of(WIDTH_ALIGNMENT);
        let is_output_gradient_wide = is_large || row_count >= column_count || is_block_diagonal;
        let wide_size = if is_output_gradient_wide { row_count } else { column_count };
        let narrow_size = if is_output_gradient_wide { column_count } else { row_count };
        let narrow_columns = match narrow_size {
            _ if is_large => 128,
            ..=16 => 16,
            _ => 64,
        };
        let wide_block_count = wide_size.div_ceil(WIDE_COLUMNS);
        let narrow_block_count = narrow_size.div_ceil(narrow_columns);
        // A single group gives few blocks, so its rows are split. The split determines the summation order, and
        // therefore must not depend on the GPU.
        let max_split_count = if shape.is_grouped { 1 } else { 384 / (wide_block_count * narrow_block_count) };
        let split_count = (shape.routed_token_count / 256).min(max_split_count).max(1);
        Self { is_output_gradient_wide, narrow_columns, wide_block_count, narrow_block_count, split_count }
    }
}

pub fn get_weight_gradient_workspace_bytes(shape: WeightGradientShape) -> usize {
    match Tiling::new(shape).split_count {
        1 => 0,
        split_count => split_count * shape.row_count * shape.column_count * size_of::<f32>(),
    }
}

/// Returns the number of partial sums per output of the fused backward GEMM through LoRA's B, or `None` if that GEMM
/// runs separately. At a low rank both GEMMs are bound by reading the output gradient, so one pass computes both.
pub fn get_lora_b_partial_count(
    routed_token_count: usize,
    size_m: usize,
    size_n: usize,
    size_k: usize,
) -> Option<usize> {
    (size_n == LORA_RANK_ALIGNMENT && size_m == routed_token_count).then(|| size_k.div_ceil(WIDE_COLUMNS))
}

pub fn get_lora_b_backward_workspace_bytes(
    shape: WeightGradientShape,
    size_m: usize,
    size_n: usize,
    size_k: usize,
) -> usize {
    let partial_count = get_lora_b_partial_count(shape.routed_token_count, size_m, size_n, size_k).unwrap_or(0);
    partial_count * size_m * LORA_RANK_ALIGNMENT * size_of::<bf16>() + get_weight_gradient_workspace_bytes(shape)
}

/// The operands of the GEMM through LoRA's B, when it is fused into the weight gradient.
pub struct FusedLoraB<'a> {
    weights: &'a Matrix,
    partials: &'a mut Tensor<bf16>,
}

impl Cuda {
    pub(super) fn launch_weight_gradient(
        &self,
        weight_gradient: &mut Tensor<f32>,
        gemm: &WeightGradientGemm<Self>,
        fused_lora_b: Option<FusedLoraB>,
    ) -> Result<()> {
        let shape = gemm.get_shape(weight_gradient);
        let WeightGradientShape { routed_token_count, group_count, row_count, column_count, .. } = shape;
        let tiling = Tiling::new(shape);
        let describe_operand = |values, valid_column_count, gradient_stride| GradientOperand {
            values,
            row_multiplier: get_row_multiplier(values, routed_token_count),
            column_count: values.column_count(),
            valid_column_count,
            gradient_stride,
        };
        let mut wide = describe_operand(gemm.output_gradient, row_count, column_count);
        let mut narrow = describe_operand(gemm.input, column_count, 1);
        if !tiling.is_output_gradient_wide {
            std::mem::swap(&mut wide, &mut narrow);
        }
        let missing_block = BlockStart { row: i32::MAX as usize, column: i32::MAX as usize };
        let block_starts = [0, 1].map(|index| gemm.block_starts.get(index).copied().unwrap_or(missing_block));
        let mut partials = match tiling.split_count {
            1 => None,
            split_count => Some(self.allocate_zeros(split_count, weight_gradient.element_count())?),
        };
        let program = match fused_lora_b {
            Some(_) => WeightGradientProgram::FUSED,
            None => WeightGradientProgram::new_unfused(tiling.narrow_columns),
        };
        let arguments = WeightGradientArguments {
            gradient: partials.as_mut().unwrap_or(weight_gradient),
            sorted_token_ids: gemm.routing.map(|routing| &routing.sorted_token_ids),
            expert_offsets: gemm.routing.map(|routing| &routing.expert_offsets),
            wide,
            narrow,
            routed_token_count,
            block_starts: BlockStarts {
                wide: block_starts.map(|start| start.row),
                narrow: block_starts.map(|start| start.column),
            },
            lora_b: fused_lora_b.as_ref().map(|fused| &fused.weights.data.bytes),
            lora_partials: fused_lora_b.map(|fused| fused.partials),
        };
        let grid = [tiling.narrow_block_count, tiling.wide_block_count, group_count * tiling.split_count];
        let format_shape = || format!("{routed_token_count} x {row_count} x {column_count}");
        self.launch_labeled_kernel(program, LaunchConfig::with_grid(grid, 128), arguments, format_shape)?;
        partials.map_or(Ok(()), |partials| self.accumulate_partials(weight_gradient, &partials))
    }

    /// Computes both GEMMs of `lora_b_backward` in one pass over the output gradient.
    pub(super) fn launch_fused_lora_b_backward(
        &self,
        input_gradient_gemm: &Gemm<Self>,
        weight_gradient: &mut Tensor<f32>,
        weight_gradient_gemm: &WeightGradientGemm<Self>,
        partial_count: usize,
    ) -> Result<Tensor<bf16>> {
        let routed_token_count = input_gradient_gemm.size_m();
        let mut output = self.allocate_uninitialized(routed_token_count, LORA_RANK_ALIGNMENT)?;
        let mut partials = self.allocate_uninitialized(partial_count * routed_token_count, LORA_RANK_ALIGNMENT)?;
        let fused_lora_b = FusedLoraB { weights: input_gradient_gemm.weights, partials: &mut partials };
        self.launch_weight_gradient(weight_gradient, weight_gradient_gemm, Some(fused_lora_b))?;
        let arguments = ReduceLoraBPartialsArguments {
            output: &mut output,
            partials: &partials,
            sorted_token_ids: input_gradient_gemm.routing.map(|routing| &routing.sorted_token_ids),
            column_scales: input_gradient_gemm.column_scales,
            routed_token_count,
            partial_count,
        };
        self.launch_kernel(LoraBPartialsProgram, LaunchConfig::per_element(2 * routed_token_count), arguments)?;
        Ok(output)
    }
}
