//! Group-relative advantages and the policy-gradient losses of GRPO and its variants.
//!
//! A token has a log-probability under the current policy (`logprob`), under the policy before the update
//! (`old_logprob`), and under the reference policy. Its probability ratio is `ratio = exp(logprob - old_logprob)`.

use engine::{TokenGradient, TokenScore};

use super::kl::{KlEstimator, KlTerm};
use super::reduction::LossReduction;
use crate::statistics::{compute_mean, compute_standard_deviation, subtract_mean};

/// The surrogate loss, which is minimized in place of the negative reward.
///
/// For an advantage `A`, PPO's clipped loss is `clipped(r) = -min(r * A, clip(r) * A)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PolicySurrogate {
    /// `clipped(ratio)` for each token, as in GRPO.
    TokenRatio,
    /// `clipped` of the geometric mean of the sequence's ratios, as in GSPO.
    SequenceRatio,
    /// `-clip(ratio) * A * logprob`, with no gradient through `ratio`, as in CISPO.
    ClippedImportanceWeight,
}

/// The loss of RL: a surrogate, plus a KL term, minus an entropy bonus.
#[derive(Clone, Copy, Debug)]
pub struct PolicyLoss {
    /// The policy-gradient term.
    pub surrogate: PolicySurrogate,
    /// The reduction of all three terms.
    pub reduction: LossReduction,
    /// Whether advantages are divided by the standard deviation of their group's rewards.
    pub scale_advantages: bool,
    /// Ratios are clipped below at `1 - clip_low`.
    pub clip_low: f64,
    /// Ratios are clipped above at `1 + clip_high`.
    pub clip_high: f64,
    /// The estimator of the KL term.
    pub kl_estimator: KlEstimator,
    /// The coefficient of the KL term.
    pub kl_coef: f64,
    /// The coefficient of the entropy bonus.
    pub entropy_coef: f64,
    /// The upper bound of truncated importance sampling.
    pub importance_cap: f64,
}

/// The `loss_inputs` of a `Datum` for [`PolicyLoss`]. Each slice has one value per target.
#[derive(Clone, Copy, Debug)]
pub struct PolicyLossInputs<'a> {
    /// The advantage of every target.
    pub advantage: f64,
    /// The divisor of the summed loss, from [`LossReduction::compute_normalizers`].
    pub normalizer: f64,
    /// The log-probabilities before the update.
    pub old_logprobs: &'a [f32],
    /// The sampler's log-probabilities, if they can differ from `old_logprobs`. The surrogate is then multiplied by
    /// the importance weight `exp(old_logprob - rollout_logprob)`.
    pub rollout_logprobs: Option<&'a [f32]>,
    /// The reference policy's log-probabilities, if there is a KL term.
    pub reference_logprobs: Option<&'a [f32]>,
}

/// The loss and its terms, accumulated over a minibatch.
#[derive(Clone, Copy, Debug, Default)]
pub struct PolicyLossTerms {
    /// The loss that is minimized.
    pub total_loss: f64,
    /// The surrogate's contribution to `total_loss`.
    pub surrogate_loss: f64,
    /// The KL estimate, without `kl_coef`.
    pub kl_estimate: f64,
    /// The number of tokens whose ratio was clipped.
    pub clipped_token_count: usize,
    /// The sum of the importance weights, before truncation.
    pub importance_weight_sum: f64,
    /// The sum of `|weight - 1|` over the importance weights, before truncation.
    pub importance_weight_abs_diff_sum: f64,
    /// The number of importance weights above `importance_cap`.
    pub truncated_weight_count: usize,
}

/// The surrogate loss of one token.
struct SurrogateTerm {
    loss: f64,
    /// The derivative of `loss` with respect to the token's log-probability.
    gradient: f64,
    is_clipped: bool,
}

