//! Extracts the final answer from a completion, and compares it with the label.

use regex::Regex;
use serde_json::Value;

use super::math;
use super::name::BuiltinReward;
use crate::error::{ConfigError, Error, ExampleError, Result};
use crate::example::Example;
use crate::reward::batch::RewardBatch;
use crate::reward::term::{RewardTerm, TermOutput};

/// The name of the capture group whose text is compared with the label.
const ANSWER_GROUP_NAME: &str = "answer";

/// A built-in reward with its compiled pattern.
pub enum AnswerMatcher {
    ExactMatch,
    Number,
    Boxed,
    /// The completion must match the pattern.
    RegexMatch(Regex),
    /// The `answer` group of the last match must equal the label.
    RegexCapture(Regex),
    Json,
    ValidJson,
}

impl AnswerMatcher {
    pub fn new(builtin: BuiltinReward, pattern: Option<&str>) -> Result<Self, ConfigError> {
        Ok(match builtin {
            BuiltinReward::ExactMatch => Self::ExactMatch,
            BuiltinReward::Number => Self::Number,
            BuiltinReward::Boxed => Self::Boxed,
            BuiltinReward::Json => Self::Json,
            BuiltinReward::ValidJson => Self::ValidJson,
            BuiltinReward::Regex => {
                let regex = compile_user_pattern(pattern.ok_or(ConfigError::MissingPattern)?)?;
                let has_answer_group = regex.capture_names().any(|name| name == Some(ANSWER_GROUP_NAME));
                if has_answer_group { Self::RegexCapture(regex) } else { Self::RegexMatch(regex) }
            }
        })
    }

    /// Returns whether `completion` is correct. An error depends only on the label, and not on `completion`.
    fn is_correct(&self, completion: &str, example: &Example) -> Result<bool, ExampleError> {
        let answer = strip_reasoning(completion, example.starts_in_reasoning);
        match self {
            Self::ExactMatch => self.matches_any_label(example, |label| Ok(answer == Some(label))),
            Self::Number => {
                let actual = answer.and_then(math::extract_final_number);
                self.matches_any_label(example, |label| Ok(Some(math::parse_label_number(label)?) == actual))
            }
            Self::Boxed => {
                let actual = answer.and_then(math::extract_last_boxed);
                self.matches_any_label(example, |label| {
                    Ok(actual.is_some_and(|actual| math::are_answers_equal(actual, math::extract_label_answer(label))))
                })
            }
            Self::RegexMatch(regex) => Ok(regex.is_match(completion.trim())),
            Self::RegexCapture(regex) => {
                let last_match = regex.captures_iter(completion.trim()).last();
                let actual = last_match.and_then(|captures| captures.name(ANSWER_GROUP_NAME));
                self.matches_any_label(
                    example,
                    |label| Ok(actual.is_some_and(|actual| actual.as_str().trim() == label)),
                )
            }
            Self::Json => {
                let expected = match &example.label {
                    Value::Null => return Err(create_missing_label_error(example)),
                    Value::String(text) => &serde_json::from_str(text)
                        .map_err(|source| ExampleError::NonJsonLabel { label: text.clone(), source })?,
                    value => value,
                };
                Ok(answer.and_then(extract_json).is_some_and(|actual| are_json_values_equal(&actual, expected)))
            }
            Self::ValidJson => {
                Ok(answer.and_then(extract_json).is_some_and(|value| value.is_object() || value.is_array()))
            }
        }
    }

    /// Applies `is_match` to the label, or to each element of a list of accepted answers. It does not short-circuit,
    /// so that every element is validated.
    fn matches_any_label(
        &self,
        example: &Example,
        is_match: impl Fn(&str) -> Result<bool, ExampleError>,
    ) -> Result<bool, ExampleError> {
        let labels = example.label.as_array().map_or(std::slice::from_ref(&example.label), Vec::as_slice);
        if labels.is_empty() {
            return Err(ExampleError::EmptyLabelList);
        }
        let mut has_match = false;
        for label in labels {
            let text = match label {
                Value::Null => return Err(create_missing_label_error(example)),
                Value::String(text) if text.trim().is_empty() && matches!(self, Self::Boxed) => {
                    return Err(ExampleError::EmptyLabel);
                }
                Value::String(text) => text,
                Value::Number(number) if !number.is_f64() || matches!(self, Self::Number | Self::Boxed) => {
                    &number.to_string()
                }
                label => return Err(ExampleError::AmbiguousLabel { label: label.clone() }),
            };
            has_match |= is_match(text.trim())?;
        }
        Ok(has_match)
    }

    fn compute_output(&self, completion: &str, example: &Example) -> Result<TermOutput> {
        let is_correct = self.is_correct(completion, example);
        is_correct
            .map(TermOutput::from)
            .map_err(|source| Error::InvalidExample { example_name: example.name.clone(), source })
    }
}

impl RewardTerm for AnswerMatcher {
    fn validate_examples(&mut self, examples: &[&Example]) -> Result<()> {
        examples.iter().try_for_each(|example| self.compute_output("", example).map(drop))
    }

    fn compute_outputs(&mut self, batch: &RewardBatch) -> Result<Vec<TermOutput>> {
        batch.samples.iter().map(|sample| self.compute_output(sample.completion, sample.example)).collect()
    }
}

fn compile_user_pattern(pattern: &str) -> Result<Regex, ConfigError> {
    Regex::new(pattern).map_err(|error| {
        // The preceding lines of the message repeat the pattern.
        let reason = error.to_string().lines().last().unwrap_or_default().replace("error: ", "");
        ConfigError::InvalidPattern { pattern: pattern.to_owned(), reason }
    })
}

/// Lists the example's columns if it has no label at all, since one of them is probably the misnamed label.
fn create_missing_label_error(example: &Example) -> ExampleError {
    ExampleError::MissingLabel {
        columns: example.columns.keys().filter(|_| example.label.is_null()).cloned().collect(),
    }
}

/// Returns the text after the reasoning block, or `None` if the block is never closed.
fn strip_reasoning(completion: &str, starts_in_reasoning: bool) -> Option<&str> {
    let after_reasoning = completion.rsplit_once("</think>").map(|(_, answer)| answer);
    let answer = after_reasoning.or((!starts_in_reasoning).then_some(completion))?;
    (!answer.contains("<think>")).then(|| answer.trim())
}

/// Parses `answer` as JSON, or else its last fenced code block.
fn extract_json(answer: &str) -> Option<Value> {
    serde_json::from_str(answer).ok().or_else(|| {
        let block = answer.rsplit("```").nth(1).filter(|_| answer.matches("```").count() >= 2)?;
        let language_tag_length = block.get(..4).filter(|tag| tag.eq_ignore_ascii_case("json")).map_or(0, str::len);
        serde_json::from_str(&block[language_tag_length..]).ok()
    })
}

/// Compares two values, ignoring the order of keys and the difference between 1 and 1.0.
fn are_json_values_equal(left: &Value, right: &Value) -> bool {
    match (left, right) {
        (Value::Number(left), Value::Number(right)) if left.is_f64() || right.is_f64() => {
            left.as_f64() == right.as_f64()
        }
        (Value::Array(left), Value::Array(right)) => {
            left.len() == right.len() && left.iter().zip(right).all(|(left, right)| are_json_values_equal(left, right))
        }
        (Value::Object(left), Value::Object(right)) => {
            left.len() == right.len()
                && left.iter().all(|(key, left)| right.get(key).is_some_and(|right| are_json_values_equal(left, right)))
        }
        _ => left == right,
    }
}
