//! How device memory is divided, at run time and before a run. Both measure the real model on a shape-only device.

mod plan;
mod profiler;
mod workload;

pub use plan::{MemoryPlan, MemoryPlanRequest};
pub use profiler::{MemoryProfiler, TrainingShape, get_memory_budget};
pub use workload::Workload;
