//! [`ops::AttentionOps`]: the GQA kernels of `kernels/attention/`.

mod kernels;
mod launch;

pub(crate) use kernels::list_programs;
pub(crate) use launch::{get_backward_workspace_bytes, get_forward_workspace_bytes};
