//! Losses and their gradients, against TRL's and against exact expectations in f64.

use engine::TokenScore;
use halfbyte_train::config::RlConfig;
use halfbyte_train::losses::{PolicyLoss, PolicyLossInputs, PolicyLossTerms};
use serde_json::{Value, json};

fn parse_loss(rl_table: &Value) -> PolicyLoss {
    serde_json::from_value::<RlConfig>(rl_table.clone()).unwrap().get_policy_loss()
}

fn create_score(logprob: f32, entropy: f32) -> TokenScore {
    TokenScore { logprob, entropy, ..TokenScore::default() }
}

#[track_caller]
fn assert_close(actual: f64, expected: f64, context: &Value) {
    assert!((actual - expected).abs() <= 1e-6 * expected.abs().max(1e-3), "{actual} is not {expected}: {context}");
}

/// In the fixture, the policy is far from the old policy, so ratios are clipped at both bounds.
#[test]
fn losses_and_gradients_match_trl() {
    let trl: Value = serde_json::from_str(include_str!("losses_from_trl.json")).unwrap();
    let read_matrix = |name: &str| serde_json::from_value::<Vec<Vec<f32>>>(trl[name].clone()).unwrap();
    let logprobs = read_matrix("logprobs");
    let old_logprobs = read_matrix("old_logprobs");
    let reference_logprobs = read_matrix("reference_logprobs");
    let entropies = read_matrix("entropies");
    let lengths: Vec<_> = logprobs.iter().map(Vec::len).collect();
    for case in trl["cases"].as_array().unwrap() {
        let loss = parse_loss(&case["rl"]);
        let mut terms = PolicyLossTerms::default();
        let normalizers = loss.reduction.compute_normalizers(&lengths, trl["max_tokens"].as_u64().unwrap() as usize);
        for (sample, normalizer) in normalizers.into_iter().enumerate() {
            let values = logprobs[sample].iter().zip(&entropies[sample]);
            let scores: Vec<_> = values.map(|(&logprob, &entropy)| create_score(logprob, entropy)).collect();
            let inputs = PolicyLossInputs {
                advantage: trl["advantages"][sample].as_f64().unwrap(),
                normalizer,
                old_logprobs: &old_logprobs[sample],
                rollout_logprobs: None,
                reference_logprobs: Some(&reference_logprobs[sample]),
            };
            for (token, gradient) in loss.compute_gradients(&inputs, &scores, &mut terms).iter().enumerate() {
                for (component, actual) in [gradient.logprob, gradient.entropy].into_iter().enumerate() {
                    let expected = case["gradients"][component][sample][token].as_f64().unwrap();
                    assert_close(actual.into(), expected, &case["rl"]);
                }
            }
        }
        assert_close(terms.total_loss, case["loss"].as_f64().unwrap(), &case["rl"]);
        assert!((1..lengths.iter().sum()).contains(&terms.clipped_token_count), "{}", case["rl"]);
    }
}

/// Enumerates every group of two one-token samples over a vocabulary of three. All rewards are equal.
#[test]
fn each_kl_estimator_has_the_expected_value_and_gradient() {
    let policy = [0.5_f64, 0.3, 0.2];
    let reference = [0.1_f64, 0.6, 0.3];
    let get_log_ratio = |token: usize| (policy[token] / reference[token]).ln();
    let compute_expectation =
        |get_value: &dyn Fn(usize) -> f64| (0..3).map(|token| policy[token] * get_value(token)).sum::<f64>();
    let divergence = compute_expectation(&get_log_ratio);
    let divergence_gradient = [0, 1, 2].map(|logit| policy[logit] * (get_log_ratio(logit) - divergence));
    for (estimator, expected_value, expected_gradient) in [
        // The group mean includes the sample itself, which scales each advantage by (samples - 1) / samples.
        ("k1", divergence, divergence_gradient.map(|gradient| gradient / 2.0)),
        ("k2", compute_expectation(&|token| get_log_ratio(token).powi(2) / 2.0), divergence_gradient),
        ("k3", divergence, divergence_gradient),
        ("k3-unweighted", divergence, [0, 1, 2].map(|logit| policy[logit] - reference[logit])),
    ] {
        let rl_table = json!({"kl_coef": 0.7, "kl_estimator": estimator});
        let loss = parse_loss(&rl_table);
        let mut actual_value = 0.0;
        let mut actual_gradient = [0.0; 3];
        for group in (0..9).map(|pair| [pair / 3, pair % 3]) {
            let probability = policy[group[0]] * policy[group[1]];
            let mut terms = PolicyLossTerms::default();
            let advantages = loss.compute_advantages(&[1.0; 2], Some(&group.map(get_log_ratio)));
            for (token, advantage) in group.into_iter().zip(advantages) {
                let logprob = policy[token].ln() as f32;
                let inputs = PolicyLossInputs {
                    advantage,
                    normalizer: 2.0,
                    old_logprobs: &[logprob],
                    rollout_logprobs: None,
                    reference_logprobs: Some(&[reference[token].ln() as f32]),
                };
                let gradients = loss.compute_gradients(&inputs, &[create_score(logprob, 0.0)], &mut terms);
                for (logit, sum) in actual_gradient.iter_mut().enumerate() {
                    *sum += probability * f64::from(gradients[0].logprob) * (f64::from(logit == token) - policy[logit]);
                }
            }
            actual_value += probability * terms.kl_estimate;
        }
        assert_close(actual_value, expected_value, &rl_table);
        for (actual, expected) in actual_gradient.into_iter().zip(expected_gradient) {
            assert_close(actual, 0.7 * expected, &rl_table);
        }
    }
}

#[test]
fn advantages_use_the_sample_standard_deviation_and_are_zero_for_equal_rewards() {
    let grpo = parse_loss(&json!({}));
    let dr_grpo = parse_loss(&json!({"algorithm": "dr-grpo"}));
    let rewards = [1.0, 0.0, 0.0, 0.0];
    let deviations = [0.75, -0.25, -0.25, -0.25];
    assert_eq!(grpo.compute_advantages(&rewards, None), deviations.map(|deviation| deviation / (0.5 + 1e-6)));
    assert_eq!(dr_grpo.compute_advantages(&rewards, None), deviations);
    assert_eq!(grpo.compute_advantages(&[0.1; 3], None), [0.0; 3]);
}

#[test]
fn importance_weights_scale_gradients_up_to_importance_cap() {
    let loss = parse_loss(&json!({"importance_cap": 3.0}));
    let mut terms = PolicyLossTerms::default();
    let old_logprobs = [-4.0_f32; 4];
    let inputs = PolicyLossInputs {
        advantage: 2.0,
        normalizer: 4.0,
        old_logprobs: &old_logprobs,
        rollout_logprobs: Some(&[1.0_f32, 0.25, 2.0, 10.0].map(|weight| -4.0 - weight.ln())),
        reference_logprobs: None,
    };
    let gradients =
        loss.compute_gradients(&inputs, &old_logprobs.map(|logprob| create_score(logprob, 0.0)), &mut terms);
    for (gradient, weight) in gradients.iter().zip([1.0, 0.25, 2.0, 3.0]) {
        assert_close(gradient.logprob.into(), -0.5 * weight, &json!(weight));
    }
    assert_eq!(terms.truncated_weight_count, 1);
    assert_eq!(terms.clipped_token_count, 0);
}
