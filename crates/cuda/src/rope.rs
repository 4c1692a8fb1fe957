//! [`RopeOps`]: the launches of `attention/rope.cu`.

use ops::{QkNormGradients, Result, Rope, RopeOps, TensorOps, bf16};

use crate::batch::BatchMetadata;
use crate::device::{Cuda, Tensor};
use crate::norm::get_norm_partial_count;
use crate::runtime::{DevicePointer, LaunchConfig, Program, ProgramSource, Target, kernel_struct};

/// The block size of `compute_qk_norm_partials`. It determines the summation order.
const QK_NORM_THREAD_COUNT: usize = 256;

kernel_struct! {
    struct RopeParameters<'a> {
        inverse_frequencies: &'a Tensor<f32>,
        query_norm_weight: Option<&'a Tensor<f32>>,
        key_norm_weight: Option<&'a Tensor<f32>>,
        query_head_count: usize,
        kv_head_count: usize,
        head_dim: usize,
        epsilon: f32,
    }
}

impl<'a> RopeParameters<'a> {
    fn new(rope: &Rope<'a, Cuda>) -> Self {
        let norms = rope.qk_norms.as_ref();
        Self {
            inverse_frequencies: rope.inverse_frequencies,
            query_norm_weight: norms.map(|norms| &norms.query.weight),
            key_norm_weight: norms.map(|norms| &norms.key.weight),
            query_head_count: rope.config.query_head_count,
            kv_head_count: rope.config.kv_head_count,
            head_dim: rope.config.head_dim,
            epsilon: norms.map_or(0.0, |norms| norms.query.epsilon),
        }
    }
}

kernel_struct! {
    #[kernel(apply_rope_and_store_kv)]
    struct ApplyRopeArguments<'a> {
        queries: &'a mut Tensor<bf16>,
        kv_cache: &'a mut Tensor<bf16>,
        qkv: &'a Tensor<bf16>,
        positions: DevicePointer<'a>,
        slot_mapping: DevicePointer<'a>,
        rope: RopeParameters<'a>,
    }
}

kernel_struct! {
    #[kernel(apply_rope_backward)]
    struct ApplyRopeBackwardArguments<'a> {
        gradient: &'a mut Tensor<bf16>,
        qkv: &'a Tensor<bf16>,
        positions: DevicePointer<'a>,
        rope: RopeParameters<'a>,
    }
}

kernel_struct! {
    #[kernel(compute_qk_norm_partials)]
    struct QkNormPartialsArguments<'a> {
        partials: &'a mut Tensor<f32>,
        output_gradient: &'a Tensor<bf16>,
        qkv: &'a Tensor<bf16>,
        positions: DevicePointer<'a>,
        rope: RopeParameters<'a>,
        token_count: usize,
        first_head: usize,
        head_count: usize,
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct RopeProgram;

impl Program for RopeProgram {
    fn create_source(self, _target: Target) -> ProgramSource {
        ProgramSource::new("attention/rope.cu")
            .with_kernel::<ApplyRopeArguments>()
            .with_kernel::<ApplyRopeBackwardArguments>()
            .with_kernel::<QkNormPartialsArguments>()
            .with_define("QK_NORM_THREADS", QK_NORM_THREAD_COUNT)
    }
}

pub(crate) fn list_programs(target: Target) -> Vec<ProgramSource> {
    vec![RopeProgram.create_source(target)]
}

/// Returns a configuration with one block per token. With many tokens, small blocks keep more of them in flight; with
/// few, one thread per 16 elements is faster.
fn get_rope_launch_config(qkv: &Tensor<bf16>) -> LaunchConfig {
    let max_thread_count = if qkv.row_count() > 512 { 64 } else { 512 };
    LaunchConfig::new(qkv.row_count(), (qkv.column_count() / 16).next_multiple_of(32).min(max_thread_count))
}

impl RopeOps for Cuda {
    fn apply_rope_and_store_kv(
        &self,
        qkv: &Tensor<bf16>,
        rope: &Rope<Self>,
        metadata: &BatchMetadata,
        kv_cache: &mut Tensor<bf16>,
    ) -> Result<Tensor<bf16>> {
        let mut queries = self.allocate_uninitialized(metadata.token_count(), rope.config.query_width())?;
        let arguments = ApplyRopeArguments {
            queries: &mut queries,
            kv_cache,
            qkv,
            positions: metadata.positions(),
            slot_mapping: metadata.slot_mapping(),
            rope: RopeParameters::new(rope),
        };
        self.launch_kernel(RopeProgram, get_rope_launch_config(qkv), arguments)?;
        Ok(queries)
    }

    fn apply_rope_backward(
        &self,
        gradient: &mut Tensor<bf16>,
        qkv: &Tensor<bf16>,
        rope: &Rope<Self>,
        metadata: &BatchMetadata,
    ) -> Result<()> {
        let arguments = ApplyRopeBackwardArguments {
            gradient,
            qkv,
            positions: metadata.positions(),
            rope: RopeParameters::new(rope),
        };
        self.launch_kernel(RopeProgram, get_rope_launch_config(qkv), arguments)
    }

    fn accumulate_qk_norm_gradients(
        &self,
        weight_gradients: QkNormGradients<Self>,
        output_gradient: &Tensor<bf16>,
        qkv: &Tensor<bf16>,
        rope: &Rope<Self>,
        metadata: &BatchMetadata,
    ) -> Result<()> {
        assert!(rope.qk_norms.is_some());
        let config = rope.config;
        let token_count = metadata.token_count();
        let accumulate_gradient = |weight_gradient: &mut Tensor<f32>, first_head, head_count| {
            assert_eq!(weight_gradient.element_count(), config.head_dim);
            let partial_count = get_norm_partial_count(token_count);
            let mut partials = self.allocate_uninitialized(partial_count, config.head_dim)?;
            let arguments = QkNormPartialsArguments {
                partials: &mut partials,
                output_gradient,
                qkv,
                positions: metadata.positions(),
                rope: RopeParameters::new(rope),
                token_count,
                first_head,
                head_count,
            };
            self.launch_kernel(RopeProgram, LaunchConfig::new(partial_count, QK_NORM_THREAD_COUNT), arguments)?;
            self.accumulate_partials(weight_gradient, &partials)
        };
        accumulate_gradient(weight_gradients.query, 0, config.query_head_count)?;
        accumulate_gradient(weight_gradients.key, config.query_head_count, config.kv_head_count)
    }
}
