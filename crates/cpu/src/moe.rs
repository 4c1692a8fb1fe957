//! Mixture-of-experts routing, and the dispatch and combine steps of expert parallelism.

use std::ops::Range;

use half::bf16;
use ops::{LocalRouting, MoeOps, NOT_LOCAL, Result, RouterConfig, SigmoidScoring};
use rayon::prelude::*;

use crate::device::Cpu;
use crate::math::{compute_exp, compute_sigmoid, convert_to_bf16, convert_to_f32, find_max, sum_values};
use crate::tensor::{Tensor, allocate_zeros, create_column, get_row, par_rows_mut, sum_rows};

type Routing = ops::Routing<Cpu>;

fn compute_softmax(logits: &[f32]) -> Vec<f32> {
    let max_logit = find_max(logits);
    let denominator = sum_values(logits, |logit| compute_exp(logit - max_logit));
    logits.iter().map(|logit| compute_exp(logit - max_logit) / denominator).collect()
}

/// Returns the indices of all experts in descending order of `scores`.
fn rank_experts(scores: &[f32]) -> Vec<u32> {
    let mut experts: Vec<u32> = (0..scores.len() as u32).collect();
    // The sort is stable, so ties go to the lowest index. Adding 0 makes -0 equal to 0.
    experts.sort_by(|&left, &right| (scores[right as usize] + 0.0).total_cmp(&(scores[left as usize] + 0.0)));
    experts
}

/// Routes every token with `route_token`, which receives the token's logits and fills in its top-k ids and weights.
fn build_routing(
    logits: &Tensor<f32>,
    config: RouterConfig,
    route_token: impl Fn(&[f32], &mut [u32], &mut [f32]) + Sync,
) -> Result<Routing> {
    let mut topk_ids = allocate_zeros(logits.row_count(), config.top_k)?;
    let mut topk_weights = allocate_zeros(logits.row_count(), config.top_k)?;
    par_rows_mut(&mut topk_ids).zip(par_rows_mut(&mut topk_weights)).for_each(|((token, ids), (_, weights))| {
        route_token(&get_row(logits, token)[..config.expert_count], ids, weights);
    });
    let mut sorted_ids: Vec<u32> = (0..topk_ids.element_count() as u32).collect();
    sorted_ids.sort_by_key(|&index| topk_ids.buffer[index as usize]);
    let find_offset = |expert| sorted_ids.partition_point(|&index| topk_ids.buffer[index as usize] < expert) as u32;
    let expert_offsets = (0..=config.expert_count as u32).map(find_offset).collect();
    Ok(Routing {
        topk_ids,
        topk_weights,
        sorted_token_ids: Tensor::new(1, sorted_ids.len(), sorted_ids),
        expert_offsets: Tensor::new(1, config.expert_count + 1, expert_offsets),
        sparsity: 1,
    })
}

impl MoeOps for Cpu {
    fn route_by_softmax(&self, logits: &Tensor<f32>, config: RouterConfig) -> Result<Routing> {
        build_routing(logits, config, |logits, topk_ids, topk_weights| {
            let ranked_experts = rank_experts(logits);
            topk_ids.copy_from_slice(&ranked_experts[..config.top_k]);
            let softmax_experts = if config.renormalize { &ranked_experts[..config.top_k] } else { &ranked_experts };
            let softmax_logits: Vec<f32> = softmax_experts.iter().map(|&expert| logits[expert as usize]).collect();
            topk_weights.copy_from_slice(&compute_softmax(&softmax_logits)[..config.top_k]);
        })
    }

    fn route_by_softmax_backward(
        &self,
        topk_weight_gradient: &Tensor<f32>,
        logits: &Tensor<f32>,
        routing: &Routing,
        config: RouterConfig,
    ) -> Result<Tensor<bf16>> {
        let mut logit_gradient = allocate_zeros(logits.row_count(), logits.column_count())?;
        par_rows_mut(&mut logit_gradient).for_each(|(token, output)| {
            let weights = get_row(&routing.topk_weights, token);
            let gradients = &topk_weight_gradient.buffer[token * config.top_k..];
            let mean_gradient: f32 = weights.iter().zip(gradients).map(|(weight, gradient)| weight * gradient).sum();
            if !config.renormalize {
                let probabilities = compute_softmax(&get_row(logits, token)[..config.expert_count]);
                for (output, probability) in output.iter_mut().zip(probabilities) {
                    *output = convert_to_bf16(-probability * mean_gradient);
                }
            }
            for ((&expert, weight), gradient) in get_row(&routing.topk_ids, token).iter().zip(weights).zip(gradients) {
                output[expert as usize] = convert_to_bf16(weight * (gradient - mean_gradient));
            }
        });
        Ok(logit_gradient)
    }

