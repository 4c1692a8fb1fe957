//! Finds the last good checkpoint of a run that has regressed, which `keep_checkpoints` must not remove.

use crate::metrics::LoggedStep;
use crate::statistics::compute_mean;

/// The score of a step is the mean training reward, or the negated mean loss, over this many steps up to it.
const WINDOW_STEPS: usize = 5;
/// The maximum over all windows is itself two to three standard errors above the true peak.
const MAX_STANDARD_ERRORS_BELOW_PEAK: f64 = 4.0;
/// The median absolute difference between two independent standard normal values.
const MEDIAN_NORMAL_DIFFERENCE: f64 = 0.954;

/// Returns the step with the best score among `old_steps`, if that is better than all of `recent_steps`, and those are
/// significantly below the peak of `history`. A comparison with the peak also detects a gradual decline.
pub fn find_last_good_step(history: &[LoggedStep], old_steps: &[usize], recent_steps: &[usize]) -> Option<usize> {
    let get_value = |logged: &LoggedStep| {
        let value = logged.metrics.get("rollout/raw_reward").or(logged.metrics.get("train/loss").map(|loss| -loss));
        Some((logged.step, value?))
    };
    let (steps, values): (Vec<usize>, Vec<f64>) = history.iter().filter_map(get_value).unzip();
    let scores: Vec<f64> = (1..=values.len())
        .map(|end| compute_mean(values[end.saturating_sub(WINDOW_STEPS)..end].iter().copied()))
        .collect();
    let find_best = |candidates: &[usize]| {
        let scored = candidates.iter().filter_map(|&step| Some((step, scores[steps.binary_search(&step).ok()?])));
        scored.max_by(|left, right| left.1.total_cmp(&right.1))
    };
    let (old_step, old_score) = find_best(old_steps)?;
    let (_, recent_score) = find_best(recent_steps)?;

    // The median of the differences between consecutive steps ignores both trends and jumps.
    let mut differences: Vec<f64> = values.array_windows().map(|[earlier, later]| (later - earlier).abs()).collect();
    differences.sort_by(f64::total_cmp);
    let standard_error = differences[differences.len() / 2] / MEDIAN_NORMAL_DIFFERENCE / (WINDOW_STEPS as f64).sqrt();
    let peak_score = scores.iter().skip(WINDOW_STEPS - 1).copied().fold(old_score, f64::max);
    let has_regressed = recent_score < peak_score - MAX_STANDARD_ERRORS_BELOW_PEAK * standard_error;
    (has_regressed && old_score > recent_score).then_some(old_step)
}

#[test]
fn only_a_regressed_run_retains_an_old_checkpoint() {
    let find_retained_step = |metric: &str, get_mean: fn(f64) -> f64| {
        let log_step = |step: usize| {
            let noise = 0.05 * f64::from(common::RngKey::new(step as u64).sample_symmetric());
            LoggedStep { step, metrics: [(metric, get_mean(step as f64) + noise)].into_iter().collect() }
        };
        find_last_good_step(&Vec::from_iter((1..=200).map(log_step)), &[50, 100], &[150, 200])
    };
    let reward = "rollout/raw_reward";
    assert_eq!(find_retained_step(reward, |step| step / 200.0), None);
    assert_eq!(find_retained_step(reward, |_| 0.5), None);
    assert_eq!(find_retained_step(reward, |step| if step > 60.0 { 0.0 } else { 0.5 }), Some(50));
    assert_eq!(find_retained_step(reward, |step| 1.0 - (step - 100.0).abs() / 200.0), Some(100));
    assert_eq!(find_retained_step("train/loss", |step| if step > 120.0 { 9.0 } else { 2.0 - step / 100.0 }), Some(100));
}
