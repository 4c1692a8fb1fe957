//! Finds run directories, and reads their metrics and settings.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use common::{FileError, read_text};
use serde::Serialize;
use toml::Value;

use crate::error::{Error, Result};
use crate::example_counts::ExampleCounts;
use crate::metrics::{METRICS_FILE_NAME, iter_scalars, read_metrics};

/// The value of one metric at one step.
#[derive(Clone, Copy)]
pub struct DataPoint {
    pub step: u64,
    pub value: f64,
}

/// A warning of the collapse detector.
#[derive(Serialize)]
pub struct RunWarning {
    step: u64,
    description: String,
}

/// The content of a run directory, except for its samples.
pub struct Run {
    pub directory: PathBuf,
    /// The shortest suffix of `directory` that is unique among the runs of the report.
    pub name: String,
    pub last_step: u64,
    /// The non-empty time series of each metric, by ascending step.
    pub series_by_metric: BTreeMap<String, Vec<DataPoint>>,
    pub warnings: Vec<RunWarning>,
    pub example_counts: ExampleCounts,
    /// The values of `config.toml`, by dotted key.
    pub settings: BTreeMap<String, String>,
}

/// Reads the runs in `paths`. Each path is a run directory, or the parent directory of run directories.
pub fn read_runs(paths: &[PathBuf]) -> Result<Vec<Run>> {
    let mut directories = Vec::new();
    for path in paths {
        for directory in find_run_directories(path)? {
            if !directories.contains(&directory) {
                directories.push(directory);
            }
        }
    }
    if directories.is_empty() {
        return Err(Error::NoRunDirectory);
    }
    directories.iter().map(|directory| read_run(directory, find_unique_suffix(directory, &directories))).collect()
}

fn find_run_directories(path: &Path) -> Result<Vec<PathBuf>> {
    let to_file_error = |error| FileError::from_io(path, error);
    let is_run_directory = |directory: &PathBuf| directory.join(METRICS_FILE_NAME).is_file();
    let canonical_path = path.canonicalize().map_err(to_file_error)?;
    if is_run_directory(&canonical_path) {
        return Ok(vec![canonical_path]);
    }
    if !canonical_path.is_dir() {
        return Err(Error::NotADirectory { path: path.to_owned() });
    }
    let mut directories = list_directory(&canonical_path).map_err(to_file_error)?;
    directories.retain(is_run_directory);
    directories.sort();
    if directories.is_empty() {
        return Err(Error::MissingMetricsFile { path: path.to_owned(), file_name: METRICS_FILE_NAME });
    }
    Ok(directories)
}

/// Returns the paths of the entries of `directory`, in arbitrary order.
pub fn list_directory(directory: &Path) -> io::Result<Vec<PathBuf>> {
    directory.read_dir()?.map(|entry| Ok(entry?.path())).collect()
}

fn find_unique_suffix(directory: &Path, all_directories: &[PathBuf]) -> String {
    let components = Vec::from_iter(directory);
    let mut suffixes = (0..components.len()).rev().map(|start| PathBuf::from_iter(&components[start..]));
    let is_unique = |suffix: &PathBuf| all_directories.iter().filter(|other| other.ends_with(suffix)).count() == 1;
    suffixes.find(is_unique).as_deref().unwrap_or(directory).display().to_string()
}

fn read_run(directory: &Path, name: String) -> Result<Run> {
    let metrics = read_metrics(directory)?;
    let mut series_by_metric = BTreeMap::<_, Vec<_>>::new();
    let mut warnings = Vec::new();
    for (&step, values) in &metrics {
        for (metric, value) in iter_scalars(values) {
            match metric.strip_prefix("warning/") {
                Some(warning) => warnings.push(RunWarning { step, description: warning.replace('_', " ") }),
                None => series_by_metric.entry(metric).or_default().push(DataPoint { step, value }),
            }
        }
    }
    Ok(Run {
        directory: directory.to_owned(),
        name,
        last_step: metrics.last_key_value().map_or(0, |(&step, _)| step),
        series_by_metric: series_by_metric.into_iter().map(|(metric, series)| (metric.to_owned(), series)).collect(),
        warnings,
        example_counts: ExampleCounts::from_run_directory(directory)?,
        settings: read_settings(&directory.join("config.toml"))?,
    })
}

fn read_settings(path: &Path) -> Result<BTreeMap<String, String>> {
    let mut settings = BTreeMap::new();
    if path.exists() {
        let table: toml::Table = read_text(path)?.parse().map_err(|error| FileError::from_content(path, error))?;
        table.iter().for_each(|(key, value)| flatten_setting(key.clone(), value, &mut settings));
    }
    Ok(settings)
}

/// Inserts the leaves of `value` into `settings`. Reports are shared with other people, so it redacts what may be a
/// credential: strings in `kwargs`, and the query string of a reward's URL.
fn flatten_setting(key: String, value: &Value, settings: &mut BTreeMap<String, String>) {
    let is_in_kwargs = key.contains(".kwargs.");
    let text = match value {
        Value::Table(table) => {
            return table.iter().for_each(|(name, value)| flatten_setting(format!("{key}.{name}"), value, settings));
        }
        Value::Array(elements) if is_in_kwargs || elements.iter().any(Value::is_table) => {
            for (element, number) in elements.iter().zip(1..) {
                let element_key = if elements.len() == 1 { key.clone() } else { format!("{key}.{number}") };
                flatten_setting(element_key, element, settings);
            }
            return;
        }
        Value::String(_) if is_in_kwargs => "(redacted)".to_owned(),
        Value::String(text) if key.contains("reward") && text.contains("://") => {
            text.split('?').next().unwrap_or_default().to_owned()
        }
        Value::String(text) => text.clone(),
        value => value.to_string(),
    };
    settings.insert(key, text);
}
