//! Measurement: kernel profiles, peak memory, and simulated delays.

use std::collections::BTreeMap;
use std::time::Duration;

use ops::Result;

use crate::device::Cuda;
use crate::runtime::{
    KernelTime, LaunchConfig, MAX_PROFILED_LAUNCHES, Program, ProgramSource, Target, kernel_struct, summarize_profile,
};

kernel_struct! {
    #[kernel(spin_wait)]
    struct SpinWaitArguments {
        nanoseconds: u64,
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct SpinWaitProgram;

impl Program for SpinWaitProgram {
    fn create_source(self, _target: Target) -> ProgramSource {
        ProgramSource::new("spin_wait.cu").with_kernel::<SpinWaitArguments>()
    }
}

impl Cuda {
    /// Starts to time kernels. The time between a download and the next kernel is reported as `host`.
    pub fn start_profile(&self) -> Result<()> {
        // This loads the kernel of `mark_host_time`, whose compilation must not be timed.
        self.delay_stream(Duration::ZERO)?;
        let timestamps = self.launcher.stream.allocate_buffer((1 + MAX_PROFILED_LAUNCHES) * size_of::<u64>())?;
        self.launcher.stream.fill_with_zeros(&timestamps)?;
        self.launcher.start_profile(timestamps)
    }

    /// Returns the time of the kernels since [`Self::start_profile`], by name and shape.
    pub fn finish_profile(&self) -> Result<BTreeMap<String, KernelTime>> {
        self.mark_host_time()?;
        let Some(profile) = self.launcher.stop_profile()? else { return Ok(BTreeMap::new()) };
        let mut timestamps = vec![0u64; 1 + MAX_PROFILED_LAUNCHES];
        self.launcher.stream.copy_to_host(&profile.timestamps, bytemuck::cast_slice_mut(&mut timestamps))?;
        Ok(summarize_profile(&timestamps, profile.labels)?)
    }

    /// While profiling, ends the interval of the last kernel and starts an interval of host time.
    pub(crate) fn mark_host_time(&self) -> Result<()> {
        if !self.launcher.is_profiling() {
            return Ok(());
        }
        let arguments = SpinWaitArguments { nanoseconds: 0 };
        self.launcher.launch_kernel(SpinWaitProgram, LaunchConfig::new(1, 1), |_| arguments, || "host".to_owned())
    }

    /// Returns the maximum device memory that has been in use at once.
    pub fn peak_bytes(&self) -> Result<usize> {
        self.launcher.stream.get_peak_bytes()
    }

    /// Delays the following operations by `duration`. The delay can be captured in a graph.
    pub fn delay_stream(&self, duration: Duration) -> Result<()> {
        let arguments = SpinWaitArguments { nanoseconds: duration.as_nanos() as u64 };
        self.launch_kernel(SpinWaitProgram, LaunchConfig::new(1, 1), arguments)
    }
}
