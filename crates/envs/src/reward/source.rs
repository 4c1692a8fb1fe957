//! The syntax of a term's `use` key.

use reqwest::Url;

use super::builtin::BuiltinReward;
use crate::error::ConfigError;
use crate::python::{PythonTarget, is_file_path};

/// The location of a function that was passed to `halfbyte.train`. It lets a stored run record the name of its reward.
const CALLABLE_LOCATION: &str = "<callable>";

/// The implementation that a term refers to.
pub enum RewardSource<'a> {
    Builtin(BuiltinReward),
    Python(PythonTarget<'a>),
    Http(Url),
    /// A function in the process that called `halfbyte.train`.
    Callable {
        name: &'a str,
    },
}

impl<'a> RewardSource<'a> {
    pub fn from_text(text: &'a str) -> Result<Self, ConfigError> {
        let text = text.trim();
        if text.starts_with(['{', '[']) {
            return Err(ConfigError::InvalidInlineToml);
        }
        if text.contains("://") {
            return parse_url(text).map(Self::Http);
        }
        match PythonTarget::from_text(text) {
            Some(PythonTarget { location: CALLABLE_LOCATION, attribute }) => Ok(Self::Callable { name: attribute }),
            Some(target) => Ok(Self::Python(target)),
            None if is_file_path(text) => Err(ConfigError::MissingFunctionName { path: text.to_owned() }),
            None => BuiltinReward::from_name(text).map(Self::Builtin).ok_or_else(|| ConfigError::UnknownReward {
                text: text.to_owned(),
                builtin_names: BuiltinReward::ALL.map(BuiltinReward::as_str).join(", "),
            }),
        }
    }

    /// Returns the name of the term in metrics and errors, unless it sets `name`.
    pub fn get_default_name(&self) -> &str {
        match self {
            Self::Builtin(builtin) => builtin.as_str(),
            Self::Python(target) => target.attribute,
            Self::Callable { name } => name,
            Self::Http(url) => url.path().rsplit('/').find(|segment| !segment.is_empty()).unwrap_or("http"),
        }
    }
}

fn parse_url(text: &str) -> Result<Url, ConfigError> {
    let url = Url::parse(text).map_err(|error| ConfigError::InvalidUrl { source: error.into() })?;
    if !["http", "https"].contains(&url.scheme()) {
        return Err(ConfigError::UnsupportedUrlScheme);
    }
    if !url.username().is_empty() || url.password().is_some() {
        return Err(ConfigError::CredentialsInUrl);
    }
    Ok(url)
}
