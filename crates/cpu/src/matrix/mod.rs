//! Weight matrices as panels, in bf16 or NVFP4.

mod layout;
mod transfer;

pub use layout::{Matrix, MatrixGroup, Panel, pack_backward_panels};
