//! The stored samples of a run with the highest and lowest rewards.

mod display;
mod panel;
mod ranking;

pub use panel::{SamplePanel, SampleSet, build_sample_panels};
