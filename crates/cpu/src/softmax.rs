//! The softmax of one row of attention scores, shared by GQA and MLA.

use half::bf16;

use crate::math::{compute_exp, convert_to_bf16, find_max, sum_values, vectorized};

/// The normalization of one row's softmax.
#[derive(Clone, Copy)]
pub struct SoftmaxNormalizer {
    /// The sum of the unnormalized weights, before they are rounded to bf16.
    pub denominator: f32,
    pub logsumexp: f32,
}

vectorized!(
    /// Fills `weights` with `exp(scaled_score - row_max)`, and overwrites `scores`.
    pub fn compute_softmax_weights(weights: &mut [bf16], scores: &mut [f32], softmax_scale: f32) -> SoftmaxNormalizer {
        let row_max = find_max(scores) * softmax_scale;
        for (weight, score) in weights.iter_mut().zip(&mut *scores) {
            *score = compute_exp(*score * softmax_scale - row_max);
            *weight = convert_to_bf16(*score);
        }
        let denominator = sum_values(scores, |weight| weight);
        SoftmaxNormalizer { denominator, logsumexp: row_max + denominator.ln() }
    }

    /// Recomputes `probabilities`, and fills `score_gradients` with the gradients of the unscaled `scores`.
    ///
    /// `delta` is the dot product of the row's output and its gradient, as in FlashAttention.
    pub fn backpropagate_softmax(
        probabilities: &mut [bf16],
        score_gradients: &mut [bf16],
        scores: &[f32],
        probability_gradients: &[f32],
        softmax_scale: f32,
        logsumexp: f32,
        delta: f32,
    ) {
        let outputs = probabilities.iter_mut().zip(score_gradients);
        for ((rounded, score_gradient), (score, gradient)) in outputs.zip(scores.iter().zip(probability_gradients)) {
            let probability = compute_exp(score * softmax_scale - logsumexp);
            *rounded = convert_to_bf16(probability);
            *score_gradient = convert_to_bf16(probability * (gradient - delta) * softmax_scale);
        }
    }
);
