//! Reading JSON bodies within limits on size, time and memory.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, BodyDataStream};
use futures_util::StreamExt;
use tokio::sync::SemaphorePermit;
use tokio::time::timeout;

use crate::api_error::{ApiError, Result};
use crate::options::BYTES_PER_MIB;
use crate::request_fields::RequestFields;
use crate::state::ServerState;

/// The timeout for a complete JSON body, or for the next chunk of an upload.
const READ_TIMEOUT: Duration = Duration::from_secs(60);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// Reads the JSON object in `body`, and calls `parse_fields` with it on a blocking thread.
pub async fn parse_json_body<T: Send + 'static>(
    state: &Arc<ServerState>,
    body: Body,
    parse_fields: impl FnOnce(&ServerState, RequestFields) -> Result<T> + Send + 'static,
) -> Result<T> {
    let mut stream = body.into_data_stream();
    let (bytes, _permit) = match with_read_timeout(read_body(state, &mut stream)).await? {
        Ok(result) => result,
        Err(error) => {
            drain_body(stream).await;
            return Err(error);
        }
    };
    let task_state = state.clone();
    state.run_blocking(move || parse_fields(&task_state, RequestFields::from_bytes(&bytes)?)).await
}

/// Discards the rest of a rejected body. Otherwise a client that is still sending would get a connection reset instead
/// of the response.
pub async fn drain_body(mut stream: BodyDataStream) {
    _ = timeout(DRAIN_TIMEOUT, async { while let Some(Ok(_)) = stream.next().await {} }).await;
}

pub async fn with_read_timeout<T>(future: impl Future<Output = T>) -> Result<T> {
    timeout(READ_TIMEOUT, future).await.map_err(|_| ApiError::BodyTimeout { timeout: READ_TIMEOUT })
}

/// Returns the bytes of `stream`, and the permit that accounts for their memory.
async fn read_body<'a>(state: &'a ServerState, stream: &mut BodyDataStream) -> Result<(Vec<u8>, SemaphorePermit<'a>)> {
    let reserve_bytes = |byte_count: usize| {
        state.body_permits.try_acquire_many(byte_count as u32).map_err(|_| ApiError::BodyMemoryExhausted)
    };
    let max_mib = state.options.max_body_mib;
    let mut bytes = Vec::new();
    let mut permit = reserve_bytes(0)?;
    while let Some(chunk) = stream.next().await.transpose()? {
        if bytes.len() + chunk.len() > max_mib * BYTES_PER_MIB {
            return Err(ApiError::BodyTooLarge { max_mib });
        }
        permit.merge(reserve_bytes(chunk.len())?);
        bytes.extend_from_slice(&chunk);
    }
    Ok((bytes, permit))
}
