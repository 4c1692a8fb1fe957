//! The interface of one term of a reward, and its output.

use serde_json::{Map, Value};

use super::batch::RewardBatch;
use crate::error::{Error, Result};
use crate::error_policy::ErrorPolicy;
use crate::example::Example;

/// The keys under which a returned object holds the reward, unless the term sets `key`.
const DEFAULT_REWARD_KEYS: [&str; 2] = ["score", "reward"];

/// One term of a weighted sum. Unlike a complete reward, a term may return no value for a sample.
pub trait RewardTerm: Send {
    /// Receives all examples before sampling starts, and rejects any that the term cannot score.
    fn validate_examples(&mut self, _examples: &[&Example]) -> Result<()> {
        Ok(())
    }

    /// Returns one output per sample of `batch`, in order.
    fn compute_outputs(&mut self, batch: &RewardBatch) -> Result<Vec<TermOutput>>;
}

/// The output of one term for one sample.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TermOutput {
    /// The unweighted reward, or `None` if the term does not apply to the sample.
    pub value: Option<f64>,
    /// The additional values that the term returned.
    pub extras: Map<String, Value>,
    /// The error for which `on_error` skips the sample.
    pub skip_reason: Option<String>,
}

impl From<bool> for TermOutput {
    fn from(is_correct: bool) -> Self {
        Self { value: Some(is_correct.into()), ..Self::default() }
    }
}

impl TermOutput {
    /// Returns the output for a sample on which the term has failed with `error`, unless `error_policy` stops the run.
    pub fn from_failure(error: &Error, error_policy: ErrorPolicy) -> Result<Self> {
        Ok(Self { skip_reason: Some(error_policy.handle_failure(error)?), ..Self::default() })
    }

    /// Parses the result of a function or a server: a number, null, or an object with either under `reward_key`.
    pub fn from_json(result: Value, reward_key: Option<&str>) -> Result<Self> {
        let (value, extras) = match result {
            Value::Object(mut object) => (remove_reward_value(&mut object, reward_key)?, object),
            value => (value, Map::new()),
        };
        let number = convert_to_number(&value);
        if number.is_none() && !value.is_null() {
            return Err(Error::NonNumericReward {
                text: value.as_str().map_or_else(|| value.to_string(), str::to_owned),
            });
        }
        Ok(Self { value: number, extras, skip_reason: None })
    }
}

fn remove_reward_value(object: &mut Map<String, Value>, reward_key: Option<&str>) -> Result<Value> {
    let keys = if reward_key.is_some() { reward_key.as_slice() } else { &DEFAULT_REWARD_KEYS };
    keys.iter().find_map(|key| object.shift_remove(*key)).ok_or_else(|| Error::MissingRewardKey {
        expected_keys: keys.iter().map(|&key| key.to_owned()).collect(),
        actual_keys: object.keys().cloned().collect(),
    })
}

/// Converts a number, or a boolean as 0 or 1.
pub fn convert_to_number(value: &Value) -> Option<f64> {
    value.as_f64().or(value.as_bool().map(f64::from))
}
