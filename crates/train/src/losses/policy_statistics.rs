//! Diagnostics that compare the trainer's scores with the old policy's and the sampler's log-probabilities.

use engine::TokenScore;

use super::policy::PolicyLossInputs;

/// Sums over the target tokens of a minibatch.
#[derive(Clone, Copy, Debug, Default)]
pub struct PolicyStatistics {
    /// The sum of the trainer's log-probabilities.
    pub logprob_sum: f64,
    /// The sum of the trainer's entropies.
    pub entropy_sum: f64,
    /// The sum of `old_logprob - logprob`, PPO's approximate KL divergence.
    pub approximate_kl_sum: f64,
    /// The sum of `|logprob - rollout_logprob|`, the train-inference mismatch.
    pub logprob_abs_diff_sum: f64,
    /// The sum of the K3 estimates of the KL divergence between the sampler and the trainer.
    pub rollout_kl_sum: f64,
    /// The sum over data of the effective sample size of their ratios, as a fraction of their targets.
    pub effective_sample_fraction_sum: f64,
}

impl PolicyStatistics {
    /// Adds the targets of one `Datum`.
    pub fn add_scores(&mut self, inputs: &PolicyLossInputs, scores: &[TokenScore]) {
        let rollout_logprobs = inputs.rollout_logprobs.unwrap_or(inputs.old_logprobs);
        let mut ratio_sum = 0.0;
        let mut squared_ratio_sum = 0.0;
        for ((score, &old_logprob), &rollout_logprob) in scores.iter().zip(inputs.old_logprobs).zip(rollout_logprobs) {
            let logprob = f64::from(score.logprob);
            let log_ratio = logprob - f64::from(old_logprob);
            let rollout_log_ratio = logprob - f64::from(rollout_logprob);
            let ratio = log_ratio.exp();
            self.logprob_sum += logprob;
            self.entropy_sum += f64::from(score.entropy);
            self.approximate_kl_sum -= log_ratio;
            self.logprob_abs_diff_sum += rollout_log_ratio.abs();
            self.rollout_kl_sum += rollout_log_ratio.exp() - 1.0 - rollout_log_ratio;
            ratio_sum += ratio;
            squared_ratio_sum += ratio * ratio;
        }
        self.effective_sample_fraction_sum +=
            ratio_sum * ratio_sum / (squared_ratio_sum * scores.len() as f64).max(f64::MIN_POSITIVE);
    }
}
