//! The keys of one term of `rl.reward`.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::builtin::{AnswerMatcher, BuiltinReward};
use super::python_request::RewardSignature;
use super::source::RewardSource;
use crate::config::{resolve_timeout, validate_value, validate_worker_limits};
use crate::error::ConfigError;
use crate::error_policy::ErrorPolicy;

/// The configuration of one term. `docs/rewards.md` describes each key.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[expect(missing_docs, reason = "docs/rewards.md documents the keys")]
pub struct RewardTermConfig {
    #[serde(rename = "use")]
    pub source: String,
    pub name: Option<String>,
    pub weight: Option<f64>,
    pub pattern: Option<String>,
    pub key: Option<String>,
    pub if_none: Option<f64>,
    pub on_error: Option<ErrorPolicy>,
    pub timeout: Option<f64>,
    pub workers: Option<usize>,
    pub signature: Option<RewardSignature>,
    pub token_env: Option<String>,
    pub kwargs: Option<toml::Table>,
}

impl RewardTermConfig {
    pub(crate) fn get_weight(&self) -> f64 {
        self.weight.unwrap_or(1.0)
    }

    pub(crate) fn get_error_policy(&self) -> ErrorPolicy {
        self.on_error.unwrap_or_default()
    }

    pub(crate) fn get_timeout(&self) -> Duration {
        resolve_timeout(self.timeout)
    }

    pub(crate) fn validate_keys(&self) -> Result<(), ConfigError> {
        let source = RewardSource::from_text(&self.source)?;
        if let Some(key) = self.find_inapplicable_key(&source) {
            let name = source.get_default_name().to_owned();
            return Err(ConfigError::InapplicableKey { key, category: "reward", name });
        }
        if let RewardSource::Builtin(builtin) = source {
            AnswerMatcher::new(builtin, self.pattern.as_deref())?;
        }
        for (key, value) in [("weight", self.weight), ("if_none", self.if_none)] {
            value.map_or(Ok(()), |value| validate_value(key, value, value.is_finite(), "a finite number"))?;
        }
        validate_worker_limits(self.timeout, self.workers)
    }

    fn find_inapplicable_key(&self, source: &RewardSource) -> Option<&'static str> {
        let is_regex = matches!(source, RewardSource::Builtin(BuiltinReward::Regex));
        let is_builtin = matches!(source, RewardSource::Builtin(_));
        let is_python = matches!(source, RewardSource::Python(_) | RewardSource::Callable { .. });
        let is_http = matches!(source, RewardSource::Http(_));
        let has_workers = matches!(source, RewardSource::Python(_) | RewardSource::Http(_));
        let violations = [
            ("pattern", self.pattern.is_some() && !is_regex),
            ("key", self.key.is_some() && is_builtin),
            ("if_none", self.if_none.is_some() && is_builtin),
            ("timeout", self.timeout.is_some() && is_builtin),
            ("workers", self.workers.is_some() && !has_workers),
            ("signature", self.signature.is_some() && !is_python),
            ("kwargs", self.kwargs.is_some() && !is_python),
            ("token_env", self.token_env.is_some() && !is_http),
        ];
        violations.into_iter().find_map(|(key, is_inapplicable)| is_inapplicable.then_some(key))
    }

    pub(crate) fn to_resume_identity(&self) -> Self {
        let source = match RewardSource::from_text(&self.source) {
            Ok(RewardSource::Builtin(builtin)) => builtin.as_str().to_owned(),
            Ok(RewardSource::Python(target)) => target.format_without_directory(),
            // A restarted server often has another host or port.
            Ok(RewardSource::Http(url)) => format!("http://server{}", url.path()),
            Ok(RewardSource::Callable { .. }) | Err(_) => self.source.clone(),
        };
        let weight = self.weight.filter(|weight| *weight != 1.0);
        // Adding 0 does not change a sum.
        let if_none = self.if_none.filter(|value| *value != 0.0);
        Self { source, weight, if_none, on_error: None, timeout: None, workers: None, token_env: None, ..self.clone() }
    }
}
