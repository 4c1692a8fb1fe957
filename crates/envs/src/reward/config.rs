//! The run file's `rl.reward`.

use common::format_error_chain;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use serde_with::{DeserializeAs, OneOrMany, Same};
use toml::{Table, Value};

use super::builtin::{AnswerMatcher, BuiltinReward};
use super::http::HttpReward;
use super::interface::Reward;
use super::python_function::PythonFunctionReward;
use super::source::RewardSource;
use super::term::RewardTerm;
use super::term_config::RewardTermConfig;
use super::weighted_sum::{WeightedSum, WeightedTerm, add_term_context};
use crate::error::{ConfigError, Error, Result};
use crate::python::{WorkerLauncher, is_file_path};

/// The configuration of a reward: a string, a table, or a list of terms to sum. Deserialization validates it.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(transparent)]
pub struct RewardConfig {
    terms: Vec<RewardTermConfig>,
}

/// A term whose keys are not yet parsed, since an untagged enum would discard the error that names an invalid key.
#[derive(Deserialize)]
#[serde(untagged)]
enum UnparsedTerm {
    Shorthand(String),
    Table(Table),
}

impl Default for RewardConfig {
    fn default() -> Self {
        let source = BuiltinReward::ExactMatch.as_str().to_owned();
        Self { terms: vec![RewardTermConfig { source, ..RewardTermConfig::default() }] }
    }
}

impl<'de> Deserialize<'de> for RewardConfig {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let to_serde_error = |error: ConfigError| D::Error::custom(format_error_chain(&error));
        let value = Value::deserialize(deserializer)?;
        let unparsed_terms: Vec<UnparsedTerm> = OneOrMany::<Same>::deserialize_as(value.clone())
            .map_err(|_| to_serde_error(ConfigError::InvalidRewardType { value }))?;
        let mut terms = Vec::new();
        for unparsed_term in unparsed_terms {
            let term = match unparsed_term {
                UnparsedTerm::Shorthand(source) => RewardTermConfig { source, ..RewardTermConfig::default() },
                UnparsedTerm::Table(table) => {
                    RewardTermConfig::deserialize(table).map_err(|error| D::Error::custom(error.message()))?
                }
            };
            term.validate_keys().map_err(to_serde_error)?;
            terms.push(term);
        }
        if terms.iter().all(|term| term.get_weight() == 0.0) {
            return Err(to_serde_error(ConfigError::NoWeightedTerm));
        }
        Ok(Self { terms })
    }
}

impl RewardConfig {
    /// Returns whether all terms are built in, so that the reward reads no column but the label.
    pub fn has_only_builtin_terms(&self) -> bool {
        self.terms.iter().all(|term| matches!(RewardSource::from_text(&term.source), Ok(RewardSource::Builtin(_))))
    }

    /// Applies `resolve_path` to the path of each Python file in an unparsed `rl.reward`.
    pub fn resolve_paths(reward: &mut Value, resolve_path: &dyn Fn(&str) -> String) {
        match reward {
            Value::Array(terms) => terms.iter_mut().for_each(|term| Self::resolve_paths(term, resolve_path)),
            Value::Table(term) => {
                if let Some(source) = term.get_mut("use") {
                    Self::resolve_paths(source, resolve_path);
                }
            }
            Value::String(source) => {
                if let Ok(RewardSource::Python(target)) = RewardSource::from_text(source)
                    && is_file_path(target.location)
                {
                    *source = format!("{}:{}", resolve_path(target.location), target.attribute);
                }
            }
            _ => {}
        }
    }

    /// Returns the part of the configuration that must not change when a run resumes. It omits limits, credentials and
    /// the directories of Python files.
    pub fn to_resume_identity(&self) -> Self {
        Self { terms: self.terms.iter().map(RewardTermConfig::to_resume_identity).collect() }
    }

    /// Returns whether all terms are built in, so that the configuration alone determines the reward.
    pub fn is_builtin(&self) -> bool {
        self.terms.iter().all(|term| matches!(RewardSource::from_text(&term.source), Ok(RewardSource::Builtin(_))))
    }

    /// Creates the reward. This imports Python files, so that their errors are reported before any weights are loaded.
    pub fn create_reward(&self) -> Result<Box<dyn Reward>> {
        self.create_reward_with_callables(&mut |_| Err(Error::CallableNotProvided))
    }

    /// Like [`Self::create_reward`], but calls `create_launcher` for each term of the form `<callable>:NAME`, in order.
    pub fn create_reward_with_callables(
        &self,
        create_launcher: &mut dyn FnMut(&RewardTermConfig) -> Result<WorkerLauncher>,
    ) -> Result<Box<dyn Reward>> {
        let mut sum = WeightedSum::default();
        for config in &self.terms {
            let source = RewardSource::from_text(&config.source)?;
            let name = config.name.as_deref().unwrap_or(source.get_default_name());
            let term = create_term(config, &source, create_launcher).map_err(|error| add_term_context(name, error))?;
            sum.add_term(
                name,
                WeightedTerm {
                    term,
                    weight: config.get_weight(),
                    if_none: config.if_none,
                    error_policy: config.get_error_policy(),
                },
            );
        }
        Ok(Box::new(sum))
    }
}

fn create_term(
    config: &RewardTermConfig,
    source: &RewardSource,
    create_launcher: &mut dyn FnMut(&RewardTermConfig) -> Result<WorkerLauncher>,
) -> Result<Box<dyn RewardTerm>> {
    Ok(match source {
        RewardSource::Builtin(builtin) => Box::new(AnswerMatcher::new(*builtin, config.pattern.as_deref())?),
        RewardSource::Python(target) => Box::new(PythonFunctionReward::from_target(*target, config)?),
        RewardSource::Callable { .. } => Box::new(PythonFunctionReward::new(create_launcher(config)?, 1, config)?),
        RewardSource::Http(url) => Box::new(HttpReward::new(url.clone(), config)?),
    })
}
