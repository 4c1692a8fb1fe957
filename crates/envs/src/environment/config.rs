//! The run file's `rl.env`.

use std::path::PathBuf;

use common::format_error_chain;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use toml::{Table, Value};

use super::game::GameEnvironment;
use super::interface::Environment;
use super::python_class::PythonEnvironment;
use crate::config::{expand_shorthand, resolve_timeout, validate_count, validate_value, validate_worker_limits};
use crate::error::{ConfigError, Error, Result};
use crate::error_policy::ErrorPolicy;
use crate::python::{PythonTarget, WorkerSettings, get_default_worker_count};
use crate::reward::RewardConfig;

/// Each running episode of a Python class occupies a thread in a worker process.
const MAX_CONCURRENCY: usize = 4096;

/// The configuration of an environment: a string or a table. Deserialization validates it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(remote = "Self", default, deny_unknown_fields)]
#[expect(missing_docs, reason = "docs/environments.md documents the keys")]
pub struct EnvironmentConfig {
    #[serde(rename = "use")]
    pub source: String,
    pub max_turns: usize,
    pub history: Option<usize>,
    pub max_context: usize,
    pub concurrency: usize,
    pub rom: Option<PathBuf>,
    pub blind: Option<bool>,
    pub on_error: Option<ErrorPolicy>,
    pub timeout: Option<f64>,
    pub workers: Option<usize>,
    pub kwargs: Option<Table>,
}

/// The implementation that `use` refers to.
#[derive(Clone, Copy, PartialEq)]
enum EnvironmentSource<'a> {
    Nibble,
    Mario,
    Python(PythonTarget<'a>),
}

impl Default for EnvironmentConfig {
    fn default() -> Self {
        Self {
            source: String::new(),
            max_turns: games::DEFAULT_MAX_TURNS,
            history: None,
            max_context: 4096,
            concurrency: 512,
            rom: None,
            blind: None,
            on_error: None,
            timeout: None,
            workers: None,
            kwargs: None,
        }
    }
}

impl Serialize for EnvironmentConfig {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, serializer)
    }
}

impl<'de> Deserialize<'de> for EnvironmentConfig {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut value = Value::deserialize(deserializer)?;
        expand_shorthand(&mut value);
        let config =
            Self::deserialize(value).map_err(|error| D::Error::custom(error.to_string().trim().replace('\n', " ")))?;
        config.validate_keys().map_err(|error| D::Error::custom(format_error_chain(&error)))?;
        Ok(config)
    }
}

impl EnvironmentConfig {
    /// Applies `resolve_path` to each path in an unparsed `rl.env`.
    pub fn resolve_paths(environment: &mut Value, resolve_path: &dyn Fn(&str) -> String) {
        // A class is named with the same syntax as a reward function.
        RewardConfig::resolve_paths(environment, resolve_path);
        if let Some(Value::String(rom)) = environment.get_mut("rom") {
            *rom = resolve_path(rom);
        }
    }

    /// Returns the part of the configuration that must not change when a run resumes. It omits the locations of files
    /// and the limits that do not affect results.
    pub fn to_resume_identity(&self) -> Self {
        let source = match self.parse_source() {
            Ok(EnvironmentSource::Python(target)) => target.format_without_directory(),
            _ => self.source.trim().to_lowercase(),
        };
        let blind = self.blind.filter(|&is_blind| is_blind);
        Self { source, blind, concurrency: 1, rom: None, on_error: None, timeout: None, workers: None, ..self.clone() }
    }

    /// Returns whether the environment is a built-in game.
    pub fn is_builtin(&self) -> bool {
        !matches!(self.parse_source(), Ok(EnvironmentSource::Python(_)))
    }

    /// Creates the environment. This blocks while it imports a Python file or validates a ROM.
    pub fn create_environment(&self) -> Result<Box<dyn Environment>> {
        self.create_implementation().map_err(|error| Error::EnvironmentStartup { source: Box::new(error) })
    }

    fn create_implementation(&self) -> Result<Box<dyn Environment>> {
        let EnvironmentSource::Python(target) = self.parse_source()? else {
            return Ok(Box::new(GameEnvironment::new(self.rom.as_deref(), self.blind == Some(true))?));
        };
        let mut settings = WorkerSettings::new(target, self.kwargs.as_ref());
        settings.is_environment = true;
        let worker_count = self.workers.unwrap_or_else(get_default_worker_count);
        Ok(Box::new(PythonEnvironment::new(settings, worker_count, resolve_timeout(self.timeout))?))
    }

    fn parse_source(&self) -> Result<EnvironmentSource<'_>, ConfigError> {
        let text = self.source.trim();
        match text.to_lowercase().as_str() {
            "nibble" => Ok(EnvironmentSource::Nibble),
            "mario" => Ok(EnvironmentSource::Mario),
            "" => Err(ConfigError::MissingEnvironment),
            _ => PythonTarget::from_text(text)
                .map(EnvironmentSource::Python)
                .ok_or_else(|| ConfigError::UnknownEnvironment { text: text.to_owned() }),
        }
    }

    fn validate_keys(&self) -> Result<(), ConfigError> {
        let source = self.parse_source()?;
        if let Some(key) = self.find_inapplicable_key(source) {
            return Err(ConfigError::InapplicableKey { key, category: "environment", name: self.source.clone() });
        }
        if source == EnvironmentSource::Mario && self.rom.is_none() {
            return Err(ConfigError::MissingRom);
        }
        validate_value("max_turns", self.max_turns, self.max_turns >= 1, "at least 1")?;
        validate_value("max_context", self.max_context, self.max_context >= 2, "at least 2")?;
        validate_count("concurrency", self.concurrency, MAX_CONCURRENCY)?;
        validate_worker_limits(self.timeout, self.workers)
    }

    fn find_inapplicable_key(&self, source: EnvironmentSource) -> Option<&'static str> {
        let is_python = matches!(source, EnvironmentSource::Python(_));
        let violations = [
            ("rom", self.rom.is_some() && source != EnvironmentSource::Mario),
            ("blind", self.blind.is_some() && is_python),
            ("timeout", self.timeout.is_some() && !is_python),
            ("workers", self.workers.is_some() && !is_python),
            ("kwargs", self.kwargs.is_some() && !is_python),
        ];
        violations.into_iter().find_map(|(key, is_inapplicable)| is_inapplicable.then_some(key))
    }
}
