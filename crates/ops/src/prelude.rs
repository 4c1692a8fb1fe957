//! All operation traits, for calling methods on a concrete device. Code that is generic over `D: Device` needs only
//! [`Device`].

pub use crate::attention::AttentionOps;
pub use crate::batch::BatchOps;
pub use crate::communicator::CommunicatorOps;
pub use crate::device::Device;
pub use crate::embedding::EmbeddingOps;
pub use crate::gemm::GemmOps;
pub use crate::graph::GraphOps;
pub use crate::matrix::MatrixOps;
pub use crate::mla::MlaOps;
pub use crate::moe::MoeOps;
pub use crate::norm::NormOps;
pub use crate::optimizer::OptimizerOps;
pub use crate::rope::RopeOps;
pub use crate::sampling::SamplingOps;
pub use crate::tensor::TensorOps;
