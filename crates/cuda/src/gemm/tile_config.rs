//! The tile configurations of the GEMM kernel, and the heuristic that selects one. Results are bitwise identical for
//! all configurations.

use ops::{MatrixShape, RouterConfig, WeightFormat};

use crate::runtime::Target;

/// What the kernel stores. The discriminants match `Epilogue` in `gemm/tile_scheduler.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Epilogue {
    Bf16,
    F32,
    Swiglu,
}

/// What a GEMM computes, independent of its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GemmKind {
    pub format: WeightFormat,
    pub transposed: bool,
    pub epilogue: Epilogue,
}

/// The size of a GEMM, as the heuristic sees it.
#[derive(Clone, Copy)]
pub struct ProblemSize {
    pub group_count: usize,
    /// The expected number of output rows that this rank computes, over all groups.
    pub size_m: usize,
    pub size_n: usize,
}

/// The tile shape and the warp roles of a GEMM kernel. The fields are the defines that `gemm/gemm.cu` describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TileConfig {
    pub consumer_warps: usize,
    pub warp_fragments: usize,
    pub tile_m: usize,
    pub stage_k_blocks: usize,
    pub producer_threads: usize,
    pub epilogue_threads: usize,
    hopper_blocks_per_sm: usize,
    /// The pipeline has fewer stages if they do not fit in shared memory.
    max_stage_count: usize,
    /// Whether Hopper uses `wgmma`. With few tokens, `mma.sync` has lower latency.
    prefers_wgmma: bool,
}

const MEDIUM: TileConfig = TileConfig {
    consumer_warps: 4,
    warp_fragments: 2,
    tile_m: 64,
    stage_k_blocks: 1,
    producer_threads: 64,
    epilogue_threads: 0,
    hopper_blocks_per_sm: 2,
    max_stage_count: 8,
    prefers_wgmma: true,
};
/// For training and prefill, on Hopper only.
const LARGE: TileConfig =
    TileConfig { consumer_warps: 8, tile_m: 128, producer_threads: 128, hopper_blocks_per_sm: 1, ..MEDIUM };
/// [`LARGE`] for NVFP4, whose small stages leave enough shared memory to pass a complete tile to epilogue warps. An
/// expert tends to get slightly more or fewer tokens than a multiple of 128, and `tile_m` avoids a tile for the
/// excess.
const LARGE_NVFP4: TileConfig = TileConfig { tile_m: 144, producer_threads: 64, epilogue_threads: 64, ..LARGE };
/// For experts in decode.
const SMALL: TileConfig = TileConfig {
    tile_m: 16,
    stage_k_blocks: 4,
    producer_threads: 32,
    max_stage_count: 3,
    prefers_wgmma: false,
    ..MEDIUM
};
/// Tiles with 64 output columns, so that a dense GEMM in decode still occupies all SMs.
const M128_N64: TileConfig =
    TileConfig { warp_fragments: 1, tile_m: 128, producer_threads: 128, hopper_blocks_per_sm: 1, ..MEDIUM };
const M32_N64: TileConfig = TileConfig { tile_m: 32, stage_k_blocks: 4, prefers_wgmma: false, ..M128_N64 };
/// Tiles with 16 output columns, for LoRA's A and for routers.
const M64_N16: TileConfig = TileConfig {
    consumer_warps: 1,
    warp_fragments: 1,
    hopper_blocks_per_sm: 5,
    max_stage_count: 4,
    prefers_wgmma: false,
    ..MEDIUM
};
const M16_N16: TileConfig =
    TileConfig { consumer_warps: 1, warp_fragments: 1, producer_threads: 64, hopper_blocks_per_sm: 3, ..SMALL };

/// Returns the size of the group table, which is at the end of shared memory.
pub const fn get_group_table_bytes(group_count: usize) -> usize {
    8 * (group_count + 1)
}

impl GemmKind {
    pub fn list_kinds() -> Vec<Self> {
        let mut kinds = Vec::new();
        for format in [WeightFormat::Bf16, WeightFormat::Nvfp4] {
            kinds.push(Self { format, transposed: false, epilogue: Epilogue::Bf16 });
            kinds.push(Self { format, transposed: false, epilogue: Epilogue::Swiglu });
            kinds.push(Self { format, transposed: true, epilogue: Epilogue::Bf16 });
        }
        kinds.push(Self { format: WeightFormat::Bf16, transposed: false, epilogue: Epilogue::F32 });
        kinds
    }

    /// Lists the configurations of this kind that `target` can run. If two have the same estimated time, the earlier is
    /// faster.
    pub fn list_tile_configs(self, target: Target) -> impl Iterator<Item = TileConfig> {
        let configs: &[TileConfig] = match self {
            Self { format: WeightFormat::Nvfp4, .. } => &[LARGE_NVFP4, MEDIUM, SMALL],
            Self { epilogue: Epilogue::Swiglu, .. } => &[LARGE, MEDIUM, SMALL],
            Self { transposed: true, .. } => &[LARGE, M128_N64, MEDIUM, M64_N16, M16_N16],
            Self { epilogue: Epilogue::F32, .. } => &[LARGE, M128_N64, MEDIUM, M32_N64, M16_N16],
            Self { epilogue: Epilogue::Bf16, .. } => &[LARGE, M128_N64, MEDIUM, SMALL, M32_N64, M64_N16, M16_N16],
        };
        configs.iter().copied().filter(move |config| {
            (target.is_hopper || config.consumer_warps < LARGE.consumer_warps)
                && config.get_pipeline_layout(self.format, target).get_max_shared_bytes() <= target.max_shared_bytes
        })
    }

