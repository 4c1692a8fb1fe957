//! Builds the context of `page.html` and renders it.

use std::collections::BTreeSet;
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::chart::{Chart, RunSeries};
use crate::error::Result;
use crate::number_format::format_number;
use crate::run::{DataPoint, Run, read_runs};
use crate::samples::{SamplePanel, SampleSet, build_sample_panels};

const SCRIPT: &str = include_str!("tooltip.js");

const TRAINING_REWARD_METRIC: &str = "rollout/raw_reward";
const TRAINING_LOSS_METRIC: &str = "train/loss";
/// The metric and title of each chart at the top of the page.
const OVERVIEW_CHARTS: [(&str, &str); 7] = [
    ("eval/reward", "Evaluation reward"),
    ("eval/loss", "Evaluation loss"),
    (TRAINING_REWARD_METRIC, "Training reward"),
    (TRAINING_LOSS_METRIC, "Training loss"),
    ("train/entropy_loss", "Entropy"),
    ("rollout/response_len/mean", "Completion length"),
    ("train/grad_norm", "Gradient norm"),
];
/// The metric prefix and title of each section of the remaining charts. A metric belongs to the first match.
const SECTION_PREFIXES: [(&str, &str); 6] = [
    ("eval/", "Evaluation"),
    ("rollout/reward", "Reward components"),
    ("rollout/", "Rollout"),
    ("train/", "Training"),
    ("perf/", "Performance"),
    ("", "Other metrics"),
];

/// The charts of all metrics.
#[derive(Serialize)]
struct MetricCharts {
    overview: Vec<Value>,
    sections: Vec<Value>,
    /// The metrics that are constant within each run, which are tabulated and not plotted.
    constant_rows: Vec<TableRow>,
}

/// A table row with one optional cell per run.
#[derive(Serialize)]
struct TableRow {
    key: String,
    values: Vec<Option<String>>,
}

impl TableRow {
    fn new(key: &str, runs: &[Run], get_value: impl Fn(&Run) -> Option<String>) -> Self {
        Self { key: key.to_owned(), values: runs.iter().map(get_value).collect() }
    }
}

/// Renders a report that requires no other file and no network access. Each of `paths` is a run directory, or the
/// parent directory of run directories.
pub fn render_html(paths: &[PathBuf]) -> Result<String> {
    let runs = read_runs(paths)?;
    let settings = build_settings_rows(&runs);
    let context = json!({
        "runs": Vec::from_iter(runs.iter().map(summarize_run)),
        "sample_sets": build_sample_sets(&runs)?,
        "charts": build_metric_charts(&runs),
        "settings": settings,
        "differing_settings": Vec::from_iter(settings.iter().filter(|row| differs_between_runs(row, &runs))),
        "style": include_str!("style.css"),
        "script": SCRIPT,
        "script_hash": BASE64_STANDARD.encode(Sha256::digest(SCRIPT)),
    });
    // The `.html` extension of the template name enables auto-escaping.
    let environment = minijinja::Environment::new();
    Ok(environment.render_named_str("page.html", include_str!("page.html"), minijinja::value::Serde(context))?)
}

fn summarize_run(run: &Run) -> Value {
    let get_series = |metric: &str| run.series_by_metric.get(metric);
    let is_rl = get_series(TRAINING_REWARD_METRIC).is_some() || get_series("eval/reward").is_some();
    let objective = if is_rl { "reward" } else { "loss" };
    let training_metric = if is_rl { TRAINING_REWARD_METRIC } else { TRAINING_LOSS_METRIC };
    let total_seconds = get_series("perf/step_time").map(|series| series.iter().map(|point| point.value).sum());
    json!({
        "name": run.name,
        "model": run.settings.get("model"),
        "last_step": run.last_step,
        "max_steps": run.settings.get("steps"),
        "objective": objective,
        "evaluation": get_series(&format!("eval/{objective}")).map(|series| summarize_series(series, is_rl)),
        "training": get_series(training_metric).map(|series| summarize_series(series, is_rl)),
        "total_step_time": total_seconds.map(format_duration),
        "warnings": run.warnings,
        "skipped_examples": run.example_counts.describe_skipped_examples(),
    })
}

