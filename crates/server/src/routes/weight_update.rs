//! The endpoints that load and unload adapters and replace the weights, with files in the allowed directory.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use checkpoint::TOOL_TEMPLATE_FILE;
use common::FileError;
use protocol::checksum::compute_checksum;
use protocol::weight_update::UpdateResponse;
use tempfile::TempDir;

use crate::api_error::{ApiError, Result};
use crate::engine_client::{EngineCommand, WeightFiles};
use crate::request_body::parse_json_body;
use crate::request_fields::RequestFields;
use crate::request_parser::RequestParser;
use crate::state::ServerState;

const MAX_NAME_BYTES: usize = 200;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UpdateKind {
    Adapter,
    Weights,
}

/// The description of the files that a request names or uploads.
pub struct UpdateRequest {
    kind: UpdateKind,
    /// The adapter's name, or the weight version, which defaults to the checksum.
    name: Option<String>,
    expected_checksum: Option<String>,
}

impl UpdateRequest {
    pub fn from_fields(kind: UpdateKind, mut fields: RequestFields) -> Result<Self> {
        let (key, name): (_, Option<String>) = match kind {
            UpdateKind::Adapter => ("lora_name", Some(fields.take_required("lora_name")?)),
            UpdateKind::Weights => ("weight_version", fields.take_optional("weight_version")?),
        };
        let is_valid = |name: &String| (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control);
        if !name.as_ref().is_none_or(is_valid) {
            return Err(ApiError::InvalidName { key, max_bytes: MAX_NAME_BYTES });
        }
        let expected_checksum = fields.take_optional("checksum")?;
        // Only trainers' adapters are evicted, adapters are always replaced in place, and the KV cache never outlives its weights.
        fields.ignore_keys(&["pinned", "load_inplace", "flush_cache"]);
        fields.reject_unknown_keys()?;
        Ok(Self { kind, name, expected_checksum })
    }

    /// Verifies the files in `directory` and loads them. `temporary_directory` is deleted afterwards.
    pub async fn apply_update(
        self,
        state: &ServerState,
        directory: PathBuf,
        temporary_directory: Option<TempDir>,
    ) -> Result<Json<UpdateResponse>> {
        let task_directory = directory.clone();
        let checksum = state.run_blocking(move || Ok(compute_checksum(&task_directory)?)).await?;
        if let Some(expected) = self.expected_checksum.filter(|expected| !expected.eq_ignore_ascii_case(&checksum)) {
            return Err(ApiError::ChecksumMismatch { actual: checksum, expected });
        }
        let name = self.name.unwrap_or_else(|| checksum.clone());
        let RequestParser { tokenizer, adapter_tokenizers, .. } = &state.parser;
        let adapter_tokenizer = match self.kind {
            UpdateKind::Adapter => adapter_tokenizers.create_tokenizer(tokenizer.as_ref(), &directory)?,
            UpdateKind::Weights => None,
        };
        let named_tokenizer = adapter_tokenizer.map(|tokenizer| (name.clone(), tokenizer));
        let files = WeightFiles { directory, checksum, _temporary_directory: temporary_directory };
        let command = match self.kind {
            UpdateKind::Adapter if name == state.parser.model_name => {
                return Err(ApiError::AdapterNamedAsModel { name });
            }
            UpdateKind::Adapter => EngineCommand::LoadAdapter { name, files },
            UpdateKind::Weights => EngineCommand::ReplaceWeights { weight_version: name, files },
        };
        let response = execute_command(state, command).await?;
        if let Some((name, tokenizer)) = named_tokenizer {
            adapter_tokenizers
                .insert_tokenizer(name, tokenizer, |name| state.registry.lock_read().adapters.contains_key(name));
        }
        Ok(response)
    }
}

pub async fn load_adapter(State(state): State<Arc<ServerState>>, body: Body) -> Result<Json<UpdateResponse>> {
    load_from_directory(&state, UpdateKind::Adapter, "lora_path", body).await
}

pub async fn update_weights(State(state): State<Arc<ServerState>>, body: Body) -> Result<Json<UpdateResponse>> {
    load_from_directory(&state, UpdateKind::Weights, "model_path", body).await
}

pub async fn unload_adapter(State(state): State<Arc<ServerState>>, body: Body) -> Result<Json<UpdateResponse>> {
    let parse_fields = |_: &ServerState, mut fields: RequestFields| {
        let name = fields.take_required("lora_name")?;
        fields.reject_unknown_keys()?;
        Ok(EngineCommand::UnloadAdapter { name })
    };
    execute_command(&state, parse_json_body(&state, body, parse_fields).await?).await
}

/// Loads the directory that the field `path_key` of `body` names.
async fn load_from_directory(
    state: &Arc<ServerState>,
    kind: UpdateKind,
    path_key: &'static str,
    body: Body,
) -> Result<Json<UpdateResponse>> {
    let parse_fields = move |state: &ServerState, mut fields: RequestFields| {
        let path: PathBuf = fields.take_required(path_key)?;
        let request = UpdateRequest::from_fields(kind, fields)?;
        let root = state.options.allowed_directory.as_deref().ok_or(ApiError::NoAllowedDirectory)?;
        Ok((request, resolve_allowed_path(root, path)?))
    };
    let (request, directory) = parse_json_body(state, body, parse_fields).await?;
    request.apply_update(state, directory, None).await
}

async fn execute_command(state: &ServerState, command: EngineCommand) -> Result<Json<UpdateResponse>> {
    let (_, version) = state.engine_client.submit_command(command).await?;
    Ok(Json(UpdateResponse {
        success: true,
        error_message: None,
        message: String::new(),
        loaded_adapters: state.registry.lock_read().get_adapter_checksums(),
        weight_version: version.weight_version,
        checksum: version.checksum,
    }))
}

/// Canonicalizes the directory `path`, relative to `root`. It and all of its entries must resolve to paths within `root`.
/// An error does not reveal what exists outside of `root`.
fn resolve_allowed_path(root: &Path, path: PathBuf) -> Result<PathBuf> {
    let resolve_within_root = |path: &Path| path.canonicalize().ok().filter(|path| path.starts_with(root));
    let Some(directory) = resolve_within_root(&root.join(&path)).filter(|directory| directory.is_dir()) else {
        return Err(ApiError::DirectoryNotAllowed { path });
    };
    let create_io_error = |error| FileError::from_io(&path, error);
    for entry in fs::read_dir(&directory).map_err(create_io_error)? {
        let entry = entry.map_err(create_io_error)?;
        if !resolve_within_root(&entry.path()).is_some_and(|path| path.is_file() || path.is_dir()) {
            return Err(ApiError::FileNotAllowed { name: entry.file_name() });
        }
    }
    // This is the only file in a subdirectory that is read.
    let template_path = directory.join(TOOL_TEMPLATE_FILE);
    if template_path.symlink_metadata().is_ok()
        && !resolve_within_root(&template_path).is_some_and(|path| path.is_file())
    {
        return Err(ApiError::FileNotAllowed { name: TOOL_TEMPLATE_FILE.into() });
    }
    Ok(directory)
}
