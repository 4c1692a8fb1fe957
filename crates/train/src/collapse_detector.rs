//! Detects from an RL run's metrics that it has stopped learning or is diverging.

use crate::config::RlConfig;
use crate::metrics::Metrics;
use crate::statistics::compute_mean;

/// The mean of this many latest steps is compared with that of a baseline window, which precedes them.
const RECENT_WINDOW_STEPS: usize = 3;
const BASELINE_WINDOW_STEPS: usize = 5;
/// A run that has improved can regress briefly and recover, so there a condition must hold for this many steps.
const MIN_CONSECUTIVE_STEPS: usize = 10;
/// A warning is repeated only after its condition has been absent for this many steps.
const COOLDOWN_STEPS: usize = 20;
/// The standard error of the reward is estimated over this many latest steps.
const STANDARD_ERROR_WINDOW_STEPS: usize = 100;
/// The names of the conditions. The metric of a warning is `warning/NAME`.
const CONDITION_NAMES: [&str; 5] =
    ["falling_reward", "runaway_entropy", "vanishing_entropy", "equal_groups", "truncation"];

/// A condition that started to hold at the latest step.
pub struct CollapseWarning {
    pub name: &'static str,
    pub message: String,
}

/// Tracks the metrics of a run, step by step.
pub struct CollapseDetector {
    config: RlConfig,
    history: Vec<StepStatistics>,
    /// The baseline window whose reward has the highest lower confidence bound so far.
    best_reward_window: Option<RewardWindow>,
    /// The minimum, over all baseline windows, of the mean entropy.
    min_entropy: f64,
    /// The maximum, over all baseline windows, of the mean standard deviation of the rewards.
    max_reward_std: f64,
    conditions: [ConditionState; CONDITION_NAMES.len()],
}

#[derive(Default)]
struct ConditionState {
    consecutive_step_count: usize,
    last_triggered_step: Option<usize>,
}

struct StepStatistics {
    reward: f64,
    reward_sem: f64,
    reward_std: f64,
    /// The maximum reward of any sample up to this step.
    max_sample_reward: f64,
    /// The entropy at the latest step that had an update.
    entropy: Option<f64>,
    /// The fraction of groups whose rewards are all equal.
    zero_std_fraction: f64,
    truncated_fraction: f64,
}

#[derive(Clone, Copy)]
struct RewardWindow {
    mean_reward: f64,
    step_count: usize,
}

fn average_over(steps: &[StepStatistics], get_value: impl Fn(&StepStatistics) -> f64) -> f64 {
    compute_mean(steps.iter().map(get_value))
}

/// Returns NaN, which satisfies no condition, if none of `steps` has an entropy.
fn average_entropy(steps: &[StepStatistics]) -> f64 {
    compute_mean(steps.iter().filter_map(|step| step.entropy))
}

impl CollapseDetector {
    pub fn new(config: RlConfig) -> Self {
        Self {
            config,
            history: Vec::new(),
            best_reward_window: None,
            min_entropy: f64::INFINITY,
            max_reward_std: 0.0,
            conditions: Default::default(),
        }
    }

    /// Records the metrics of the next step, and returns the warnings that start at that step.
    pub fn observe_step(&mut self, metrics: &Metrics) -> Vec<CollapseWarning> {
        let Some(reward) = metrics.get("rollout/raw_reward") else { return Vec::new() };
        let get_metric = |name| metrics.get(name).unwrap_or_default();
        let previous = self.history.last();
        self.history.push(StepStatistics {
            reward,
            reward_sem: get_metric("rollout/raw_reward_sem"),
            reward_std: get_metric("rollout/raw_reward_std"),
            max_sample_reward: get_metric("rollout/raw_reward_max")
                .max(previous.map_or(f64::MIN, |previous| previous.max_sample_reward)),
            entropy: metrics.get("rollout/entropy").or(previous.and_then(|previous| previous.entropy)),
            zero_std_fraction: get_metric("rollout/zero_std/percentage"),
            truncated_fraction: get_metric("rollout/truncated_ratio"),
        });
        let step = self.history.len();
        if step <= RECENT_WINDOW_STEPS {
            return Vec::new();
        }
        self.update_baselines();

        let messages = [
            self.detect_falling_reward(),
            self.detect_runaway_entropy(),
            self.detect_vanishing_entropy(),
            self.detect_equal_groups(),
            self.detect_truncation(),
        ];
        let min_consecutive_steps = if self.has_improved() { MIN_CONSECUTIVE_STEPS } else { 1 };
        let mut warnings = Vec::new();
        for ((message, name), state) in messages.into_iter().zip(CONDITION_NAMES).zip(&mut self.conditions) {
            state.consecutive_step_count = if message.is_some() { state.consecutive_step_count + 1 } else { 0 };
            if let Some(message) = message
                && state.consecutive_step_count >= min_consecutive_steps
                && state.last_triggered_step.replace(step).is_none_or(|last_step| step - last_step > COOLDOWN_STEPS)
            {
                warnings.push(CollapseWarning { name, message });
            }
        }
        warnings
    }

