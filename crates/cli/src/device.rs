//! Selecting and opening a back end at run time.

use anyhow::{Result, bail};
use cpu::{Cpu, Isa};
use cuda::Cuda;
use engine::DeviceChoice;

/// A device whose back end is selected at run time.
#[expect(clippy::large_enum_variant, reason = "the value is moved once, when a job starts")]
pub enum AnyDevice {
    /// The host's CPU.
    Cpu(Cpu),
    /// An NVIDIA GPU.
    Cuda(Cuda),
}

impl AnyDevice {
    /// Opens a device for a job with one rank.
    pub fn open(choice: DeviceChoice) -> Result<Self> {
        Ok(if selects_cuda(choice) { Self::Cuda(Cuda::new()?) } else { Self::Cpu(open_cpu()?) })
    }
}

pub fn selects_cuda(choice: DeviceChoice) -> bool {
    choice == DeviceChoice::Cuda || choice == DeviceChoice::Auto && Cuda::is_present()
}

/// Opens the CPU with the instruction set that `HALFBYTE_CPU` names, or else with the best one available.
pub fn open_cpu() -> Result<Cpu> {
    cpu::retain_freed_pages();
    let isa = match std::env::var("HALFBYTE_CPU").unwrap_or_default().to_lowercase().as_str() {
        "" => return Ok(Cpu::new()),
        "avx512" => Isa::Avx512Bf16,
        "avx2" => Isa::Avx2,
        "portable" => Isa::Portable,
        other => bail!("HALFBYTE_CPU is `{other}`; expected avx512, avx2 or portable"),
    };
    Ok(Cpu::with_isa(isa)?)
}
