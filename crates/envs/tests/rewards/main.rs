//! Tests of rewards as a run uses them: deserialized from TOML, validated against examples, and applied to batches.

mod builtin;
mod config;
mod helpers;
mod http;
mod python;
