//! The memory plan of a run, from the model's config and the run's settings, and suggestions that make a run fit.

mod preflight;
mod settings;
mod suggestions;

pub(crate) use preflight::validate_run_fits;
pub use settings::MemoryPlanSettings;
pub use suggestions::{Suggestion, find_suggestions};
