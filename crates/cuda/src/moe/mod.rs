//! [`ops::MoeOps`]: the kernels of `kernels/moe/`.

mod kernels;
mod launch;

pub(crate) use kernels::list_programs;
pub(crate) use launch::allocate_routing;
