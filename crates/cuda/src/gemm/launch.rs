//! The launch of `gemm/gemm.cu`.

use ops::{Gemm, MatrixShape, Result, WeightFormat, bf16};

use super::tile_config::{Epilogue, GemmKind, ProblemSize, TileConfig, get_group_table_bytes};
use crate::device::{Cuda, Tensor};
use crate::runtime::{
    DevicePointerMut, KernelArguments, LaunchConfig, PreviousLaunch, Program, ProgramSource, Target, kernel_struct,
};

kernel_struct! {
    #[kernel(gemm)]
    struct GemmArguments<'a> {
        output: DevicePointerMut<'a>,
        gate_up: Option<&'a mut Tensor<bf16>>,
        input: &'a Tensor<bf16>,
        weights: &'a Tensor<u8>,
        global_scales: &'a Tensor<f32>,
        lora_input: Option<&'a Tensor<bf16>>,
        lora_weights: Option<&'a Tensor<u8>>,
        row_scales: Option<&'a Tensor<f32>>,
        column_scales: Option<&'a Tensor<f32>>,
        sorted_token_ids: Option<&'a Tensor<u32>>,
        expert_offsets: Option<&'a Tensor<u32>>,
        topk_weights: Option<&'a Tensor<f32>>,
        input_row_multiplier: u64,
        lora_input_row_multiplier: u64,
        group_count: usize,
        lora_group_count: usize,
        size_m: usize,
        size_k: usize,
        size_n: usize,
        part_count: usize,
        lora_rank: usize,
        dependency: i32,
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct GemmProgram {
    kind: GemmKind,
    tile_config: TileConfig,
}

impl GemmProgram {
    pub fn list_variants(target: Target) -> impl Iterator<Item = Self> {
        let list_kind_variants =
            move |kind: GemmKind| kind.list_tile_configs(target).map(move |tile_config| Self { kind, tile_config });
        GemmKind::list_kinds().into_iter().flat_map(list_kind_variants)
    }
}

impl Program for GemmProgram {
    fn create_source(self, target: Target) -> ProgramSource {
        let Self { kind, tile_config } = self;
        let layout = tile_config.get_pipeline_layout(kind.format, target);
        ProgramSource::new("gemm/gemm.cu")
            .with_kernel::<GemmArguments>()
            .with_define("NVFP4", u8::from(kind.format == WeightFormat::Nvfp4))
            .with_define("TRANSPOSED", u8::from(kind.transposed))
            .with_define("EPILOGUE", kind.epilogue as u8)
            .with_define("CONSUMER_WARPS", tile_config.consumer_warps)
            .with_define("WARP_FRAGMENTS", tile_config.warp_fragments)
            .with_define("TILE_M", tile_config.tile_m)
            .with_define("STAGE_K_BLOCKS", tile_config.stage_k_blocks)
            .with_define("STAGE_COUNT", layout.stage_count)
            .with_define("PRODUCER_THREADS", tile_config.producer_threads)
            .with_define("EPILOGUE_THREADS", tile_config.epilogue_threads)
            .with_define("BLOCKS_PER_SM", tile_config.get_blocks_per_sm(target))
            .with_tensor_cores(tile_config.uses_wgmma(target), layout.shared_bytes)
            .with_max_shared_bytes(layout.get_max_shared_bytes())
    }

    /// The tile configuration changes with the batch size, so a model uses most variants of a format and direction.
    fn list_related_variants(self, target: Target) -> Vec<Self> {
        let is_related =
            |other: &Self| other.kind.format == self.kind.format && other.kind.transposed == self.kind.transposed;
        Self::list_variants(target).filter(is_related).collect()
    }
}

/// The first operand of a GEMM that the previous launch may still be writing. The discriminants match `Dependency` in
/// `gemm/tile_scheduler.cuh`.
enum Dependency {
    AllOperands,
    Inputs,
    LoraInput,
}

impl Dependency {
    fn from_hazards(gemm: &Gemm<Cuda>, previous_launch: &PreviousLaunch) -> Self {
        let matrices = gemm.lora.iter().map(|lora| lora.weights).chain([gemm.weights]);
        let routing_buffers = gemm.routing.into_iter().flat_map(|routing| {
            [&routing.sorted_token_ids.buffer, &routing.expert_offsets.buffer, &routing.topk_weights.buffer]
        });
        let mut buffers_read_first = matrices
            .flat_map(|matrix| [&matrix.data.bytes.buffer, &matrix.data.global_scales.buffer])
            .chain(routing_buffers)
            .chain(gemm.column_scales.map(|scales| &scales.buffer));
        if buffers_read_first.any(|buffer| previous_launch.may_write(buffer)) {
            Self::AllOperands
        } else if gemm.lora.is_none()
            || previous_launch.may_write(&gemm.input.buffer)
            || gemm.row_scales.is_some_and(|scales| previous_launch.may_write(&scales.buffer))
        {
            Self::Inputs
        } else {
            Self::LoraInput
        }
    }
}

/// Returns the rows of `operand` per routed token in units of 2^-31, rounded up. With it, a kernel finds the row of a
/// routed token by a multiplication instead of a division.
pub fn get_row_multiplier(operand: &Tensor<bf16>, routed_token_count: usize) -> u64 {
    (1u64 << 31).div_ceil((routed_token_count / operand.row_count()) as u64)
}

impl Cuda {
    /// Writes the result of `gemm` to `output`. With [`Epilogue::Swiglu`], also writes `gate_up` if that is given.
    pub(super) fn launch_gemm<'a>(
        &self,
        gemm: &Gemm<'a, Self>,
        epilogue: Epilogue,
        output: DevicePointerMut<'a>,
        gate_up: Option<&'a mut Tensor<bf16>>,
    ) -> Result<()> {
        let Gemm { input, weights, transposed, routing, row_scales, column_scales, .. } = *gemm;
        let lora = gemm.lora.as_ref();
        let MatrixShape { group_count, part_count, .. } = weights.shape;
        let size_m = gemm.size_m();
        let size_n = gemm.size_n();
        let size_k = gemm.size_k();

        let target = self.target();
        let kind = GemmKind { format: weights.format, transposed, epilogue };
        let local_size_m = routing.map_or(size_m, |routing| size_m.div_ceil(routing.sparsity));
        let problem = ProblemSize { group_count, size_m: local_size_m, size_n };
        let tile_config = kind.select_tile_config(target, self.sm_count(), problem);
        let tile_m = tile_config.tile_m;
        let tile_n = tile_config.tile_n();
        let max_tile_count = (size_m / tile_m + group_count.min(size_m)) * size_n.div_ceil(tile_n);
        let block_count = max_tile_count.min(self.sm_count() * tile_config.get_blocks_per_sm(target));
        let pipeline_bytes = tile_config.get_pipeline_layout(kind.format, target).shared_bytes;
        let config = LaunchConfig::new(block_count, tile_config.thread_count())
            .with_shared_bytes(pipeline_bytes + get_group_table_bytes(group_count));

        let create_arguments = |previous_launch: &PreviousLaunch| GemmArguments {
            output,
            gate_up,
            input,
            weights: &weights.data.bytes,
            global_scales: &weights.data.global_scales,
            lora_input: lora.map(|lora| lora.input),
            lora_weights: lora.map(|lora| &lora.weights.data.bytes),
            row_scales,
            column_scales,
            sorted_token_ids: routing.map(|routing| &routing.sorted_token_ids),
            expert_offsets: routing.map(|routing| &routing.expert_offsets),
            topk_weights: routing.map(|routing| &routing.topk_weights),
            input_row_multiplier: get_row_multiplier(input, size_m),
            lora_input_row_multiplier: lora.map_or(0, |lora| get_row_multiplier(lora.input, size_m)),
            group_count,
            lora_group_count: lora.map_or(1, |lora| lora.weights.shape.group_count),
            size_m,
            size_k,
            size_n,
            part_count,
            lora_rank: lora.map_or(0, |lora| lora.input.column_count()),
            dependency: Dependency::from_hazards(gemm, previous_launch) as i32,
        };
        let format_label = || {
            let name = GemmArguments::KERNEL_NAME;
            let direction = if transposed { "backward" } else { "forward" };
            format!("{name} {:?} {direction} {size_m} x {size_k} -> {size_n}, tile {tile_m} x {tile_n}", kind.format)
        };
        self.launcher.launch_kernel(GemmProgram { kind, tile_config }, config, create_arguments, format_label)
    }
}
