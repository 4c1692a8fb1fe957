//! The losses of `Engine.forward_backward`.

use std::sync::Arc;

use anyhow::{Result, ensure};
use engine::{Datum, Loss, TokenGradient, TokenScore};
use pyo3::prelude::*;
use serde::Deserialize;
use train::config::RlConfig;
use train::losses::{CrossEntropyLoss, KlEstimator, PolicyLossInputs, PolicyLossTerms};

use crate::job::JobContext;

/// Log-probabilities and entropies, or the gradients of a loss with respect to them.
pub type ScoreColumns = (Vec<f32>, Vec<f32>);
/// Maps the index and the scores of a sequence to the gradients of those scores.
type GradientFunction = Box<dyn FnMut(usize, &[TokenScore]) -> Vec<TokenGradient>>;

/// What `_losses.py` passes as the loss.
#[derive(FromPyObject)]
pub enum LossArgument {
    /// The JSON of a [`NamedLoss`].
    Named(String),
    /// A function from an index and [`ScoreColumns`] to their gradients.
    GradientCallback(Py<PyAny>),
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum NamedLoss {
    CrossEntropy,
    Policy { options: Box<RlConfig>, sequences: Vec<PolicySequence> },
}

/// The inputs of one sequence. `_losses.py` has checked that each list has one value per target.
#[derive(Deserialize)]
struct PolicySequence {
    advantage: f64,
    old_logprobs: Vec<f32>,
    reference_logprobs: Option<Vec<f32>>,
}

pub fn split_score_columns(scores: &[TokenScore]) -> ScoreColumns {
    scores.iter().map(|score| (score.logprob, score.entropy)).unzip()
}

impl LossArgument {
    pub fn into_gradient_function(self, data: &[Datum<usize>], context: &JobContext) -> Result<GradientFunction> {
        match self {
            Self::GradientCallback(callback) => Ok(wrap_callback(callback.into(), context.clone())),
            Self::Named(json) => match common::parse_json(&serde_json::from_str(&json)?)? {
                NamedLoss::CrossEntropy => Ok(create_cross_entropy(data)),
                NamedLoss::Policy { options, sequences } => create_policy_loss(&options, sequences),
            },
        }
    }
}

fn wrap_callback(callback: Arc<Py<PyAny>>, context: JobContext) -> GradientFunction {
    Box::new(move |index, scores| {
        let callback = callback.clone();
        let (logprobs, entropies) = split_score_columns(scores);
        let gradients = context
            .run_callback(move |py| callback.call1(py, (index, logprobs, entropies))?.extract::<ScoreColumns>(py));
        // After an exception the result is empty, and the engine stops at its wrong length.
        let (logprobs, entropies) = gradients.unwrap_or_default();
        logprobs.into_iter().zip(entropies).map(|(logprob, entropy)| TokenGradient { logprob, entropy }).collect()
    })
}

fn create_cross_entropy(data: &[Datum<usize>]) -> GradientFunction {
    let remove_index =
        |Datum { tokens, targets, temperature, .. }| Datum { tokens, targets, temperature, loss_inputs: () };
    let data: Vec<_> = data.iter().cloned().map(remove_index).collect();
    let mut loss = CrossEntropyLoss::new(&data);
    Box::new(move |index, scores| loss.compute_gradients(&data[index], scores))
}

fn create_policy_loss(options: &RlConfig, sequences: Vec<PolicySequence>) -> Result<GradientFunction> {
    options.validate_values()?;
    let loss = options.get_policy_loss();
    ensure!(
        loss.kl_estimator != KlEstimator::K1,
        "kl_estimator \"k1\" is a term of the advantage, not of the loss; subtract it from `advantages`"
    );
    ensure!(
        sequences.iter().all(|sequence| sequence.reference_logprobs.is_some() == (loss.kl_coef > 0.0)),
        "a KL term requires both `reference_logprobs` and a positive `kl_coef` in `loss_options`"
    );
    let lengths: Vec<_> = sequences.iter().map(|sequence| sequence.old_logprobs.len()).collect();
    let normalizers = loss.reduction.compute_normalizers(&lengths, options.max_tokens);
    Ok(Box::new(move |index, scores| {
        let PolicySequence { advantage, old_logprobs, reference_logprobs } = &sequences[index];
        let inputs = PolicyLossInputs {
            advantage: *advantage,
            normalizer: normalizers[index],
            old_logprobs,
            rollout_logprobs: None,
            reference_logprobs: reference_logprobs.as_deref(),
        };
        loss.compute_gradients(&inputs, scores, &mut PolicyLossTerms::default())
    }))
}
