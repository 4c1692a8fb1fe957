//! Combines terms into a reward.

use indexmap::IndexMap;

use super::batch::RewardBatch;
use super::interface::{Reward, RewardResult};
use super::term::RewardTerm;
use crate::error::{Error, Result};
use crate::error_policy::ErrorPolicy;
use crate::example::Example;

/// The weighted sum of the terms that apply to a sample. Every reward of a run file is one, often with a single term.
#[derive(Default)]
pub struct WeightedSum {
    /// The terms by name, in summation order.
    terms: IndexMap<String, WeightedTerm>,
}

pub struct WeightedTerm {
    pub term: Box<dyn RewardTerm>,
    pub weight: f64,
    /// The value for samples to which the term does not apply.
    pub if_none: Option<f64>,
    pub error_policy: ErrorPolicy,
}

impl WeightedSum {
    /// Appends `term`. A duplicate `name` gets a numeric suffix.
    pub fn add_term(&mut self, name: &str, term: WeightedTerm) {
        let mut candidates = std::iter::once(name.to_owned()).chain((2..).map(|number| format!("{name}-{number}")));
        let unique_name = candidates.find(|name| !self.terms.contains_key(name)).expect("the sequence is infinite");
        self.terms.insert(unique_name, term);
    }
}

pub fn add_term_context(name: &str, error: Error) -> Error {
    Error::RewardTerm { name: name.to_owned(), source: Box::new(error) }
}

impl Reward for WeightedSum {
    fn validate_examples(&mut self, examples: &[&Example]) -> Result<()> {
        for (name, WeightedTerm { term, .. }) in &mut self.terms {
            term.validate_examples(examples).map_err(|error| add_term_context(name, error))?;
        }
        Ok(())
    }

    fn compute_rewards(&mut self, batch: &RewardBatch) -> Result<Vec<RewardResult>> {
        let mut results = vec![RewardResult::default(); batch.samples.len()];
        let mut has_reward = vec![false; results.len()];
        // The metric of a single term with weight 1 would duplicate the total.
        let logs_term_values = self.terms.len() != 1 || self.terms[0].weight != 1.0;
        for (name, WeightedTerm { term, weight, if_none, error_policy }) in &mut self.terms {
            let outputs = term.compute_outputs(batch).map_err(|error| add_term_context(name, error))?;
            assert_eq!(outputs.len(), results.len(), "a term returns one output per sample");
            for (sample_index, (output, result)) in outputs.into_iter().zip(&mut results).enumerate() {
                if let Some(reason) = output.skip_reason {
                    result.skip_reason.get_or_insert(format!("reward `{name}`: {reason}"));
                }
                if result.skip_reason.is_some() {
                    continue;
                }
                if let Some(value) = output.value.or(*if_none) {
                    result.total += *weight * value;
                    if !(result.total as f32).is_finite() {
                        let error = batch.add_sample_context(sample_index, Error::RewardOverflow { value });
                        result.skip_reason = Some(error_policy.handle_failure(&add_term_context(name, error))?);
                    }
                    if logs_term_values {
                        result.metrics.insert(name.clone(), value);
                    }
                    // A term with weight 0 is only logged, and must not mask a sample without any reward.
                    has_reward[sample_index] |= *weight != 0.0;
                }
                for (key, value) in output.extras {
                    result.record_value(format!("{name}/{key}"), value);
                }
            }
        }
        let weighted_terms = || self.terms.iter().filter(|(_, term)| term.weight != 0.0);
        let skips_samples = weighted_terms().any(|(_, term)| term.error_policy == ErrorPolicy::Skip);
        let error_policy = if skips_samples { ErrorPolicy::Skip } else { ErrorPolicy::Stop };
        for (sample_index, result) in results.iter_mut().enumerate() {
            if !has_reward[sample_index] && result.skip_reason.is_none() {
                let term_names = weighted_terms().map(|(name, _)| name.clone()).collect();
                let error = batch.add_sample_context(sample_index, Error::MissingReward { term_names });
                result.skip_reason = Some(error_policy.handle_failure(&error)?);
            }
        }
        Ok(results)
    }
}
