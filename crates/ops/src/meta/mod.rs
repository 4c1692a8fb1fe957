//! A shape-only device, on which the real model code measures its memory use.
//!
//! Each operation allocates what a real back end returns, plus the workspace that the back end's
//! [`DeviceProfile`](crate::DeviceProfile) reports, and computes nothing.

mod attention;
mod device;
mod gemm;
mod memory_tracker;
mod moe;
mod rowwise;

pub use attention::MetaBatchMetadata;
pub use device::MetaDevice;
pub use memory_tracker::Allocation;

#[cfg(test)]
mod tests;
