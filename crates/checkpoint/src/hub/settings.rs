//! The environment variables of `huggingface_hub`.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use common::read_text_with_limit;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct HubSettings {
    pub(super) endpoint: String,
    pub(super) cache_directory: PathBuf,
    pub(super) token: Option<String>,
    pub(super) is_offline: bool,
    /// The timeout of a HEAD request.
    pub(super) metadata_timeout: Duration,
    /// The timeout of each read of a download.
    pub(super) download_timeout: Duration,
    /// The delay before the first retry. Each further retry doubles it.
    pub(super) retry_delay: Duration,
}

impl HubSettings {
    pub fn from_environment() -> Self {
        Self::from_variables(|name| env::var(name).ok())
    }

    pub(super) fn from_variables(get_variable: impl Fn(&str) -> Option<String>) -> Self {
        let get_text =
            |name: &str| get_variable(name).map(|text| text.trim().to_owned()).filter(|text| !text.is_empty());
        let is_enabled =
            |name| get_text(name).is_some_and(|text| ["1", "true", "on", "yes"].contains(&&*text.to_lowercase()));
        let get_home = || get_text("HOME").or_else(|| env::home_dir()?.into_os_string().into_string().ok());
        let expand_path = |text: &str| {
            PathBuf::from(&*shellexpand::full_with_context_no_errors(text, get_home, |name| get_text(name)))
        };
        let get_path = |name| get_text(name).map(|text| expand_path(&text));
        let get_timeout = |name| {
            let seconds = get_text(name).and_then(|text| text.parse::<u32>().ok()).filter(|&seconds| seconds > 0);
            seconds.map_or(DEFAULT_TIMEOUT, |seconds| Duration::from_secs(seconds.into()))
        };

        let user_cache = get_path("XDG_CACHE_HOME").unwrap_or_else(|| expand_path("~/.cache"));
        let hub_home = get_path("HF_HOME").unwrap_or_else(|| user_cache.join("huggingface"));
        let read_token_file = || {
            let path = get_path("HF_TOKEN_PATH").unwrap_or_else(|| hub_home.join("token"));
            Some(read_text_with_limit(&path, 1).ok()?.trim().to_owned()).filter(|token| !token.is_empty())
        };
        let token = get_text("HF_TOKEN").or_else(|| get_text("HUGGING_FACE_HUB_TOKEN")).or_else(read_token_file);
        let cache_directory = get_path("HF_HUB_CACHE").or_else(|| get_path("HUGGINGFACE_HUB_CACHE"));
        Self {
            endpoint: get_text("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.to_owned()),
            cache_directory: cache_directory.unwrap_or_else(|| hub_home.join("hub")),
            token: token.filter(|_| !is_enabled("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            is_offline: is_enabled("HF_HUB_OFFLINE") || is_enabled("TRANSFORMERS_OFFLINE"),
            metadata_timeout: get_timeout("HF_HUB_ETAG_TIMEOUT"),
            download_timeout: get_timeout("HF_HUB_DOWNLOAD_TIMEOUT"),
            retry_delay: Duration::from_millis(500),
        }
    }
}
