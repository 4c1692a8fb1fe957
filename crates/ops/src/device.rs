//! The sum of all operation traits.

use crate::attention::AttentionOps;
use crate::communicator::CommunicatorOps;
use crate::embedding::EmbeddingOps;
use crate::gemm::GemmOps;
use crate::graph::GraphOps;
use crate::mla::MlaOps;
use crate::moe::MoeOps;
use crate::norm::NormOps;
use crate::optimizer::OptimizerOps;
use crate::profile::DeviceProfile;
use crate::rope::RopeOps;
use crate::sampling::SamplingOps;

/// A back end that implements every family of operations.
pub trait Device:
    AttentionOps
    + CommunicatorOps
    + EmbeddingOps
    + GemmOps
    + GraphOps
    + MlaOps
    + MoeOps
    + NormOps
    + OptimizerOps
    + RopeOps
    + SamplingOps
{
    /// The properties of this device type that are known without opening a device.
    const PROFILE: DeviceProfile;
}
