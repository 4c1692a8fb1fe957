//! The time spent in each kernel.
//!
//! Each kernel writes a timestamp when the previous kernel has finished, and the host keeps the labels of the launches
//! in the same order. So kernels overlap as they do without profiling, also in graphs, and the times add up to the
//! wall time.

use std::collections::BTreeMap;

use crate::error::CudaError;

/// The capacity of a profile.
pub const MAX_PROFILED_LAUNCHES: usize = 1 << 23;

/// The launches of one kernel with one shape.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KernelTime {
    /// The number of launches.
    pub launch_count: usize,
    /// The total duration of the launches.
    pub seconds: f64,
}

/// Sums the durations by label. `profile_buffer` is the launch count followed by one timestamp per launch, in
/// nanoseconds. The last launch only ends the interval of the previous one.
pub fn summarize_profile(
    profile_buffer: &[u64],
    labels: Vec<String>,
) -> Result<BTreeMap<String, KernelTime>, CudaError> {
    let timestamp_count = profile_buffer[0];
    let launch_count = labels.len();
    if timestamp_count != launch_count as u64 || launch_count > MAX_PROFILED_LAUNCHES {
        let max_launch_count = MAX_PROFILED_LAUNCHES;
        return Err(CudaError::IncompleteProfile { timestamp_count, launch_count, max_launch_count });
    }
    let mut times = BTreeMap::<String, KernelTime>::new();
    for (&[start, end], label) in profile_buffer[1..=launch_count].array_windows().zip(labels) {
        let time = times.entry(label).or_default();
        time.launch_count += 1;
        time.seconds += end.saturating_sub(start) as f64 / 1e9;
    }
    Ok(times)
}
