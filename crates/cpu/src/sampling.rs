//! Token sampling and log-probabilities.

use half::bf16;
use ops::{Element, Result, SAMPLING_WEIGHT_SCALE, SamplingOps, SamplingRow, TokenGradient, TokenScore};
use rayon::prelude::*;

use crate::device::Cpu;
use crate::math::{compute_exp, convert_to_bf16, find_max, sum_values, vectorized};
use crate::tensor::{Tensor, allocate_zeros, create_column, get_row, par_rows_mut};

type Logits<'a> = ops::Logits<'a, Cpu>;

/// A token that top-k or top-p may keep.
struct Candidate {
    logit: f32,
    weight: u64,
}

vectorized!(
    fn score_row(logits: &[f32], scale: f32, target_id: usize) -> TokenScore {
        let row_max = find_max(logits) * scale;
        let denominator = sum_values(
            logits,
            #[inline(always)]
            |logit| compute_exp(logit * scale - row_max),
        );
        let weighted_logit_sum = sum_values(
            logits,
            #[inline(always)]
            |logit| compute_exp(logit * scale - row_max) * (logit * scale - row_max),
        );
        let log_denominator = denominator.ln();
        TokenScore {
            logprob: (logits[target_id] * scale - row_max) - log_denominator,
            entropy: log_denominator - weighted_logit_sum / denominator,
            logsumexp: row_max + log_denominator,
        }
    }

    fn score_row_backward(
        logit_gradients: &mut [bf16],
        logits: &[f32],
        scale: f32,
        target_id: usize,
        score: TokenScore,
        gradient: TokenGradient,
    ) {
        for (token_id, (output, logit)) in logit_gradients.iter_mut().zip(logits).enumerate() {
            let logprob = logit * scale - score.logsumexp;
            let softmax_term = compute_exp(logprob) * (gradient.logprob + gradient.entropy * (logprob + score.entropy));
            let target_term = if token_id == target_id { gradient.logprob } else { 0.0 };
            *output = convert_to_bf16((target_term - softmax_term) * scale);
        }
    }

    fn compute_sampling_weights(logits: &[f32], scale: f32) -> Vec<u64> {
        let row_max = find_max(logits) * scale;
        let mut weights = vec![0; logits.len()];
        for (weight, logit) in weights.iter_mut().zip(logits) {
            *weight = (compute_exp(logit * scale - row_max) * SAMPLING_WEIGHT_SCALE) as u64;
        }
        weights
    }
);

/// Calls `map_row` with the index and the unpadded logits of each row, and returns the results as a column.
fn map_rows<T: Element>(logits: &Logits, map_row: impl Fn(usize, &[f32]) -> T + Sync) -> Tensor<T> {
    let rows = (0..logits.values.row_count()).into_par_iter();
    create_column(rows.map(|row| map_row(row, &get_row(logits.values, row)[..logits.vocab_size])).collect())
}

/// Returns `None` only if `logits` contains NaN.
fn sample_row(logits: &[f32], scale: f32, parameters: SamplingRow) -> Option<usize> {
    if parameters.top_k == 1 {
        let max_logit = find_max(logits);
        return logits.iter().position(|&logit| logit == max_logit);
    }
    let mut weights = compute_sampling_weights(logits, scale);
    apply_top_k_top_p(&mut weights, logits, parameters.top_k as usize, parameters.top_p);
    let total_weight: u64 = weights.iter().sum();
    let threshold = ((u128::from(parameters.random_bits) * u128::from(total_weight)) >> 64) as u64;
    let mut cumulative_weight = 0;
    weights.iter().position(|weight| {
        cumulative_weight += weight;
        cumulative_weight > threshold
    })
}

/// Zeroes the `weights` of the tokens that top-k and then top-p exclude.
fn apply_top_k_top_p(weights: &mut [u64], logits: &[f32], top_k: usize, top_p: f32) {
    let compare_descending = |left: &Candidate, right: &Candidate| right.logit.total_cmp(&left.logit);
    let list_candidates = |weights: &[u64], min_weight: u64| -> Vec<Candidate> {
        let candidates = logits.iter().zip(weights).map(|(&logit, &weight)| Candidate { logit, weight });
        candidates.filter(|candidate| candidate.weight >= min_weight).collect()
    };
    let mask_below = |weights: &mut [u64], min_logit: f32| {
        weights.iter_mut().zip(logits).filter(|(_, logit)| **logit < min_logit).for_each(|(weight, _)| *weight = 0);
    };
    if top_k < logits.len() {
        let min_logit = list_candidates(weights, 0).select_nth_unstable_by(top_k - 1, compare_descending).1.logit;
        mask_below(weights, min_logit);
    }
    if top_p < 1.0 {
        let total_weight: u64 = weights.iter().sum();
        let nucleus_weight = ((total_weight as f64 * f64::from(top_p)) as u64).min(total_weight);
        // All tokens below this weight together weigh less than what top-p excludes, so they need no sorting.
        let mut candidates = list_candidates(weights, (total_weight - nucleus_weight) / logits.len() as u64);
        candidates.sort_unstable_by(compare_descending);
        let mut cumulative_weight = 0;
        let last_candidate = candidates.iter().find(|candidate| {
            cumulative_weight += candidate.weight;
            cumulative_weight >= nucleus_weight
        });
        mask_below(weights, last_candidate.map_or(f32::NEG_INFINITY, |candidate| candidate.logit));
    }
}

impl SamplingOps for Cpu {
    fn sample_tokens(&self, logits: &Logits, sampling_rows: &Tensor<SamplingRow>) -> Result<Tensor<u32>> {
        // A row with NaN gets token 0, and the caller detects it by its log-probability.
        Ok(map_rows(logits, |row, values| {
            sample_row(values, logits.scales.buffer[row], sampling_rows.buffer[row]).unwrap_or(0) as u32
        }))
    }

    fn compute_logprobs(&self, logits: &Logits, target_ids: &Tensor<u32>) -> Result<Tensor<TokenScore>> {
        Ok(map_rows(logits, |row, values| {
            score_row(values, logits.scales.buffer[row], target_ids.buffer[row] as usize)
        }))
    }

    fn compute_logprobs_backward(
        &self,
        token_gradients: &Tensor<TokenGradient>,
        logits: &Logits,
        target_ids: &Tensor<u32>,
        scores: &Tensor<TokenScore>,
    ) -> Result<Tensor<bf16>> {
        let mut logit_gradients = allocate_zeros(logits.values.row_count(), logits.values.column_count())?;
        par_rows_mut(&mut logit_gradients).for_each(|(row, output)| {
            score_row_backward(
                output,
                &get_row(logits.values, row)[..logits.vocab_size],
                logits.scales.buffer[row],
                target_ids.buffer[row] as usize,
                scores.buffer[row],
                token_gradients.buffer[row],
            );
        });
        Ok(logit_gradients)
    }
}
