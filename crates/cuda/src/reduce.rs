//! Sums of partial results in a fixed order: the second pass of split reductions, and of all-reduce.

use ops::{Result, TensorOps, bf16};

use crate::device::{Cuda, Tensor};
use crate::runtime::{LaunchConfig, Program, ProgramSource, Target, kernel_struct};

kernel_struct! {
    #[kernel(accumulate_partials)]
    struct AccumulatePartialsArguments<'a> {
        destination: &'a mut Tensor<f32>,
        partials: &'a Tensor<f32>,
        element_count: u64,
        partial_count: usize,
    }
}

kernel_struct! {
    #[kernel(reduce_partials)]
    struct ReducePartialsArguments<'a> {
        output: &'a mut Tensor<bf16>,
        partials: &'a Tensor<bf16>,
        partial_count: usize,
        column_count: usize,
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ReduceProgram;

impl Program for ReduceProgram {
    fn create_source(self, _target: Target) -> ProgramSource {
        ProgramSource::new("reduce.cu")
            .with_kernel::<AccumulatePartialsArguments>()
            .with_kernel::<ReducePartialsArguments>()
    }
}

impl Cuda {
    /// Adds the rows of `partials` to `destination` in order. Each row has as many elements as `destination`.
    pub(crate) fn accumulate_partials(&self, destination: &mut Tensor<f32>, partials: &Tensor<f32>) -> Result<()> {
        let element_count = destination.element_count();
        let arguments = AccumulatePartialsArguments {
            destination,
            partials,
            element_count: element_count as u64,
            partial_count: partials.row_count(),
        };
        self.launch_kernel(ReduceProgram, LaunchConfig::per_element(element_count), arguments)
    }

    /// Returns the sum of the `partial_count` equal row blocks of `partials`.
    pub(crate) fn sum_row_blocks(&self, partials: &Tensor<bf16>, partial_count: usize) -> Result<Tensor<bf16>> {
        let row_count = partials.row_count() / partial_count;
        let column_count = partials.column_count();
        let mut output = self.allocate_uninitialized(row_count, column_count)?;
        let arguments = ReducePartialsArguments { output: &mut output, partials, partial_count, column_count };
        self.launch_kernel(ReduceProgram, LaunchConfig::per_row(row_count, column_count), arguments)?;
        Ok(output)
    }
}
