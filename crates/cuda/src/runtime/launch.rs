//! Kernel launches, and the hazard tracking that lets consecutive kernels overlap.

use std::sync::Mutex;

use ops::Result;

use super::arguments::{ArgumentEncoder, KernelArguments};
use super::driver::{Buffer, lock_mutex};
use super::graph::ExecutableGraph;
use super::kernel_registry::KernelRegistry;
use super::module::LaunchParameters;
use super::nvrtc::NvrtcLibrary;
use super::program::Program;
use super::stream::Stream;
use super::target::Target;
use crate::error::CudaError;

const MIN_COMPUTE_CAPABILITY: u32 = 80;

/// The grid and block dimensions of a launch.
#[derive(Clone, Copy)]
pub struct LaunchConfig {
    pub grid: [usize; 3],
    pub thread_count: usize,
    /// The size of dynamic shared memory, if it is not the maximum of the kernel's program.
    pub shared_bytes: Option<usize>,
}

impl LaunchConfig {
    pub fn new(block_count: usize, thread_count: usize) -> Self {
        Self::with_grid([block_count, 1, 1], thread_count)
    }

    pub fn with_grid(grid: [usize; 3], thread_count: usize) -> Self {
        Self { grid, thread_count, shared_bytes: None }
    }

    /// Returns a configuration with at least `element_count` threads.
    pub fn per_element(element_count: usize) -> Self {
        Self::new(element_count.div_ceil(256), 256)
    }

    /// Returns a configuration with a block per row and a thread per eight columns, up to 512 threads.
    pub fn per_row(row_count: usize, column_count: usize) -> Self {
        Self::new(row_count, (column_count / 8).next_power_of_two().clamp(32, 512))
    }

    pub fn with_shared_bytes(self, shared_bytes: usize) -> Self {
        Self { shared_bytes: Some(shared_bytes), ..self }
    }
}

/// The operation that the next kernel may overlap with.
#[derive(Default)]
pub struct PreviousLaunch {
    /// The base addresses of the buffers that the operation may write, or `None` if they are unknown.
    written_buffers: Option<Vec<u64>>,
    /// Whether the next kernel must not start early, for example after a copy or an NCCL kernel.
    forbids_overlap: bool,
}

impl PreviousLaunch {
    pub fn may_write(&self, buffer: &Buffer) -> bool {
        self.written_buffers.as_ref().is_none_or(|addresses| addresses.contains(&buffer.address))
    }
}

/// The timestamp buffer of an active profile, and the label of each launch so far.
pub struct ActiveProfile {
    pub timestamps: Buffer,
    pub labels: Vec<String>,
}

#[derive(Default)]
struct LauncherState {
    registry: KernelRegistry,
    previous_launch: PreviousLaunch,
    profile: Option<ActiveProfile>,
}

/// Launches kernels and graphs on one stream.
pub struct Launcher {
    pub stream: Stream,
    pub target: Target,
    state: Mutex<LauncherState>,
}

impl Launcher {
    /// Opens the visible GPU `gpu_index`. `create_target` selects the kernels for its compute capability.
    pub fn new(gpu_index: usize, create_target: fn(u32) -> Target) -> Result<Self> {
        let stream = Stream::new(gpu_index)?;
        let compute_capability = stream.gpu.compute_capability;
        if compute_capability < MIN_COMPUTE_CAPABILITY {
            return Err(CudaError::UnsupportedGpu { gpu_name: stream.gpu.name.clone(), compute_capability }.into());
        }
        // A missing compiler is reported now rather than at the first launch.
        NvrtcLibrary::get_or_load()?;
        let target = create_target(compute_capability);
        Ok(Self { stream, target, state: Mutex::default() })
    }

    /// Launches the kernel of `program` that takes `A`. The result of `create_arguments` may depend on what the
    /// previous launch writes. `format_label` is called only while profiling.
    pub fn launch_kernel<A: KernelArguments>(
        &self,
        program: impl Program,
        config: LaunchConfig,
        create_arguments: impl FnOnce(&PreviousLaunch) -> A,
        format_label: impl FnOnce() -> String,
    ) -> Result<()> {
        let LauncherState { registry, previous_launch, profile } = &mut *lock_mutex(&self.state);
        let program = registry.get_or_load(&self.stream, self.target, program)?;
        let arguments = create_arguments(previous_launch);
        let written_buffers = previous_launch.written_buffers.get_or_insert_default();
        written_buffers.clear();
        let encoded_arguments = arguments.encode_value(&mut ArgumentEncoder { stream: &self.stream, written_buffers });
        if let Some(profile) = profile {
            profile.labels.push(format_label());
        }
        let parameters = LaunchParameters {
            grid: config.grid,
            thread_count: config.thread_count,
            shared_bytes: config.shared_bytes.unwrap_or(program.max_shared_bytes),
            may_overlap: !std::mem::take(&mut previous_launch.forbids_overlap) && self.target.is_hopper,
        };
        program.get_function(A::KERNEL_NAME).launch_on_stream(&self.stream, parameters, &encoded_arguments)
    }

    /// Makes the next kernel start only after all previous work has finished.
    pub fn disable_next_launch_overlap(&self) {
        lock_mutex(&self.state).previous_launch = PreviousLaunch { written_buffers: None, forbids_overlap: true };
    }

    /// Captures the operations of `work`. Returns the graph, the profile labels of its launches (empty unless
    /// profiling), and the result of `work`.
    pub fn capture_graph<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(ExecutableGraph, Vec<String>, T)> {
        // The first captured launch does not follow the last eager launch, nor does the next eager launch follow the
        // last captured one.
        let first_label_index = {
            let mut state = lock_mutex(&self.state);
            state.previous_launch.written_buffers = None;
            state.profile.as_ref().map_or(0, |profile| profile.labels.len())
        };
        let result = self.stream.capture_graph(work);
        let mut state = lock_mutex(&self.state);
        state.previous_launch.written_buffers = None;
        let labels = state.profile.as_mut().map(|profile| profile.labels.split_off(first_label_index));
        result.map(|(graph, output)| (graph, labels.unwrap_or_default(), output))
    }

    pub fn launch_graph(&self, graph: &ExecutableGraph, labels: &[String]) -> Result<()> {
        let mut state = lock_mutex(&self.state);
        state.previous_launch.written_buffers = None;
        if let Some(profile) = &mut state.profile {
            profile.labels.extend_from_slice(labels);
        }
        graph.launch_on_stream(self.stream.bind_to_thread()?)
    }

    pub fn is_profiling(&self) -> bool {
        lock_mutex(&self.state).profile.is_some()
    }

    /// Makes every following kernel write a timestamp to `timestamps`, which must be zeroed.
    pub fn start_profile(&self, timestamps: Buffer) -> Result<()> {
        let mut state = lock_mutex(&self.state);
        let address = timestamps.address;
        state.profile = Some(ActiveProfile { timestamps, labels: Vec::new() });
        state.registry.set_profile_address(&self.stream, address)
    }

    pub fn stop_profile(&self) -> Result<Option<ActiveProfile>> {
        let mut state = lock_mutex(&self.state);
        state.registry.set_profile_address(&self.stream, 0)?;
        Ok(state.profile.take())
    }
}