    fn route_by_sigmoid(
        &self,
        logits: &Tensor<f32>,
        config: RouterConfig,
        scoring: &SigmoidScoring<Self>,
    ) -> Result<Routing> {
        build_routing(logits, config, |logits, topk_ids, topk_weights| {
            let biased_logits = logits.iter().zip(&scoring.correction_bias.buffer);
            let scores: Vec<f32> = biased_logits.map(|(&logit, bias)| compute_sigmoid(logit) + bias).collect();
            topk_ids.copy_from_slice(&rank_experts(&scores)[..config.top_k]);
            for (weight, expert) in topk_weights.iter_mut().zip(topk_ids) {
                *weight = compute_sigmoid(logits[*expert as usize]);
            }
            let denominator = if config.renormalize { topk_weights.iter().sum::<f32>() + 1e-20 } else { 1.0 };
            topk_weights.iter_mut().for_each(|weight| *weight = *weight / denominator * scoring.routed_scaling_factor);
        })
    }

    fn route_by_sigmoid_backward(
        &self,
        topk_weight_gradient: &Tensor<f32>,
        logits: &Tensor<f32>,
        routing: &Routing,
        config: RouterConfig,
        scoring: &SigmoidScoring<Self>,
    ) -> Result<Tensor<bf16>> {
        let mut logit_gradient = allocate_zeros(logits.row_count(), logits.column_count())?;
        par_rows_mut(&mut logit_gradient).for_each(|(token, output)| {
            let weights = get_row(&routing.topk_weights, token);
            let gradients = &topk_weight_gradient.buffer[token * config.top_k..];
            let dot: f32 = weights.iter().zip(gradients).map(|(weight, gradient)| weight * gradient).sum();
            let mean_gradient = if config.renormalize { dot / scoring.routed_scaling_factor } else { 0.0 };
            for ((&expert, weight), gradient) in get_row(&routing.topk_ids, token).iter().zip(weights).zip(gradients) {
                let complement = compute_sigmoid(-get_row(logits, token)[expert as usize]);
                output[expert as usize] = convert_to_bf16(complement * weight * (gradient - mean_gradient));
            }
        });
        Ok(logit_gradient)
    }

    fn add_shared_expert_output(&self, expert_outputs: &mut Tensor<bf16>, shared_output: &Tensor<bf16>) -> Result<()> {
        let elements_per_token = expert_outputs.element_count() / shared_output.row_count();
        expert_outputs.buffer.par_chunks_mut(elements_per_token).enumerate().for_each(|(token, outputs)| {
            for (output, &shared) in outputs.iter_mut().zip(get_row(shared_output, token)) {
                *output = convert_to_bf16(convert_to_f32(*output) + convert_to_f32(shared));
            }
        });
        Ok(())
    }

    fn select_local_routing(
        &self,
        routing: &Routing,
        local_experts: Range<usize>,
        is_packed: bool,
    ) -> Result<LocalRouting<Self>> {
        let top_k = routing.topk_ids.column_count();
        let global_offsets = &routing.expert_offsets.buffer[local_experts.start..=local_experts.end];
        let local_range = global_offsets[0] as usize..global_offsets[local_experts.len()] as usize;
        let local_ids = &routing.sorted_token_ids.buffer[local_range];
        let mut row_indices = vec![NOT_LOCAL; routing.routed_token_count()];
        for (packed_row, &id) in (0..).zip(local_ids) {
            row_indices[id as usize] = if is_packed { packed_row } else { id };
        }
        // Without local routed tokens, the first expert gets routed token 0 as a dummy.
        let needs_dummy = local_ids.is_empty();
        let listed_ids = if needs_dummy { &[0] } else { local_ids };
        let get_offset =
            |(expert, offset): (usize, &u32)| (offset - global_offsets[0]).max(u32::from(needs_dummy && expert > 0));
        let get_weight = |&id: &u32| if needs_dummy { 0.0 } else { routing.topk_weights.buffer[id as usize] };
        let topk_weights =
            if is_packed { listed_ids.iter().map(get_weight).collect() } else { routing.topk_weights.buffer.clone() };
        let sorted_ids = if is_packed { (0..listed_ids.len() as u32).collect() } else { listed_ids.to_vec() };
        Ok(LocalRouting {
            routing: Routing {
                topk_ids: allocate_zeros(topk_weights.len(), 1)?,
                topk_weights: create_column(topk_weights),
                sorted_token_ids: create_column(sorted_ids),
                expert_offsets: create_column(global_offsets.iter().enumerate().map(get_offset).collect()),
                sparsity: if is_packed { 1 } else { routing.expert_count() / local_experts.len() },
            },
            row_indices: Tensor::new(routing.topk_ids.row_count(), top_k, row_indices),
            token_indices: is_packed.then(|| create_column(listed_ids.iter().map(|id| id / top_k as u32).collect())),
        })
    }

    fn combine_expert_outputs(&self, expert_outputs: &Tensor<bf16>, row_indices: &Tensor<u32>) -> Result<Tensor<bf16>> {
        sum_rows(expert_outputs, row_indices.row_count(), |token| {
            get_row(row_indices, token).iter().filter(|&&row| row != NOT_LOCAL).map(|&row| row as usize)
        })
    }

    fn gather_routed_values(&self, local_values: &Tensor<f32>, row_indices: &Tensor<u32>) -> Result<Tensor<f32>> {
        let get_value = |&row: &u32| if row == NOT_LOCAL { 0.0 } else { local_values.buffer[row as usize] };
        Ok(create_column(row_indices.buffer.iter().map(get_value).collect()))
    }
}