    fn update_baselines(&mut self) {
        // The first windows are shorter, so that a run that diverges in its first updates is compared with its start.
        let end = self.history.len() - RECENT_WINDOW_STEPS;
        let baseline = &self.history[end.saturating_sub(BASELINE_WINDOW_STEPS)..end];
        let window =
            RewardWindow { mean_reward: average_over(baseline, |step| step.reward), step_count: baseline.len() };
        let get_lower_bound = |window: RewardWindow| {
            window.mean_reward - 2.0 * self.estimate_reward_sem() / (window.step_count as f64).sqrt()
        };
        self.best_reward_window =
            self.best_reward_window.filter(|&best| get_lower_bound(best) > get_lower_bound(window)).or(Some(window));
        self.min_entropy = self.min_entropy.min(average_entropy(baseline));
        self.max_reward_std = self.max_reward_std.max(average_over(baseline, |step| step.reward_std));
    }

    fn get_recent_steps(&self) -> &[StepStatistics] {
        &self.history[self.history.len() - RECENT_WINDOW_STEPS..]
    }

    fn get_recent_reward(&self) -> f64 {
        average_over(self.get_recent_steps(), |step| step.reward)
    }

    /// Returns whether the recent reward is significantly above that of the first steps.
    fn has_improved(&self) -> bool {
        let first_steps = &self.history[..BASELINE_WINDOW_STEPS.min(self.history.len() - RECENT_WINDOW_STEPS)];
        let improvement = self.get_recent_reward() - average_over(first_steps, |step| step.reward);
        improvement > 2.0 * self.estimate_difference_sem(first_steps.len())
    }

    /// Returns the standard error of the difference between the recent reward and a mean over `step_count` steps.
    fn estimate_difference_sem(&self, step_count: usize) -> f64 {
        self.estimate_reward_sem() * (1.0 / step_count as f64 + 1.0 / RECENT_WINDOW_STEPS as f64).sqrt()
    }

    /// Returns the standard error of one step's mean reward.
    fn estimate_reward_sem(&self) -> f64 {
        let steps = &self.history[self.history.len().saturating_sub(STANDARD_ERROR_WINDOW_STEPS)..];
        average_over(steps, |step| step.reward_sem.powi(2)).sqrt()
    }

    /// Returns whether the reward has covered 80% of the distance from its initial value to the maximum of any sample.
    /// Low entropy and equal groups then indicate convergence, not collapse.
    fn is_task_solved(&self) -> bool {
        let initial_reward = self.history[0].reward;
        let max_reward = self.history[self.history.len() - 1].max_sample_reward;
        max_reward > initial_reward && self.get_recent_reward() - initial_reward >= 0.8 * (max_reward - initial_reward)
    }

    fn describe_instability_causes(&self) -> String {
        let RlConfig { entropy_coef, kl_coef, ppo_epoch_count, minibatch_count, .. } = self.config;
        let causes = [
            (entropy_coef > 0.0).then_some("the entropy bonus (lower rl.entropy_coef)"),
            (kl_coef > 0.0).then_some("the KL term (lower rl.kl_coef)"),
            (ppo_epoch_count * minibatch_count > 1)
                .then_some("too many updates on one rollout (lower rl.passes or rl.minibatches)"),
            Some("a learning rate that is too high (lower optim.lr)"),
        ];
        causes.into_iter().flatten().collect::<Vec<_>>().join(", or ")
    }

