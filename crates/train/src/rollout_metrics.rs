//! Metrics that describe the rewards and completions of trajectory groups.

use std::io::Write;

use engine::{Completion, FinishReason};
use flate2::Compression;
use flate2::write::ZlibEncoder;
use rollout::{Trajectory, TrajectoryGroup};

use crate::metrics::Metrics;
use crate::statistics::{are_all_equal, compute_mean, compute_standard_deviation};

/// Returns the `rollout/` statistics of the rewards and the completions of `groups`, which must not be empty.
pub fn compute_rollout_metrics(groups: &[TrajectoryGroup]) -> Metrics {
    let rewards: Vec<Vec<f64>> = groups.iter().map(TrajectoryGroup::get_rewards).collect();
    let completions: Vec<&Completion> = iter_trajectories(groups).map(|trajectory| &trajectory.completion).collect();
    let mut metrics = compute_reward_metrics(&rewards);
    metrics.extend(compute_completion_metrics(&completions));
    metrics.extend(compute_zero_std_metrics(&rewards));
    metrics
}

/// Returns the `eval/` metrics of the groups of an evaluation.
pub(crate) fn compute_eval_metrics(groups: &[TrajectoryGroup]) -> Metrics {
    let rollout_metrics = compute_rollout_metrics(groups);
    let copy_metric = |name, rollout_name| rollout_metrics.get(rollout_name).map(|value| (name, value));
    let copies = [
        copy_metric("eval/reward", "rollout/raw_reward"),
        copy_metric("eval/reward_sem", "rollout/raw_reward_sem"),
        copy_metric("eval/response_len/mean", "rollout/response_len/mean"),
        copy_metric("eval/truncated_ratio", "rollout/truncated_ratio"),
    ];
    let mut metrics: Metrics = copies.into_iter().flatten().collect();
    metrics.extend(compute_trajectory_metrics(groups, "eval"));
    metrics
}

fn iter_trajectories(groups: &[TrajectoryGroup]) -> impl Iterator<Item = &Trajectory> {
    groups.iter().flat_map(|group| &group.trajectories)
}

pub(crate) fn compute_reward_metrics(group_rewards: &[Vec<f64>]) -> Metrics {
    let rewards = group_rewards.concat();
    let group_means: Vec<f64> = group_rewards.iter().map(|group| compute_mean(group.iter().copied())).collect();
    // Rewards within a group are correlated through the prompt, so the independent observations are the group means.
    let observations = if group_means.len() > 1 { &group_means } else { &rewards };
    Metrics::from_iter([
        ("rollout/raw_reward", compute_mean(rewards.iter().copied())),
        ("rollout/raw_reward_sem", compute_standard_deviation(observations) / (observations.len() as f64).sqrt()),
        ("rollout/raw_reward_std", compute_standard_deviation(&rewards)),
        ("rollout/raw_reward_max", rewards.iter().copied().fold(f64::MIN, f64::max)),
    ])
}

fn compute_completion_metrics(completions: &[&Completion]) -> Metrics {
    let mut lengths: Vec<f64> = completions.iter().map(|completion| completion.tokens.len() as f64).collect();
    lengths.sort_by(f64::total_cmp);
    let logprobs = completions.iter().flat_map(|completion| &completion.logprobs).map(|&logprob| f64::from(logprob));
    let truncations = completions.iter().map(|completion| f64::from(completion.finish_reason == FinishReason::Length));
    Metrics::from_iter([
        ("rollout/rollout_log_probs", compute_mean(logprobs)),
        ("rollout/tokens", lengths.iter().sum()),
        ("rollout/response_len/mean", compute_mean(lengths.iter().copied())),
        ("rollout/response_len/median", (lengths[(lengths.len() - 1) / 2] + lengths[lengths.len() / 2]) / 2.0),
        ("rollout/response_len/min", lengths[0]),
        ("rollout/response_len/max", lengths[lengths.len() - 1]),
        ("rollout/truncated_ratio", compute_mean(truncations)),
    ])
}

