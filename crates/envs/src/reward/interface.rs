//! The interface of a reward, and its output.

use indexmap::IndexMap;
use serde_json::{Map, Value};

use super::batch::RewardBatch;
use super::term::convert_to_number;
use crate::error::Result;
use crate::example::Example;

/// A function from samples to rewards. Its methods block.
pub trait Reward: Send {
    /// Receives all training and evaluation examples before sampling starts, and rejects any that it cannot score.
    fn validate_examples(&mut self, examples: &[&Example]) -> Result<()>;

    /// Returns one result per sample of `batch`, in order. An error names the sample that caused it.
    fn compute_rewards(&mut self, batch: &RewardBatch) -> Result<Vec<RewardResult>>;
}

/// The reward of one sample, with the values that are logged beside it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RewardResult {
    /// The reward, which is finite.
    pub total: f64,
    /// Finite values that are averaged and logged: each term before weighting, and the additional numbers that a
    /// function returned. The names may differ between samples.
    pub metrics: IndexMap<String, f64>,
    /// The non-numeric values that a function returned, which are stored with the sample.
    pub metadata: Map<String, Value>,
    /// The error for which `on_error` skips the sample. If it is set, the other fields are meaningless.
    pub skip_reason: Option<String>,
}

impl RewardResult {
    /// Adds `value` to [`Self::metrics`] if it is a number or a boolean, and to [`Self::metadata`] otherwise.
    pub fn record_value(&mut self, name: String, value: Value) {
        match convert_to_number(&value) {
            Some(number) => _ = self.metrics.insert(name, number),
            None => _ = self.metadata.insert(name, value),
        }
    }
}
