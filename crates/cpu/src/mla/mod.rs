//! Multi-head latent attention and the DSA indexer.

mod attention;
mod indexer;
mod operations;
mod rope;

pub use attention::get_backward_workspace_bytes;