impl PolicyLoss {
    /// Returns the advantages of one group.
    ///
    /// `reference_log_ratios` holds each sample's sum of `old_logprob - reference_logprob`. Only [`KlEstimator::K1`]
    /// uses it.
    pub fn compute_advantages(&self, rewards: &[f64], reference_log_ratios: Option<&[f64]>) -> Vec<f64> {
        let scale = if self.scale_advantages { compute_standard_deviation(rewards) + 1e-6 } else { 1.0 };
        let mut advantages: Vec<f64> = subtract_mean(rewards).iter().map(|deviation| deviation / scale).collect();
        // The penalty is applied after the scaling. Applied before it, the penalty would dominate every group with
        // equal rewards, however small `kl_coef` is.
        if let (KlEstimator::K1, Some(log_ratios)) = (self.kl_estimator, reference_log_ratios) {
            for (advantage, log_ratio) in advantages.iter_mut().zip(subtract_mean(log_ratios)) {
                *advantage -= self.kl_coef * log_ratio;
            }
        }
        advantages
    }

    /// Adds the loss of one `Datum` to `terms`, and returns its gradients with respect to `scores`.
    pub fn compute_gradients(
        &self,
        inputs: &PolicyLossInputs,
        scores: &[TokenScore],
        terms: &mut PolicyLossTerms,
    ) -> Vec<TokenGradient> {
        let PolicyLossInputs { advantage, normalizer, old_logprobs, rollout_logprobs, reference_logprobs } = *inputs;
        let get_log_ratio = |index: usize| f64::from(scores[index].logprob) - f64::from(old_logprobs[index]);
        let sequence_ratio = (self.surrogate == PolicySurrogate::SequenceRatio)
            .then(|| compute_mean((0..scores.len()).map(get_log_ratio)).exp());

        let mut gradients = Vec::with_capacity(scores.len());
        for (index, score) in scores.iter().enumerate() {
            let logprob = f64::from(score.logprob);
            let ratio = get_log_ratio(index).exp();
            // Each of n tokens contributes 1 / n to the log of the sequence ratio, which appears in n equal losses.
            // So the per-token gradient has the same form for both kinds of ratio.
            let surrogate = self.compute_surrogate(sequence_ratio.unwrap_or(ratio), advantage, logprob);
            let importance_weight = rollout_logprobs.map_or(1.0, |rollout_logprobs| {
                let weight = (f64::from(old_logprobs[index]) - f64::from(rollout_logprobs[index])).exp();
                terms.importance_weight_sum += weight;
                terms.importance_weight_abs_diff_sum += (weight - 1.0).abs();
                terms.truncated_weight_count += usize::from(weight > self.importance_cap);
                weight.min(self.importance_cap)
            });
            let surrogate_loss = importance_weight * surrogate.loss;
            let surrogate_gradient = importance_weight * surrogate.gradient;
            let kl = reference_logprobs.map_or(KlTerm::default(), |reference_logprobs| {
                self.kl_estimator.compute_term(logprob - f64::from(reference_logprobs[index]), ratio)
            });

            let entropy_bonus = self.entropy_coef * f64::from(score.entropy);
            terms.total_loss += (surrogate_loss + self.kl_coef * kl.loss - entropy_bonus) / normalizer;
            terms.surrogate_loss += surrogate_loss / normalizer;
            terms.kl_estimate += kl.estimate / normalizer;
            terms.clipped_token_count += usize::from(surrogate.is_clipped);
            gradients.push(TokenGradient {
                logprob: ((surrogate_gradient + self.kl_coef * kl.gradient) / normalizer) as f32,
                entropy: (-self.entropy_coef / normalizer) as f32,
            });
        }
        gradients
    }

    fn compute_surrogate(&self, ratio: f64, advantage: f64, logprob: f64) -> SurrogateTerm {
        let clipped_ratio = ratio.clamp(1.0 - self.clip_low, 1.0 + self.clip_high);
        match self.surrogate {
            PolicySurrogate::ClippedImportanceWeight => SurrogateTerm {
                loss: -clipped_ratio * advantage * logprob,
                gradient: -clipped_ratio * advantage,
                is_clipped: clipped_ratio != ratio,
            },
            _ if ratio * advantage <= clipped_ratio * advantage => {
                SurrogateTerm { loss: -ratio * advantage, gradient: -ratio * advantage, is_clipped: false }
            }
            _ => SurrogateTerm { loss: -clipped_ratio * advantage, gradient: 0.0, is_clipped: true },
        }
    }
}
