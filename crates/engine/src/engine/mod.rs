//! The public methods of [`Engine`], a file for each group.

mod adapters;
mod generation;
mod state;
mod training;

pub use state::Engine;