    /// The decrease must exceed the sampling noise of the prompts, and half the standard deviation of the rewards.
    fn detect_falling_reward(&self) -> Option<String> {
        let best = self.best_reward_window?;
        let reward = self.get_recent_reward();
        // The expected range of the noise grows with the number of steps.
        let z_threshold = 4.0 + (self.history.len() as f64).ln() / 3.0;
        let min_decrease = (z_threshold * self.estimate_difference_sem(best.step_count)).max(0.5 * self.max_reward_std);
        (best.mean_reward - reward > min_decrease).then(|| {
            let cause = self.describe_instability_causes();
            format!("the reward has fallen from {:.3} to {reward:.3}. The likely cause is {cause}", best.mean_reward)
        })
    }

    fn detect_runaway_entropy(&self) -> Option<String> {
        let min_entropy = self.min_entropy;
        let entropy = average_entropy(self.get_recent_steps());
        (entropy > 2.0 * min_entropy && entropy > min_entropy + 1.0).then(|| {
            let cause = self.describe_instability_causes();
            format!("the entropy has risen from {min_entropy:.2} to {entropy:.2}. The likely cause is {cause}")
        })
    }

    fn detect_vanishing_entropy(&self) -> Option<String> {
        let initial_entropy = self.history.iter().find_map(|step| step.entropy)?;
        let entropy = average_entropy(self.get_recent_steps());
        (entropy < 0.1 * initial_entropy && entropy < 0.05 && !self.is_task_solved()).then(|| {
            format!(
                "the entropy has fallen from {initial_entropy:.2} to {entropy:.3} with the task unsolved, so the model \
                 has stopped exploring. The likely cause is a learning rate that is too high (lower optim.lr); a higher \
                 rl.temperature also helps"
            )
        })
    }

    fn detect_equal_groups(&self) -> Option<String> {
        // With few groups per step, more steps are needed for a reliable fraction.
        let step_count = 32_usize.div_ceil(self.config.prompts_per_step).clamp(RECENT_WINDOW_STEPS, 8);
        let steps = &self.history[self.history.len().checked_sub(step_count)?..];
        let zero_std_fraction = average_over(steps, |step| step.zero_std_fraction);
        if zero_std_fraction < 0.95 || self.is_task_solved() {
            return None;
        }
        let reward = average_over(steps, |step| step.reward);
        let first_step = &self.history[0];
        let cause = if first_step.zero_std_fraction == 1.0 {
            "a task that is too hard or too easy, or a reward that does not match the format of the completions (read \
             rollouts/)"
                .to_owned()
        } else if reward < first_step.reward {
            self.describe_instability_causes()
        } else {
            "a policy that has converged to one completion per prompt (lower optim.lr)".to_owned()
        };
        Some(format!(
            "{:.0}% of groups have equal rewards, {reward:.3} on average, so their advantages are 0. The likely cause \
             is {cause}",
            100.0 * zero_std_fraction
        ))
    }

    fn detect_truncation(&self) -> Option<String> {
        let truncated_fraction = average_over(self.get_recent_steps(), |step| step.truncated_fraction);
        if truncated_fraction < 0.5 {
            return None;
        }
        let cause = if self.history[0].truncated_fraction >= 0.3 {
            "too low a limit (raise rl.max_tokens), or raw text prompts for a chat model (set data.chat)"
        } else if self.config.environment.is_some() {
            "completions that have become too long, or episodes that exceed rl.env.max_context"
        } else {
            "a reward that favors long completions, or a model that no longer stops (set rl.overlong_buffer)"
        };
        Some(format!(
            "{:.0}% of samples are truncated at {} tokens. The likely cause is {cause}",
            100.0 * truncated_fraction,
            self.config.max_tokens
        ))
    }
}

#[cfg(test)]
mod tests {
    use common::RngKey;

    use super::*;
    use crate::rollout_metrics::{compute_reward_metrics, compute_zero_std_metrics};

    /// The behavior of a simulated policy at one step.
    #[derive(Clone, Copy)]
    struct SimulatedStep {
        success_rate: f64,
        entropy: f64,
        truncated_fraction: f64,
    }