    /// Returns the configuration that is expected to be the fastest for `problem`.
    pub fn select_tile_config(self, target: Target, sm_count: usize, problem: ProblemSize) -> TileConfig {
        if problem.group_count == 1 {
            let estimate_cycles = |config: &TileConfig| config.estimate_dense_cycles(target, sm_count, problem);
            return self.list_tile_configs(target).min_by_key(estimate_cycles).expect("every kind has a configuration");
        }
        // Experts get unequal token counts, so a tile should hold more than the mean.
        let mean_token_count = problem.size_m / problem.group_count;
        let preferred_configs: &[TileConfig] = match (problem.size_n, mean_token_count) {
            (..=64, ..=20) => &[M16_N16, M64_N16],
            (..64, _) => &[M64_N16],
            (64, _) => &[M128_N64],
            (_, ..=12) => &[SMALL],
            (_, 13..=56) => &[MEDIUM],
            _ => &[LARGE_NVFP4, LARGE],
        };
        let is_available = |config: &TileConfig| self.list_tile_configs(target).any(|other| other == *config);
        preferred_configs.iter().copied().find(is_available).unwrap_or(MEDIUM)
    }
}

/// The pipeline depth of a kernel and its shared memory.
pub struct PipelineLayout {
    pub stage_count: usize,
    /// The size of shared memory without the group table.
    pub shared_bytes: usize,
}

impl PipelineLayout {
    /// Returns the size of shared memory with the largest group table.
    pub fn get_max_shared_bytes(&self) -> usize {
        self.shared_bytes + get_group_table_bytes(RouterConfig::MAX_EXPERT_COUNT)
    }
}

impl TileConfig {
    /// Returns the number of output columns in a tile.
    pub fn tile_n(self) -> usize {
        16 * self.consumer_warps * self.warp_fragments
    }

    pub fn thread_count(self) -> usize {
        32 * self.consumer_warps + self.producer_threads + self.epilogue_threads
    }

    pub fn uses_wgmma(self, target: Target) -> bool {
        target.is_hopper && self.prefers_wgmma
    }

    pub fn get_blocks_per_sm(self, target: Target) -> usize {
        if target.is_hopper { self.hopper_blocks_per_sm } else { self.hopper_blocks_per_sm.div_ceil(2) }
    }

    pub fn get_pipeline_layout(self, format: WeightFormat, target: Target) -> PipelineLayout {
        /// The driver reserves 1 KiB per block, and the group table of a typical model takes another.
        const RESERVED_BYTES: usize = 2200;
        /// The full and empty barriers of one stage.
        const BARRIER_BYTES: usize = 16;
        let k_block_weights = MatrixShape { group_count: 1, row_count: self.tile_n(), column_count: 64, part_count: 1 };
        let k_block_bytes = k_block_weights.byte_count(format) + self.tile_m * 128;
        let stage_bytes = self.stage_k_blocks * k_block_bytes + BARRIER_BYTES;
        let staging_bytes = BARRIER_BYTES
            + match self.epilogue_threads {
                0 => self.consumer_warps * 16 * (self.warp_fragments * 32 + 16),
                _ => self.tile_m * (self.tile_n() * 2 + 16),
            };
        let sm_bytes = target.get_shared_bytes_per_sm();
        let available_bytes = (sm_bytes / self.get_blocks_per_sm(target)).min(sm_bytes - 4096);
        let stage_count =
            ((available_bytes - RESERVED_BYTES - staging_bytes) / stage_bytes).clamp(2, self.max_stage_count);
        PipelineLayout { stage_count, shared_bytes: stage_count * stage_bytes + staging_bytes }
    }

    /// Estimates the cycles per k-block on the busiest SM, which is bound by either its loads or its MMAs.
    fn estimate_dense_cycles(self, target: Target, sm_count: usize, problem: ProblemSize) -> usize {
        const LOAD_BYTES_PER_CYCLE: usize = 48;
        let ProblemSize { size_m, size_n, .. } = problem;
        let token_count = size_m.min(self.tile_m).next_multiple_of(16);
        let tiles_per_sm = (size_m.div_ceil(self.tile_m) * size_n.div_ceil(self.tile_n())).div_ceil(sm_count);
        let load_cycles = (self.tile_n().min(size_n) + token_count) * 128 / LOAD_BYTES_PER_CYCLE;
        let outputs_per_cycle = if self.uses_wgmma(target) { 32 } else { 5 * self.consumer_warps };
        let mma_cycles = self.tile_n() * token_count / outputs_per_cycle;
        let latency_cycles = if self.consumer_warps == 8 { 0 } else { 200 / self.stage_k_blocks };
        let wave_count = tiles_per_sm.div_ceil(self.get_blocks_per_sm(target));
        (tiles_per_sm * load_cycles.max(mma_cycles)).max(wave_count * (mma_cycles + latency_cycles))
    }
}
