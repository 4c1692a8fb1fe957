//! What differs between the back ends in a benchmark: default sizes, memory statistics and profiling.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use cpu::Cpu;
use cuda::Cuda;
use engine::Workload;
use ops::Device;

use super::shapes::ModelShape;
use crate::size_parsers::BatchShape;

/// The sizes that apply if the arguments set none.
pub struct BenchDefaults {
    pub shape: ModelShape,
    pub decode_batch_sizes: &'static [usize],
    pub decode_context_length: usize,
    pub prefill: BatchShape,
    pub train: BatchShape,
    pub grpo: Workload,
}

pub trait BenchDevice: Device {
    fn get_defaults() -> BenchDefaults;

    /// Delays all later operations of the device by `duration`.
    fn delay_operations(&self, duration: Duration) -> ops::Result<()>;

    /// Returns the peak memory use since the device was opened, if the back end measures it.
    fn get_peak_bytes(&self) -> Result<Option<usize>> {
        Ok(None)
    }

    /// Starts timing each kernel, if the back end has a profiler.
    fn start_kernel_profile(&self) -> Result<()> {
        Ok(())
    }

    /// Prints the kernel times since [`Self::start_kernel_profile`].
    fn print_kernel_profile(&self) -> Result<()> {
        Ok(())
    }
}

impl BenchDevice for Cpu {
    fn get_defaults() -> BenchDefaults {
        BenchDefaults {
            shape: ModelShape::Granite,
            decode_batch_sizes: &[1, 32],
            decode_context_length: 144,
            prefill: BatchShape { sequence_count: 4, sequence_length: 128 },
            train: BatchShape { sequence_count: 4, sequence_length: 128 },
            grpo: Workload::for_rl(2, 16, 117, 32),
        }
    }

    fn delay_operations(&self, duration: Duration) -> ops::Result<()> {
        std::thread::sleep(duration);
        Ok(())
    }
}

impl BenchDevice for Cuda {
    fn get_defaults() -> BenchDefaults {
        BenchDefaults {
            shape: ModelShape::Qwen,
            decode_batch_sizes: &[16, 128],
            decode_context_length: 640,
            prefill: BatchShape { sequence_count: 8, sequence_length: 512 },
            train: BatchShape { sequence_count: 8, sequence_length: 1024 },
            grpo: Workload::for_rl(8, 16, 512, 256),
        }
    }

    fn delay_operations(&self, duration: Duration) -> ops::Result<()> {
        self.delay_stream(duration)
    }

    fn get_peak_bytes(&self) -> Result<Option<usize>> {
        Ok(Some(self.peak_bytes()?))
    }

    fn start_kernel_profile(&self) -> Result<()> {
        Ok(self.start_profile()?)
    }

    /// Prints the kernels with at least 0.1% of the total time, in descending order.
    fn print_kernel_profile(&self) -> Result<()> {
        let mut kernels = Vec::from_iter(self.finish_profile()?);
        kernels.sort_by(|(_, left), (_, right)| right.seconds.total_cmp(&left.seconds));
        let total_seconds: f64 = kernels.iter().map(|(_, time)| time.seconds).sum();
        for (name, time) in kernels.iter().take_while(|(_, time)| time.seconds >= total_seconds / 1000.0) {
            let percent = 100.0 * time.seconds / total_seconds;
            let microseconds = 1e6 * time.seconds / time.launch_count as f64;
            writeln!(io::stdout(), "    {percent:>5.1}% {:>7} x {microseconds:>7.1} us  {name}", time.launch_count)?;
        }
        Ok(())
    }
}
