//! Tests of the model crate that need no compute device. Numerical tests are in the engine crate.

mod config;
mod fixtures;
mod meta_device;
mod parallel_config;
