//! Estimators of the KL divergence between the policy and the reference policy.
//!
//! For one token, `reference_log_ratio = logprob - reference_logprob` and `ratio = exp(logprob - old_logprob)`.

use serde::{Deserialize, Serialize};

/// A KL estimator. Each is applied where its gradient is useful: to the advantage or to the loss.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum KlEstimator {
    /// `reference_log_ratio`, summed over the sample and subtracted from its advantage. As a loss, its expected
    /// gradient would be 0.
    K1,
    /// The loss `reference_log_ratio^2 / 2`.
    K2,
    /// The loss `ratio * (exp(-reference_log_ratio) - 1 + reference_log_ratio)`.
    K3,
    /// K3 without `ratio`, as in GRPO's paper. Its gradient is that of the reverse divergence, and is unbounded.
    K3Unweighted,
}

/// The KL term of one token, before the multiplication by `kl_coef`.
#[derive(Clone, Copy, Default)]
pub(super) struct KlTerm {
    pub estimate: f64,
    pub loss: f64,
    /// The derivative of `loss` with respect to the token's log-probability.
    pub gradient: f64,
}

impl KlEstimator {
    pub(super) fn compute_term(self, reference_log_ratio: f64, ratio: f64) -> KlTerm {
        let compute_k3 = || (-reference_log_ratio).exp_m1() + reference_log_ratio;
        let create_loss_term = |estimate, gradient| KlTerm { estimate, loss: estimate, gradient };
        match self {
            Self::K1 => KlTerm { estimate: reference_log_ratio, loss: 0.0, gradient: 0.0 },
            Self::K2 => create_loss_term(reference_log_ratio * reference_log_ratio / 2.0, reference_log_ratio),
            Self::K3 => create_loss_term(ratio * compute_k3(), ratio * reference_log_ratio),
            Self::K3Unweighted => create_loss_term(compute_k3(), -(-reference_log_ratio).exp_m1()),
        }
    }
}
