//! The inputs and outputs of scoring and training.

use ops::{TokenGradient, TokenScore};

/// A token sequence, the positions whose log-probabilities are computed, and what a loss needs besides those.
#[derive(Clone, Debug)]
pub struct Datum<I = ()> {
    /// The tokens from position 0.
    pub tokens: Vec<u32>,
    /// Ascending positions, none of them 0. Each is predicted from the tokens before it.
    pub targets: Vec<usize>,
    /// The divisor of the logits. 0 means 1, as in greedy decoding.
    pub temperature: f32,
    /// Data for the [`Loss`], such as advantages and the sampler's log-probabilities. The engine does not read it.
    pub loss_inputs: I,
}

impl Datum {
    /// Creates a datum whose targets are all positions from `first_target` on.
    pub fn new(tokens: Vec<u32>, first_target: usize) -> Self {
        let targets = (first_target..tokens.len()).collect();
        Self::with_targets(tokens, targets)
    }

    /// Creates a datum with the given target positions.
    pub fn with_targets(tokens: Vec<u32>, targets: Vec<usize>) -> Self {
        Self { tokens, targets, temperature: 1.0, loss_inputs: () }
    }
}

impl<I> Datum<I> {
    /// Replaces the temperature.
    pub fn with_temperature(self, temperature: f32) -> Self {
        Self { temperature, ..self }
    }

    /// Replaces the loss inputs.
    pub fn with_loss_inputs<J>(self, loss_inputs: J) -> Datum<J> {
        Datum { tokens: self.tokens, targets: self.targets, temperature: self.temperature, loss_inputs }
    }

    /// Returns the tokens that the model must read: all before the last target.
    pub(crate) fn get_input_tokens(&self) -> &[u32] {
        &self.tokens[..self.targets.last().copied().unwrap_or(0)]
    }
}

/// A loss that is a sum over data, differentiated on the host.
pub trait Loss<I> {
    /// Returns the gradient of the loss with respect to each of `scores`, which has one entry per target of `datum`.
    fn compute_gradients(&mut self, datum: &Datum<I>, scores: &[TokenScore]) -> Vec<TokenGradient>;
}

impl<I, F: FnMut(&Datum<I>, &[TokenScore]) -> Vec<TokenGradient>> Loss<I> for F {
    fn compute_gradients(&mut self, datum: &Datum<I>, scores: &[TokenScore]) -> Vec<TokenGradient> {
        self(datum, scores)
    }
}

/// The work that one call of `forward_backward` did.
#[derive(Clone, Copy, Debug, Default)]
pub struct TrainingOutput {
    /// Tokens that went through the model. A shared prefix counts once per micro-batch.
    pub token_count: usize,
    /// Forward passes, over all data-parallel ranks.
    pub micro_batch_count: usize,
}
