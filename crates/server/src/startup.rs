//! Binds the socket, loads the model, and starts the HTTP server and the engine loop.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, mpsc};

use checkpoint::TokenizerFiles;
use common::{BoxError, CancellationToken, get_runtime, raise_open_file_limit};
use distributed::RankContext;
use ops::Device;
use protocol::authentication::read_bearer_token;
use tokenizer::ChatTokenizer;
use tokio::net::TcpSocket;

use crate::adapter_tokenizers::AdapterTokenizers;
use crate::authentication::is_loopback;
use crate::engine_client::EngineClient;
use crate::engine_loop::EngineLoop;
use crate::error::ServerError;
use crate::generation_config::GenerationConfig;
use crate::http_server::serve_http;
use crate::loaded_model::LoadedModel;
use crate::model_registry::SharedRegistry;
use crate::options::{ServedModel, ServerOptions};
use crate::request_parser::RequestParser;
use crate::routes::create_router;
use crate::state::ServerState;

/// The number of connections that can wait to be accepted.
const LISTEN_BACKLOG: u32 = 4096;

/// Serves `model` on the ranks of `context`, until `shutdown_token` is cancelled and the requests in flight have ended.
///
/// `open_device` creates another single-rank device for each replacement of the weights. `on_ready` receives the
/// server's address once it accepts connections.
pub fn run_server<D: Device>(
    context: RankContext<D>,
    open_device: impl Fn() -> Result<D, BoxError>,
    model: ServedModel,
    mut options: ServerOptions,
    shutdown_token: CancellationToken,
    on_ready: impl FnOnce(SocketAddr) -> io::Result<()>,
) -> Result<(), ServerError> {
    let bearer_token = read_bearer_token()?;
    let address = resolve_address(&options, bearer_token.is_some())?;
    let create_listen_error = |source| ServerError::Listen { address, source };
    let socket = bind_socket(address).map_err(create_listen_error)?;
    if let Some(path) = &mut options.allowed_directory {
        *path = path
            .canonicalize()
            .map_err(|source| ServerError::InvalidAllowedDirectory { path: path.clone(), source })?;
    }
    model.files.validate_adapter(model.adapter_directory.as_deref())?;
    let tokenizer_files = TokenizerFiles {
        repository: &model.files.repository,
        adapter_directory: model.adapter_directory.as_deref(),
        chat_template: model.chat_template.as_deref(),
    };
    let parser = RequestParser {
        model_name: options.model_name.clone().unwrap_or_else(|| model.files.repository.name().to_owned()),
        model_config: model.files.config.clone(),
        tokenizer: ChatTokenizer::from_files(tokenizer_files, model.date)?,
        adapter_tokenizers: AdapterTokenizers::new(tokenizer_files)?,
        generation_config: match options.ignore_generation_config {
            true => GenerationConfig::default(),
            false => GenerationConfig::read(&model.files.repository)?,
        },
        max_sample_count: options.queue_capacity,
    };
    raise_open_file_limit();

    let (sender, receiver) = mpsc::channel();
    let registry = SharedRegistry::default();
    let engine_loop =
        EngineLoop::new(LoadedModel::load_initial(context, model)?, &options, registry.clone(), receiver)?;
    let state =
        Arc::new(ServerState::new(options.clone(), bearer_token, parser, EngineClient::new(sender.clone()), registry));

    // Connections are refused until the model is loaded, so that no client blocks on the loading without knowing it.
    let listener = {
        let _runtime_guard = get_runtime().enter();
        socket.listen(LISTEN_BACKLOG).map_err(create_listen_error)?
    };
    let local_address = listener.local_addr().map_err(create_listen_error)?;
    let http_task = get_runtime().spawn(serve_http(listener, create_router(state), options, shutdown_token, sender));
    let result =
        on_ready(local_address).map_err(ServerError::ReportAddress).and_then(|()| engine_loop.run_loop(open_device));
    match result {
        Ok(()) => get_runtime().block_on(http_task).expect("the HTTP task does not panic"),
        Err(_) => http_task.abort(),
    }
    result
}

/// Resolves `--host`, preferring IPv4. Without a token, only a loopback address is accepted.
fn resolve_address(options: &ServerOptions, has_token: bool) -> Result<SocketAddr, ServerError> {
    let host = &options.host;
    let address = (host.trim_matches(['[', ']']), options.port)
        .to_socket_addrs()
        .ok()
        .and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6))
        .ok_or_else(|| ServerError::UnknownHost { host: host.clone() })?;
    if !has_token && !is_loopback(address.ip()) {
        return Err(ServerError::TokenRequired { host: host.clone() });
    }
    Ok(address)
}

fn bind_socket(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}
