//! Capture and replay of operation sequences (CUDA graphs).

use crate::error::Result;
use crate::tensor::TensorOps;

/// Graph capture, which removes the launch overhead of a decode step.
pub trait GraphOps: TensorOps {
    /// A captured sequence of operations.
    type Graph: Send;

    /// Captures the operations that `work` issues, without executing them. Every replay overwrites the tensors that
    /// `work` returns.
    ///
    /// This fails unless [`DeviceProfile::supports_graphs`](crate::DeviceProfile::supports_graphs) is set.
    fn capture_graph<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(Self::Graph, T)>;

    /// Executes the operations of `graph` on the current contents of their inputs.
    fn replay_graph(&self, graph: &Self::Graph) -> Result<()>;
}
