//! The settings of a server.

use std::path::PathBuf;

use clap::Args;
use clap::builder::RangedU64ValueParser;
use engine::{ModelFiles, Precision};

pub const BYTES_PER_MIB: usize = 1 << 20;

/// The address and the limits of a server.
#[derive(Args, Clone, Debug)]
pub struct ServerOptions {
    /// The address to listen on; any but a loopback address requires a token in HALFBYTE_TOKEN
    #[arg(long, default_value = "127.0.0.1")]
    pub(crate) host: String,
    /// The port to listen on; 0 selects a free port
    #[arg(long, default_value_t = 8000)]
    pub(crate) port: u16,
    /// The name of the model in requests [default: MODEL]
    #[arg(long = "name", value_name = "NAME")]
    pub(crate) model_name: Option<String>,
    /// The directory from which requests may load adapters and weights
    #[arg(long = "allowed-folder", value_name = "DIR")]
    pub(crate) allowed_directory: Option<PathBuf>,
    /// The maximum number of running and waiting samples; further requests get status 429
    #[arg(long = "queue", value_name = "N", default_value_t = 4096, value_parser = create_count_parser(1 << 20))]
    pub(crate) queue_capacity: usize,
    /// The maximum size of a JSON body
    #[arg(long = "max-body", value_name = "MIB", default_value_t = 8, value_parser = create_count_parser(256))]
    pub(crate) max_body_mib: usize,
    /// The maximum memory for the tokens and log-probabilities that one request generates
    #[arg(long = "max-output", value_name = "MIB", default_value_t = 512, value_parser = create_count_parser(1 << 24))]
    pub(crate) max_output_mib: usize,
    /// The maximum size of an upload of an adapter or of weights
    #[arg(long = "max-upload", value_name = "MIB", default_value_t = 65536, value_parser = create_count_parser(1 << 24))]
    pub(crate) max_upload_mib: usize,
    /// The maximum number of loaded adapters
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = create_count_parser(1024))]
    pub(crate) max_adapters: usize,
    /// The time after which a client that accepts no data is disconnected
    #[arg(long = "send-timeout", value_name = "SECONDS", default_value_t = 30, value_parser = create_count_parser(86_400))]
    pub(crate) send_timeout_seconds: usize,
    /// The time that requests in flight get to finish after a termination signal
    #[arg(long = "drain-timeout", value_name = "SECONDS", default_value_t = 120, value_parser = create_count_parser(86_400))]
    pub(crate) drain_timeout_seconds: usize,
    /// Do not take the sampling defaults of OpenAI's endpoints from the model's generation_config.json
    #[arg(long)]
    pub(crate) ignore_generation_config: bool,
    /// The size of the KV cache [default: at most half of the free memory]
    #[arg(long = "cache-tokens", value_name = "TOKENS", value_parser = create_count_parser(1 << 31))]
    pub(crate) kv_cache_tokens: Option<usize>,
}

/// The model that a server starts with.
pub struct ServedModel {
    /// The model's files and parallel options.
    pub files: ModelFiles,
    /// The user's options for number formats.
    pub precision: Precision,
    /// The adapter for requests that name none.
    pub adapter_directory: Option<PathBuf>,
    /// The date that chat templates see instead of the current date.
    pub date: Option<jiff::civil::Date>,
    /// A Jinja file that replaces the chat templates of the model and of all adapters.
    pub chat_template: Option<PathBuf>,
}

fn create_count_parser(max_value: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=max_value)
}
