//! [`ops::MlaOps`]: the kernels of `kernels/mla/`.

mod attention;
mod elementwise;
mod indexer;
mod operations;
mod workspace;

pub(crate) use operations::list_programs;
pub(crate) use workspace::{get_backward_workspace_bytes, get_indexer_workspace_bytes};
