//! The GPU architecture that kernels are compiled for.

/// A compilation target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    /// The compute capability, such as 90 for sm_90.
    pub compute_capability: u32,
    /// Whether kernels use `wgmma`, TMA and programmatic dependent launch, which requires sm_90a.
    pub is_hopper: bool,
    /// The maximum static and dynamic shared memory of a block.
    pub max_shared_bytes: usize,
}

/// The limit of sm_86, sm_89, sm_120 and sm_121, which is the lowest of all supported GPUs.
const MIN_SHARED_BYTES: usize = 101_376;

impl Target {
    /// sm_90a. Workspace sizes are reported for this target, since they are computed without a GPU.
    pub(crate) const HOPPER: Self = Self::new(90);

    /// Returns the target with the fastest kernels for `compute_capability`.
    pub const fn new(compute_capability: u32) -> Self {
        let max_shared_bytes = match compute_capability {
            80 | 87 => 166_912,
            90 | 100 | 103 => 232_448,
            _ => MIN_SHARED_BYTES,
        };
        Self { compute_capability, is_hopper: compute_capability == 90, max_shared_bytes }
    }

    /// Returns the target with the `mma.sync` kernels and the shared memory limit that every supported GPU meets.
    pub const fn portable(compute_capability: u32) -> Self {
        Self { compute_capability, is_hopper: false, max_shared_bytes: MIN_SHARED_BYTES }
    }

    /// Returns the value of NVRTC's `--gpu-architecture` option.
    pub fn get_architecture_name(self) -> String {
        format!("sm_{}{}", self.compute_capability, if self.is_hopper { "a" } else { "" })
    }

    /// Returns the shared memory of an SM. For targets other than Hopper, this is the minimum over all supported GPUs.
    pub(crate) fn get_shared_bytes_per_sm(self) -> usize {
        (if self.is_hopper { 228 } else { 100 }) << 10
    }
}