    const HEALTHY: SimulatedStep = SimulatedStep { success_rate: 0.6, entropy: 0.8, truncated_fraction: 0.0 };

    /// Returns the step and name of each warning of a simulated run, whose prompts vary widely in difficulty.
    fn collect_warnings(
        seed: u64,
        step_count: usize,
        simulate_step: impl Fn(f64) -> SimulatedStep,
    ) -> Vec<(usize, &'static str)> {
        let mut detector = CollapseDetector::new(RlConfig::default());
        let mut warnings = Vec::new();
        for step in 1..=step_count {
            let SimulatedStep { success_rate, entropy, truncated_fraction } = simulate_step(step as f64);
            let sample_unit_interval = |key: RngKey| f64::from(key.sample_symmetric()) / 2.0 + 0.5;
            let sample_group_rewards = |group_index| {
                let key = RngKey::new(seed).fold_in(step as u64).fold_in(group_index);
                let half_range = success_rate.min(1.0 - success_rate);
                let group_rate = success_rate + 2.0 * half_range * (sample_unit_interval(key) - 0.5);
                (0..16).map(|index| f64::from(sample_unit_interval(key.fold_in(index)) < group_rate)).collect()
            };
            let rewards: Vec<Vec<f64>> = (0..8).map(sample_group_rewards).collect();
            let mut metrics = compute_reward_metrics(&rewards);
            metrics.extend(compute_zero_std_metrics(&rewards));
            metrics.insert("rollout/truncated_ratio", (16.0 * truncated_fraction).ceil() / 16.0);
            metrics.insert("rollout/entropy", entropy);
            warnings.extend(detector.observe_step(&metrics).into_iter().map(|warning| (step, warning.name)));
        }
        warnings
    }

    #[test]
    fn healthy_runs_get_no_warning() {
        let stationary = SimulatedStep { success_rate: 0.5, truncated_fraction: 0.1, ..HEALTHY };
        let simulate_convergence = |step: f64| SimulatedStep {
            success_rate: (0.2 + step / 30.0).min(1.0),
            entropy: (-step / 10.0).exp(),
            ..HEALTHY
        };
        for seed in 0..10 {
            assert_eq!(collect_warnings(seed, 500, |_| stationary), []);
            assert_eq!(collect_warnings(seed, 100, simulate_convergence), []);
        }
    }

    #[test]
    fn improved_run_is_warned_only_if_it_does_not_recover() {
        let regress_until = |last_step: f64| {
            collect_warnings(0, 80, |step| match step > 40.0 && step <= last_step {
                true => SimulatedStep { success_rate: 0.45, entropy: 3.0, truncated_fraction: 0.9 },
                false => SimulatedStep { success_rate: (0.2 + step / 30.0).min(0.9), ..HEALTHY },
            })
        };
        assert_eq!(regress_until(46.0), []);
        let warnings = regress_until(80.0);
        assert!(matches!(warnings[..], [(50..=53, _), (50..=53, _), (50..=53, _)]), "{warnings:?}");
    }

    #[test]
    fn each_condition_is_reported_once_within_four_steps() {
        for (expected, collapsed) in [
            ("falling_reward", SimulatedStep { success_rate: 0.15, ..HEALTHY }),
            ("runaway_entropy", SimulatedStep { entropy: 3.0, ..HEALTHY }),
            ("vanishing_entropy", SimulatedStep { entropy: 0.01, ..HEALTHY }),
            ("truncation", SimulatedStep { truncated_fraction: 0.9, ..HEALTHY }),
        ] {
            let warnings = collect_warnings(0, 80, |step| if step > 30.0 { collapsed } else { HEALTHY });
            assert!(matches!(warnings[..], [(31..=34, name)] if name == expected), "{expected}: {warnings:?}");
        }
        assert_eq!(collect_warnings(0, 80, |_| SimulatedStep { success_rate: 0.0, ..HEALTHY }), [(4, "equal_groups")]);
        let diverge_immediately = |step| SimulatedStep { success_rate: if step > 1.0 { 0.0 } else { 0.3 }, ..HEALTHY };
        assert_eq!(collect_warnings(0, 80, diverge_immediately), [(4, "falling_reward"), (5, "equal_groups")]);
    }
}
