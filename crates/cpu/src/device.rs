//! The CPU device.

use ops::{Communicator, Result};

use crate::error::CpuError;
use crate::kernel::{Isa, Kernels};

/// The processors of the host.
pub struct Cpu {
    pub(crate) isa: Isa,
    pub(crate) kernels: Kernels,
    pub(crate) communicator: Option<Box<dyn Communicator<Self>>>,
}

impl Cpu {
    /// Creates a device that uses the widest instruction set of this processor.
    pub fn new() -> Self {
        Isa::ALL.into_iter().find_map(|isa| Self::with_isa(isa).ok()).expect("the portable kernels run anywhere")
    }

    /// Creates a device that uses `isa`. Results differ in rounding between instruction sets.
    pub fn with_isa(isa: Isa) -> Result<Self> {
        let kernels = Kernels::new(isa).ok_or(CpuError::UnsupportedIsa { isa })?;
        Ok(Self { isa, kernels, communicator: None })
    }
}

impl Default for Cpu {
    fn default() -> Self {
        Self::new()
    }
}
