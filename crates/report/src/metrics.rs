//! Reads the metrics log of a run.

use std::collections::BTreeMap;
use std::path::Path;

use common::FileError;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::error::Result;
use crate::jsonl::parse_json_lines;

/// The name of the metrics log in a run directory.
pub const METRICS_FILE_NAME: &str = "metrics.jsonl";

/// The logged values of each step, by metric name.
pub type MetricsByStep = BTreeMap<u64, Map<String, Value>>;

#[derive(Deserialize)]
struct MetricsRecord {
    step: u64,
    #[serde(flatten)]
    values: Map<String, Value>,
}

/// Reads the metrics log in `run_directory`, and merges the records of each step.
pub fn read_metrics(run_directory: &Path) -> Result<MetricsByStep> {
    let path = run_directory.join(METRICS_FILE_NAME);
    let content = std::fs::read(&path).map_err(|error| FileError::from_io(&path, error))?;
    let mut metrics = MetricsByStep::new();
    for line in parse_json_lines::<MetricsRecord>(&path, &content)? {
        metrics.entry(line.value.step).or_default().extend(line.value.values);
    }
    Ok(metrics)
}

/// Iterates over the numeric entries of one step's `values`.
pub fn iter_scalars(values: &Map<String, Value>) -> impl Iterator<Item = (&str, f64)> {
    values.iter().filter_map(|(name, value)| Some((name.as_str(), value.as_f64()?)))
}
