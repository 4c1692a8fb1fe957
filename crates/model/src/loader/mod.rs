//! Loading weights onto a device, from a checkpoint or from any other [`WeightSource`].

mod checkpoint_weights;
mod fingerprint;
mod shape_only;
mod source;
mod weight_loader;
mod weight_spec;

pub use checkpoint_weights::CheckpointWeights;
pub use fingerprint::compute_fingerprint;
pub(crate) use shape_only::RecordedWeights;
pub use shape_only::ShapeOnlyWeights;
pub use source::{MatrixEncoding, MatrixRequest, WeightSource};
pub(crate) use weight_loader::{LoadedWeights, WeightLoader};
pub(crate) use weight_spec::select_router_name;
pub use weight_spec::{WeightRole, WeightSpec};
