//! The named scalars of a step, and their history in `metrics.jsonl`.

use std::path::Path;

use indexmap::IndexMap;
use report::METRICS_FILE_NAME;
use serde_json::{Value, json};

use crate::error::Result;

/// The train-inference mismatch: the mean absolute difference between sampled and recomputed log-probabilities.
pub const LOGPROB_ABS_DIFF: &str = "train/train_rollout_logprob_abs_diff";

/// Metric values by name, in insertion order, which is the order in `metrics.jsonl`.
#[derive(Clone, Debug, Default)]
pub struct Metrics(IndexMap<String, f64>);

impl Metrics {
    /// Averages the values of each name. Names are ordered by their first occurrence.
    pub fn from_means<N: Into<String>>(values: impl IntoIterator<Item = (N, f64)>) -> Self {
        #[derive(Default)]
        struct Accumulator {
            sum: f64,
            count: f64,
        }
        let mut accumulators = IndexMap::<String, Accumulator>::new();
        for (name, value) in values {
            let accumulator = accumulators.entry(name.into()).or_default();
            accumulator.sum += value;
            accumulator.count += 1.0;
        }
        accumulators.into_iter().map(|(name, Accumulator { sum, count })| (name, sum / count)).collect()
    }

    /// Returns the value of the metric `name`.
    pub fn get(&self, name: &str) -> Option<f64> {
        self.0.get(name).copied()
    }

    /// Sets the value of the metric `name`.
    pub fn insert(&mut self, name: impl Into<String>, value: f64) {
        self.0.insert(name.into(), value);
    }

    /// Iterates over names and values.
    pub fn iter(&self) -> impl Iterator<Item = (&str, f64)> {
        self.0.iter().map(|(name, value)| (name.as_str(), *value))
    }

    /// Returns the line of `metrics.jsonl` for `step`.
    pub fn to_json(&self, step: usize) -> Value {
        let values = self.iter().map(|(name, value)| (name.to_owned(), json!(value)));
        Value::Object([("step".to_owned(), json!(step))].into_iter().chain(values).collect())
    }
}

/// One line of `metrics.jsonl`.
pub struct LoggedStep {
    pub step: usize,
    pub metrics: Metrics,
}

/// Returns the steps that the run in `run_directory` has logged, if any.
pub fn read_history(run_directory: &Path) -> Result<Vec<LoggedStep>> {
    if !run_directory.join(METRICS_FILE_NAME).exists() {
        return Ok(Vec::new());
    }
    let steps = report::read_metrics(run_directory)?.into_iter();
    Ok(steps
        .map(|(step, values)| LoggedStep { step: step as usize, metrics: report::iter_scalars(&values).collect() })
        .collect())
}

impl<N: Into<String>> Extend<(N, f64)> for Metrics {
    fn extend<I: IntoIterator<Item = (N, f64)>>(&mut self, values: I) {
        self.0.extend(values.into_iter().map(|(name, value)| (name.into(), value)));
    }
}

impl<N: Into<String>> FromIterator<(N, f64)> for Metrics {
    fn from_iter<I: IntoIterator<Item = (N, f64)>>(values: I) -> Self {
        let mut metrics = Self::default();
        metrics.extend(values);
        metrics
    }
}

impl IntoIterator for Metrics {
    type Item = (String, f64);
    type IntoIter = indexmap::map::IntoIter<String, f64>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}
