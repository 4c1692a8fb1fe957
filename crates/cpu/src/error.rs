//! The errors of the CPU back end.

use crate::kernel::Isa;

#[derive(Debug, thiserror::Error)]
pub enum CpuError {
    #[error("this processor does not support {isa}")]
    UnsupportedIsa { isa: Isa },
    #[error("the CPU does not support graph capture")]
    GraphsUnsupported,
    #[error("failed to quantize a weight")]
    Quantization(#[source] nvfp4::Error),
    #[error("rank {rank} has ended")]
    PeerExited { rank: usize },
}

impl From<CpuError> for ops::Error {
    fn from(error: CpuError) -> Self {
        Self::from_backend(error)
    }
}