pub(crate) fn compute_zero_std_metrics(group_rewards: &[Vec<f64>]) -> Metrics {
    let get_fraction =
        |predicate: fn(&[f64]) -> bool| compute_mean(group_rewards.iter().map(|group| f64::from(predicate(group))));
    Metrics::from_iter([
        ("rollout/zero_std/percentage", get_fraction(are_all_equal)),
        ("rollout/zero_std/all_zero_percentage", get_fraction(|group| group.iter().all(|&reward| reward == 0.0))),
        ("rollout/zero_std/all_one_percentage", get_fraction(|group| group.iter().all(|&reward| reward == 1.0))),
    ])
}

/// Returns the statistics of the texts, the turns and the reward's metrics. Their names start with `section`.
pub(crate) fn compute_trajectory_metrics(groups: &[TrajectoryGroup], section: &str) -> Metrics {
    let repetitions = iter_trajectories(groups).map(|trajectory| f64::from(is_repetitive(&trajectory.text)));
    let mut metrics = Metrics::from_iter([(format!("{section}/repetition_frac"), compute_mean(repetitions))]);

    let transitions: Vec<_> = iter_trajectories(groups).flat_map(|trajectory| &trajectory.transitions).collect();
    if !transitions.is_empty() {
        let invalid_fraction = compute_mean(transitions.iter().map(|transition| f64::from(transition.is_invalid)));
        metrics.insert(format!("{section}/turns"), transitions.len() as f64 / iter_trajectories(groups).count() as f64);
        metrics.insert(format!("{section}/invalid_ratio"), invalid_fraction);
    }

    metrics.extend(
        compute_extra_reward_metrics(groups).iter().map(|(name, value)| (format!("{section}/reward/{name}"), value)),
    );
    metrics
}

/// Returns the mean of each number that the reward reports. A name with a non-finite value has no mean, and gets the
/// fraction of such values instead.
fn compute_extra_reward_metrics(groups: &[TrajectoryGroup]) -> Metrics {
    let mut values = Vec::new();
    for Trajectory { reward, .. } in iter_trajectories(groups) {
        values.extend(reward.metrics.iter().map(|(name, &value)| (name, value)));
        // JSON has no non-finite numbers, so they arrive as strings.
        let non_finite =
            reward.metadata.iter().filter(|(_, value)| matches!(value.as_str(), Some("NaN" | "inf" | "-inf")));
        values.extend(non_finite.map(|(name, _)| (name, f64::NAN)));
    }
    let non_finite_ratios = Metrics::from_means(values.iter().map(|&(name, value)| (name, f64::from(value.is_nan()))));
    let select_metric = |((name, mean), (_, ratio)): ((String, f64), (String, f64))| match ratio > 0.0 {
        true => (format!("{name}/non_finite_ratio"), ratio),
        false => (name, mean),
    };
    Metrics::from_means(values).into_iter().zip(non_finite_ratios).map(select_metric).collect()
}

/// Applies the repetition test of Miles: the last 10,000 bytes of `text` compress more than tenfold.
fn is_repetitive(text: &str) -> bool {
    const TAIL_BYTES: usize = 10_000;
    let Some(tail_start) = text.len().checked_sub(TAIL_BYTES) else { return false };
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::default());
    let compressed = encoder.write_all(&text.as_bytes()[tail_start..]).and_then(|()| encoder.finish());
    10 * compressed.expect("writing to memory does not fail").len() < TAIL_BYTES
}

#[test]
fn only_long_repeated_text_is_repetitive() {
    let random_text: String =
        (0..3000).map(|seed| format!("{} ", common::RngKey::new(seed).sample_below(10_000))).collect();
    assert!(is_repetitive(&"so on ".repeat(2000)));
    assert!(!is_repetitive(&"so on ".repeat(20)));
    assert!(!is_repetitive(&random_text));
}
