//! Multi-turn rollouts: episodes in which the model and an environment alternate.

mod driver;
mod episode;
mod generator;
mod renderer;
mod transcript;

pub use episode::validate_first_context;
pub use generator::MultiTurnGenerator;
pub use renderer::EpisodeRenderer;
