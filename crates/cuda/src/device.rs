//! The device type, and the launch helpers that the operation modules share.

use ops::{Communicator, Element, Result};

use crate::error::CudaError;
use crate::runtime::{KernelArguments, LaunchConfig, Launcher, Program, Target, count_gpus};

/// One GPU with one stream.
pub struct Cuda {
    pub(crate) launcher: Launcher,
    pub(crate) communicator: Option<Box<dyn Communicator<Self>>>,
}

pub(crate) type Matrix = ops::Matrix<Cuda>;
pub(crate) type Tensor<T> = ops::Tensor<Cuda, T>;

/// Returns a tensor that shares the memory of `tensor`.
pub(crate) fn alias_tensor<T: Element>(tensor: &Tensor<T>) -> Tensor<T> {
    Tensor::new(tensor.row_count(), tensor.column_count(), tensor.buffer.clone())
}

impl Cuda {
    /// Returns whether a driver and a GPU are present.
    pub fn is_present() -> bool {
        count_gpus().is_ok()
    }

    /// Opens the first visible GPU with the fastest kernels for its architecture.
    pub fn new() -> Result<Self> {
        Launcher::new(0, Target::new).map(Self::from_launcher)
    }

    /// Opens the first visible GPU with the kernels and the shared memory limit of the smallest supported GPU.
    pub fn portable() -> Result<Self> {
        Launcher::new(0, Target::portable).map(Self::from_launcher)
    }

    /// Opens the GPU of the rank whose index on its node is `local_rank`.
    pub fn open_rank(local_rank: usize) -> Result<Self> {
        let gpu_index = match count_gpus()? {
            // The launcher has made only this rank's GPU visible.
            1 => 0,
            gpu_count if local_rank < gpu_count => local_rank,
            gpu_count => return Err(CudaError::LocalRankOutOfRange { local_rank, gpu_count }.into()),
        };
        Launcher::new(gpu_index, Target::new).map(Self::from_launcher)
    }

    fn from_launcher(launcher: Launcher) -> Self {
        Self { launcher, communicator: None }
    }

    pub(crate) fn target(&self) -> Target {
        self.launcher.target
    }

    pub(crate) fn sm_count(&self) -> usize {
        self.launcher.stream.gpu.sm_count
    }

    /// Launches the kernel of `program` that takes `arguments`.
    pub(crate) fn launch_kernel(
        &self,
        program: impl Program,
        config: LaunchConfig,
        arguments: impl KernelArguments,
    ) -> Result<()> {
        self.launch_labeled_kernel(program, config, arguments, || format!("in {} blocks", config.grid[0]))
    }

    /// Launches a kernel like [`Self::launch_kernel`]. In a profile, the result of `format_shape` follows its name.
    pub(crate) fn launch_labeled_kernel<A: KernelArguments>(
        &self,
        program: impl Program,
        config: LaunchConfig,
        arguments: A,
        format_shape: impl FnOnce() -> String,
    ) -> Result<()> {
        let format_label = || format!("{} {}", A::KERNEL_NAME, format_shape());
        self.launcher.launch_kernel(program, config, |_| arguments, format_label)
    }

    /// Makes the next kernel start only after all previous work has finished. This is required after work that does not
    /// take part in programmatic dependent launch, and after a kernel that writes what the next kernel reads before
    /// `wait_for_previous_kernel`.
    pub(crate) fn disable_next_launch_overlap(&self) {
        self.launcher.disable_next_launch_overlap();
    }

    /// Copies `values` to the elements of `tensor` from `element_offset` on.
    pub(crate) fn write_elements<T: Element>(
        &self,
        tensor: &mut Tensor<T>,
        element_offset: usize,
        values: &[T],
    ) -> Result<()> {
        let byte_offset = element_offset * size_of::<T>();
        self.launcher.stream.copy_to_device(&tensor.buffer, byte_offset, bytemuck::cast_slice(values))
    }
}
