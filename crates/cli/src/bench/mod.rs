//! `halfbyte bench`: times generation and training through the engine's public API.

mod arguments;
mod backend;
mod benchmark;
mod command;
mod expert_kernels;
mod expert_load;
mod mock_communicator;
mod model_source;
mod random_weights;
mod runner;
mod shapes;
mod table;
mod timing;

pub use arguments::BenchArgs;
pub use command::run_benchmarks;
