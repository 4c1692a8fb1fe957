//! The HTTP endpoints.

mod api_protocol;
#[cfg(test)]
mod fuzz_tests;
mod models;
mod openai;
mod router;
mod sglang;
mod upload;
mod weight_update;

pub use router::create_router;
