//! OpenAI's and SGLang's HTTP endpoints over one engine. The calling thread runs the engine loop, and the shared Tokio
//! runtime handles HTTP.

mod adapter_tokenizers;
mod api_error;
mod authentication;
mod engine_client;
mod engine_loop;
mod error;
mod generation;
mod generation_config;
mod http_server;
mod loaded_adapters;
mod loaded_model;
mod model_registry;
mod options;
mod request_body;
mod request_fields;
mod request_log;
mod request_parser;
mod response_body;
mod routes;
mod sample_output;
mod startup;
mod state;

pub use error::ServerError;
pub use options::{ServedModel, ServerOptions};
pub use startup::run_server;
