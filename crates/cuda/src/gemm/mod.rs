//! [`ops::GemmOps`]: GEMMs with weights, their gradients, and the selection of their tile shapes.

mod gemm_ops;
mod launch;
mod tile_config;
mod weight_gradient;

pub(crate) use gemm_ops::list_programs;
pub(crate) use weight_gradient::{get_lora_b_backward_workspace_bytes, get_weight_gradient_workspace_bytes};