fn summarize_series(series: &[DataPoint], is_higher_better: bool) -> Value {
    let sign = if is_higher_better { 1.0 } else { -1.0 };
    // Reversing makes the earliest step win a tie.
    let best = series.iter().rev().max_by(|left, right| (sign * left.value).total_cmp(&(sign * right.value)));
    let best = best.expect("a series is not empty");
    json!({
        "first": (series.len() > 1).then(|| format_number(series[0].value, 3)),
        "last": format_number(series[series.len() - 1].value, 3),
        "best": format_number(best.value, 3),
        "best_step": best.step,
    })
}

fn format_duration(seconds: f64) -> String {
    match seconds {
        ..120.0 => format!("{} s", format_number(seconds, 2)),
        ..7200.0 => format!("{} min", format_number(seconds / 60.0, 2)),
        _ => format!("{} h", format_number(seconds / 3600.0, 2)),
    }
}

/// Groups the sample panels of all runs by sample set, and omits empty sets.
fn build_sample_sets(runs: &[Run]) -> Result<Vec<Value>> {
    let mut all_panels: Vec<SamplePanel> = Vec::new();
    for (run_index, run) in runs.iter().enumerate() {
        all_panels.extend(build_sample_panels(run, run_index)?);
    }
    let build_set = |sample_set: SampleSet| {
        let panels = Vec::from_iter(all_panels.iter().filter(|panel| panel.sample_set == sample_set));
        (!panels.is_empty()).then(|| json!({"title": sample_set.get_title(), "panels": panels}))
    };
    Ok(SampleSet::ALL.into_iter().filter_map(build_set).collect())
}

fn collect_series<'a>(runs: &'a [Run], metric: &str) -> Vec<RunSeries<'a>> {
    let get_series =
        |(run_index, run): (usize, &'a Run)| Some(RunSeries { run_index, points: run.series_by_metric.get(metric)? });
    runs.iter().enumerate().filter_map(get_series).collect()
}

fn build_metric_charts(runs: &[Run]) -> MetricCharts {
    let build_chart = |metric: &str, title: &str| {
        let plot = Chart::new(&collect_series(runs, metric));
        json!({"metric": metric, "title": title, "plot": plot})
    };
    let mut remaining_metrics =
        BTreeSet::from_iter(runs.iter().flat_map(|run| run.series_by_metric.keys().map(String::as_str)));

    // The RL loss stays near 0 regardless of progress, so the overview has the loss only if a run is SFT.
    let has_sft_run = runs.iter().map(|run| &run.series_by_metric).any(|series_by_metric| {
        series_by_metric.contains_key(TRAINING_LOSS_METRIC) && !series_by_metric.contains_key(TRAINING_REWARD_METRIC)
    });
    let mut overview = Vec::new();
    for (metric, title) in OVERVIEW_CHARTS {
        if (metric != TRAINING_LOSS_METRIC || has_sft_run) && remaining_metrics.remove(metric) {
            overview.push(build_chart(metric, title));
        }
    }

    let is_constant = |series: &RunSeries| series.points.iter().all(|point| point.value == series.points[0].value);
    let constant_rows = remaining_metrics
        .extract_if(.., |metric| collect_series(runs, metric).iter().all(is_constant))
        .map(|metric| {
            TableRow::new(metric, runs, |run| Some(format_number(run.series_by_metric.get(metric)?[0].value, 4)))
        })
        .collect();

    let mut sections = Vec::new();
    for (prefix, title) in SECTION_PREFIXES {
        let metrics = remaining_metrics.extract_if(.., |metric| metric.starts_with(prefix));
        sections.push(json!({"title": title, "charts": Vec::from_iter(metrics.map(|metric| build_chart(metric, "")))}));
    }
    MetricCharts { overview, sections, constant_rows }
}

fn build_settings_rows(runs: &[Run]) -> Vec<TableRow> {
    let keys = BTreeSet::from_iter(runs.iter().flat_map(|run| run.settings.keys()));
    keys.into_iter().map(|key| TableRow::new(key, runs, |run| run.settings.get(key).cloned())).collect()
}

/// Returns whether a setting differs among the runs that have its table. For example, the keys of `[rl]` are not
/// reported as differences between an RL run and an SFT run.
fn differs_between_runs(row: &TableRow, runs: &[Run]) -> bool {
    let table_prefix = row.key.split_once('.').map(|(table, _)| format!("{table}.")).unwrap_or_default();
    let has_table = |run: &Run| run.settings.keys().any(|key| key.starts_with(&table_prefix));
    let comparable_values = row.values.iter().zip(runs).filter(|(_, run)| has_table(run)).map(|(value, _)| value);
    row.key != "out" && BTreeSet::from_iter(comparable_values).len() > 1
}
