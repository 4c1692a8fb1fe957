//! [`SamplingOps`]: token sampling and log-probabilities.

use ops::{
    Logits, Result, SAMPLING_WEIGHT_SCALE, SamplingOps, SamplingRow, TensorOps, TokenGradient, TokenScore, bf16,
};

use crate::device::{Cuda, Tensor};
use crate::runtime::{LaunchConfig, Program, ProgramSource, Target, kernel_struct};

/// The number of threads per row of logits. It determines the summation order.
const ROW_THREADS: usize = 1024;

kernel_struct! {
    struct LogitsView<'a> {
        values: &'a Tensor<f32>,
        scales: &'a Tensor<f32>,
        column_count: usize,
        vocab_size: usize,
    }
}

impl<'a> LogitsView<'a> {
    /// Describes the first `row_count` rows of `logits`.
    fn new(logits: &Logits<'a, Cuda>, row_count: usize) -> Self {
        let Logits { values, scales, vocab_size } = *logits;
        assert!(row_count <= values.row_count());
        assert!(row_count <= scales.element_count());
        Self { values, scales, column_count: values.column_count(), vocab_size }
    }
}

kernel_struct! {
    #[kernel(sample_tokens)]
    struct SampleTokensArguments<'a> {
        token_ids: &'a mut Tensor<u32>,
        sampling_rows: &'a Tensor<SamplingRow>,
        logits: LogitsView<'a>,
    }
}

kernel_struct! {
    #[kernel(compute_logprobs)]
    struct LogprobsArguments<'a> {
        scores: &'a mut Tensor<TokenScore>,
        target_ids: &'a Tensor<u32>,
        logits: LogitsView<'a>,
    }
}

kernel_struct! {
    #[kernel(compute_logprobs_backward)]
    struct LogprobsBackwardArguments<'a> {
        logit_gradient: &'a mut Tensor<bf16>,
        token_gradients: &'a Tensor<TokenGradient>,
        scores: &'a Tensor<TokenScore>,
        target_ids: &'a Tensor<u32>,
        logits: LogitsView<'a>,
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct SamplingProgram;

impl Program for SamplingProgram {
    fn create_source(self, _target: Target) -> ProgramSource {
        ProgramSource::new("sampling.cu")
            .with_kernel::<SampleTokensArguments>()
            .with_kernel::<LogprobsArguments>()
            .with_kernel::<LogprobsBackwardArguments>()
            .with_define("ROW_THREADS", ROW_THREADS)
            .with_define("SAMPLING_WEIGHT_SCALE", format!("{SAMPLING_WEIGHT_SCALE:e}f"))
    }
}

impl SamplingOps for Cuda {
    fn sample_tokens(&self, logits: &Logits<Self>, sampling_rows: &Tensor<SamplingRow>) -> Result<Tensor<u32>> {
        let row_count = sampling_rows.element_count();
        let mut token_ids = self.allocate_uninitialized(row_count, 1)?;
        let logits = LogitsView::new(logits, row_count);
        let arguments = SampleTokensArguments { token_ids: &mut token_ids, sampling_rows, logits };
        self.launch_kernel(SamplingProgram, LaunchConfig::new(row_count, ROW_THREADS), arguments)?;
        Ok(token_ids)
    }

    fn compute_logprobs(&self, logits: &Logits<Self>, target_ids: &Tensor<u32>) -> Result<Tensor<TokenScore>> {
        let row_count = target_ids.element_count();
        let mut scores = self.allocate_uninitialized(row_count, 1)?;
        let arguments =
            LogprobsArguments { scores: &mut scores, target_ids, logits: LogitsView::new(logits, row_count) };
        self.launch_kernel(SamplingProgram, LaunchConfig::new(row_count, ROW_THREADS), arguments)?;
        Ok(scores)
    }

    fn compute_logprobs_backward(
        &self,
        token_gradients: &Tensor<TokenGradient>,
        logits: &Logits<Self>,
        target_ids: &Tensor<u32>,
        scores: &Tensor<TokenScore>,
    ) -> Result<Tensor<bf16>> {
        let row_count = target_ids.element_count();
        let column_count = logits.values.column_count();
        let mut logit_gradient = self.allocate_uninitialized(row_count, column_count)?;
        let arguments = LogprobsBackwardArguments {
            logit_gradient: &mut logit_gradient,
            token_gradients,
            scores,
            target_ids,
            logits: LogitsView::new(logits, row_count),
        };
        let config = LaunchConfig::with_grid([row_count, column_count.div_ceil(8 * 256), 1], 256);
        self.launch_kernel(SamplingProgram, config, arguments)?;
        Ok(logit_gradient)
    }
}
