//! [`GraphOps`]: CUDA graphs.

use ops::{GraphOps, Result};

use crate::device::Cuda;
use crate::runtime::ExecutableGraph;

/// A captured sequence of launches.
pub struct CudaGraph {
    executable: ExecutableGraph,
    /// The label of each launch, if the graph was captured while profiling.
    profile_labels: Vec<String>,
}

impl GraphOps for Cuda {
    type Graph = CudaGraph;

    fn capture_graph<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(CudaGraph, T)> {
        let (executable, profile_labels, output) = self.launcher.capture_graph(work)?;
        Ok((CudaGraph { executable, profile_labels }, output))
    }

    fn replay_graph(&self, graph: &CudaGraph) -> Result<()> {
        self.launcher.launch_graph(&graph.executable, &graph.profile_labels)
    }
}
