//! The launches that quantize master weights and activations to NVFP4.

use nvfp4::{BLOCK_SIZE, ErrorMetric, FourOverSix, Recipe};
use ops::{MatrixShape, Result, TensorOps, bf16};

use crate::device::{Cuda, Tensor};
use crate::runtime::{LaunchConfig, Program, ProgramSource, Target, kernel_struct};

/// The size of the master weights whose amax one launch computes. They must stay in the L2 cache until the next launch
/// quantizes them.
const BYTES_PER_LAUNCH: usize = 13 << 20;

kernel_struct! {
    struct RecipeOptions {
        uses_squared_error: bool,
        uses_fast_error: bool,
        max_scaled_value: f32,
    }
}

impl From<Recipe> for RecipeOptions {
    fn from(recipe: Recipe) -> Self {
        let options = if let Recipe::FourOverSix(options) = recipe { options } else { FourOverSix::default() };
        Self {
            uses_squared_error: options.error == ErrorMetric::Mse,
            uses_fast_error: options.fast_error,
            max_scaled_value: recipe.max_scaled_value(),
        }
    }
}

kernel_struct! {
    #[kernel(quantize_groups)]
    struct QuantizeGroupsArguments<'a> {
        matrix: &'a mut Tensor<u8>,
        global_scales: &'a mut Tensor<f32>,
        amax_bits: &'a mut Tensor<u32>,
        master_weights: &'a Tensor<f32>,
        first_quantized_group: usize,
        first_amax_group: usize,
        group_count: usize,
        row_count: usize,
        column_count: usize,
        part_count: usize,
        recipe: RecipeOptions,
    }
}

kernel_struct! {
    #[kernel(quantize_rows)]
    struct QuantizeRowsArguments<'a> {
        output: &'a mut Tensor<bf16>,
        row_scales: Option<&'a mut Tensor<f32>>,
        input: &'a Tensor<bf16>,
        column_count: usize,
        recipe: RecipeOptions,
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct QuantizeProgram {
    is_four_over_six: bool,
}

impl QuantizeProgram {
    fn from_recipe(recipe: Recipe) -> Self {
        Self { is_four_over_six: matches!(recipe, Recipe::FourOverSix(_)) }
    }
}

impl Program for QuantizeProgram {
    fn create_source(self, _target: Target) -> ProgramSource {
        ProgramSource::new("quantize.cu")
            .with_kernel::<QuantizeGroupsArguments>()
            .with_kernel::<QuantizeRowsArguments>()
            .with_define("FOUR_OVER_SIX", u8::from(self.is_four_over_six))
    }
}

pub(crate) fn list_programs(target: Target) -> Vec<ProgramSource> {
    [false, true].map(|is_four_over_six| QuantizeProgram { is_four_over_six }.create_source(target)).into()
}

impl Cuda {
    /// Quantizes `master_weights` into the `matrix` bytes and the `global_scales` of an NVFP4 matrix of `shape`.
    pub(crate) fn launch_quantize_groups(
        &self,
        matrix: &mut Tensor<u8>,
        global_scales: &mut Tensor<f32>,
        shape: MatrixShape,
        master_weights: &Tensor<f32>,
        recipe: Recipe,
    ) -> Result<()> {
        let MatrixShape { group_count, row_count, column_count, part_count } = shape;
        assert_eq!(master_weights.row_count(), group_count * row_count);
        assert_eq!(master_weights.column_count(), column_count);
        let mut amax_bits = self.allocate_zeros(group_count, 1)?;
        let group_size = row_count * column_count;
        let groups_per_launch = (BYTES_PER_LAUNCH / (group_size * size_of::<f32>())).max(1);
        let grid = [group_size / BLOCK_SIZE / 256, groups_per_launch.min(group_count), 1];
        let config = LaunchConfig::with_grid(grid, 256);
        for first_amax_group in (0..group_count + groups_per_launch).step_by(groups_per_launch) {
            let arguments = QuantizeGroupsArguments {
                matrix,
                global_scales,
                amax_bits: &mut amax_bits,
                master_weights,
                first_quantized_group: first_amax_group.saturating_sub(groups_per_launch),
                first_amax_group: first_amax_group.min(group_count),
                group_count,
                row_count,
                column_count,
                part_count,
                recipe: recipe.into(),
            };
            let format_shape = || format!("{row_count} x {column_count}");
            self.launch_labeled_kernel(QuantizeProgram::from_recipe(recipe), config, arguments, format_shape)?;
        }
        Ok(())
    }

    /// Quantizes each row of `input`. Without `row_scales`, each output row is multiplied by its scale.
    pub(crate) fn launch_quantize_rows(
        &self,
        input: &Tensor<bf16>,
        row_scales: Option<&mut Tensor<f32>>,
        recipe: Recipe,
    ) -> Result<Tensor<bf16>> {
        let row_count = input.row_count();
        let column_count = input.column_count();
        assert!(column_count.is_multiple_of(BLOCK_SIZE));
        let mut output = self.allocate_uninitialized(row_count, column_count)?;
        let arguments =
            QuantizeRowsArguments { output: &mut output, row_scales, input, column_count, recipe: recipe.into() };
        // A thread processes 16 columns instead of 8.
        let config = LaunchConfig::per_row(row_count, column_count / 2);
        let format_shape = || format!("{row_count} x {column_count}");
        self.launch_labeled_kernel(QuantizeProgram::from_recipe(recipe), config, arguments, format_shape)?;
        Ok(output)
    }
}
