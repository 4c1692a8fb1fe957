//! Tests of single operations on every back end, mostly against float64 references.

mod attention;
mod batches;
mod communicator;
mod fixtures;
mod gemm;
mod indexer;
mod mla;
mod moe;
mod padding;
mod quantization;
mod reference;
mod sampling;
#[path = "../support/mod.rs"]
mod support;
mod weight_gradients;
