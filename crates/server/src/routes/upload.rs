//! The endpoints that receive adapters and weights as multipart forms.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::Json;
use axum::body::BodyDataStream;
use axum::extract::{Query, Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use futures_util::StreamExt;
use protocol::checksum::is_weight_file_name;
use protocol::weight_update::UpdateResponse;
use serde_json::{Map, Value};
use tempfile::TempDir;
use tokio::fs::File;
use tokio::io::{AsyncWriteExt, BufWriter};

use super::weight_update::{UpdateKind, UpdateRequest};
use crate::api_error::{ApiError, Result};
use crate::options::BYTES_PER_MIB;
use crate::request_body::{drain_body, with_read_timeout};
use crate::request_fields::RequestFields;
use crate::state::ServerState;

const MAX_FILE_COUNT: usize = 1024;
/// The limit on the input that the multipart parser buffers without yielding file content.
const MAX_BUFFERED_MIB: usize = 256;

pub async fn upload_adapter(State(state): State<Arc<ServerState>>, request: Request) -> Result<Json<UpdateResponse>> {
    handle_upload(&state, UpdateKind::Adapter, request).await
}

pub async fn upload_weights(State(state): State<Arc<ServerState>>, request: Request) -> Result<Json<UpdateResponse>> {
    handle_upload(&state, UpdateKind::Weights, request).await
}

async fn handle_upload(state: &ServerState, kind: UpdateKind, request: Request) -> Result<Json<UpdateResponse>> {
    let _upload_guard = state.upload_lock.lock().await;
    let (head, body) = request.into_parts();
    let mut stream = body.into_data_stream();
    match receive_upload(state, kind, &head, &mut stream).await {
        Ok((update, directory)) => update.apply_update(state, directory.path().to_owned(), Some(directory)).await,
        Err(error) => {
            drain_body(stream).await;
            Err(error)
        }
    }
}

async fn receive_upload(
    state: &ServerState,
    kind: UpdateKind,
    head: &Parts,
    stream: &mut BodyDataStream,
) -> Result<(UpdateRequest, TempDir)> {
    let Query(parameters) = Query::<Map<String, Value>>::try_from_uri(&head.uri)?;
    let update = UpdateRequest::from_fields(kind, RequestFields::from_value("the query", parameters.into())?)?;
    let content_type = head.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
    let boundary = multer::parse_boundary(content_type).map_err(ApiError::NotMultipart)?;
    Ok((update, store_files(stream, boundary, state.options.max_upload_mib).await?))
}

/// Writes the files of the multipart `stream`, at most `max_mib` in total, to a new temporary directory.
async fn store_files(stream: &mut BodyDataStream, boundary: String, max_mib: usize) -> Result<TempDir> {
    // The parser buffers its input until it finds file content in it.
    let buffered_byte_count = AtomicUsize::new(0);
    let bounded_stream = stream.map(|chunk| {
        let chunk = chunk?;
        if buffered_byte_count.fetch_add(chunk.len(), Ordering::Relaxed) >= MAX_BUFFERED_MIB * BYTES_PER_MIB {
            return Err(ApiError::MultipartBufferFull { max_mib: MAX_BUFFERED_MIB });
        }
        Ok(chunk)
    });
    let mut form = multer::Multipart::new(bounded_stream, boundary);
    let directory = TempDir::with_prefix("halfbyte-upload-").map_err(ApiError::StoreUpload)?;
    let mut total_byte_count = 0;
    for _ in 0..=MAX_FILE_COUNT {
        let Some(mut part) = with_read_timeout(form.next_field()).await?? else { return Ok(directory) };
        let name = part.file_name().unwrap_or_default();
        let path = directory.path().join(name);
        if !is_weight_file_name(name) || path.exists() {
            return Err(ApiError::InvalidFileName { name: name.into() });
        }
        let mut file =
            BufWriter::with_capacity(BYTES_PER_MIB, File::create(path).await.map_err(ApiError::StoreUpload)?);
        while let Some(chunk) = with_read_timeout(part.chunk()).await?? {
            buffered_byte_count.store(0, Ordering::Relaxed);
            total_byte_count += chunk.len();
            if total_byte_count > max_mib * BYTES_PER_MIB {
                return Err(ApiError::UploadTooLarge { max_mib });
            }
            file.write_all(&chunk).await.map_err(ApiError::StoreUpload)?;
        }
        file.flush().await.map_err(ApiError::StoreUpload)?;
    }
    Err(ApiError::TooManyFiles { max_count: MAX_FILE_COUNT })
}
