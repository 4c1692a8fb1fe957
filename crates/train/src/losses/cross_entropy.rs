//! The loss of SFT.

use engine::{Datum, Loss, TokenGradient, TokenScore};

/// The mean negative log-likelihood over all target tokens of a batch.
pub struct CrossEntropyLoss {
    target_count: f64,
    loss_sum: f64,
    entropy_sum: f64,
}

impl CrossEntropyLoss {
    /// Returns the loss of a batch that consists of `data`.
    pub fn new(data: &[Datum]) -> Self {
        let target_count = data.iter().map(|datum| datum.targets.len()).sum::<usize>() as f64;
        Self { target_count, loss_sum: 0.0, entropy_sum: 0.0 }
    }

    /// Returns the number of target tokens in the batch.
    pub fn target_count(&self) -> f64 {
        self.target_count
    }

    /// Returns the loss, after the forward pass over the batch.
    pub fn mean_loss(&self) -> f64 {
        self.loss_sum / self.target_count
    }

    /// Returns the mean entropy at the target positions, after the forward pass over the batch.
    pub fn mean_entropy(&self) -> f64 {
        self.entropy_sum / self.target_count
    }
}

impl Loss<()> for CrossEntropyLoss {
    fn compute_gradients(&mut self, _: &Datum, scores: &[TokenScore]) -> Vec<TokenGradient> {
        self.loss_sum -= scores.iter().map(|score| f64::from(score.logprob)).sum::<f64>();
        self.entropy_sum += scores.iter().map(|score| f64::from(score.entropy)).sum::<f64>();
        vec![TokenGradient { logprob: (-1.0 / self.target_count) as f32, entropy: 0.0 }; scores.len()]
    }
}
