//! The CPU has no launch overhead, so it does not capture graphs.

use std::convert::Infallible;

use ops::{GraphOps, Result};

use crate::device::Cpu;
use crate::error::CpuError;

impl GraphOps for Cpu {
    type Graph = Infallible;

    fn capture_graph<T>(&self, _: impl FnOnce() -> Result<T>) -> Result<(Infallible, T)> {
        Err(CpuError::GraphsUnsupported.into())
    }

    fn replay_graph(&self, graph: &Infallible) -> Result<()> {
        match *graph {}
    }
}
