//! The handler of all generation endpoints, streaming or not.

use std::convert::Infallible;
use std::iter;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};

use crate::api_error::Result;
use crate::generation::Generation;
use crate::request_body::parse_json_body;
use crate::request_fields::RequestFields;
use crate::request_parser::{ParsedRequest, RequestParser};
use crate::response_body::create_json_response;
use crate::state::ServerState;

/// The request and response format of one endpoint. A value holds the options of a request that affect its response.
pub trait ApiProtocol: Sized + Send + Sync + 'static {
    /// Parses `fields`. A prompt plus its completion may have at most `max_sequence_length` tokens.
    fn parse_request(
        parser: &RequestParser,
        max_sequence_length: usize,
        fields: RequestFields,
    ) -> Result<(ParsedRequest, Self)>;

    /// Returns whether the response contains the offset of each token in the text.
    fn needs_text_offsets(&self) -> bool {
        false
    }

    /// Returns the JSON text before and after the comma-separated samples of a non-streaming response.
    fn format_envelope(&self, generation: &Generation) -> (String, String);

    /// Formats the finished sample at `sample_index` for a non-streaming response.
    fn format_sample(&self, generation: &Generation, sample_index: usize) -> String;

    /// Formats the stream event for the sample at `sample_index`, which has unsent tokens.
    fn format_chunk(&self, generation: &Generation, sample_index: usize) -> String;

    /// Formats the stream event that follows the end of all samples, if there is one.
    fn format_final_chunk(&self, _generation: &Generation) -> Option<String> {
        None
    }
}

pub async fn handle_generation<P: ApiProtocol>(State(state): State<Arc<ServerState>>, body: Body) -> Result<Response> {
    let parse_fields = |state: &ServerState, fields| {
        // The lock is released before tokenization, which is slow: the engine loop needs it after every step.
        let max_sequence_length = state.registry.lock_read().max_sequence_length;
        P::parse_request(&state.parser, max_sequence_length, fields)
    };
    let (request, protocol) = parse_json_body(&state, body, parse_fields).await?;
    let is_streaming = request.is_streaming;
    let mut generation = Generation::submit_request(state, request, protocol.needs_text_offsets()).await?;
    if is_streaming {
        return Ok(create_event_stream(generation, protocol));
    }
    while !generation.is_finished() {
        generation.receive_tokens().await?;
    }
    let (prefix, suffix) = protocol.format_envelope(&generation);
    let samples = (0..generation.samples.len()).map(move |index| protocol.format_sample(&generation, index));
    let separators = iter::once(prefix).chain(iter::repeat(",".to_owned()));
    Ok(create_json_response(separators.zip(samples).flat_map(<[String; 2]>::from).chain([suffix])))
}

/// Streams `generation` as server-sent events. An error ends the stream with an error event.
fn create_event_stream<P: ApiProtocol>(generation: Generation, protocol: P) -> Response {
    let poll_chunk = |stream_state: Option<(Generation, P, usize)>| async {
        let (mut generation, protocol, start_index) = stream_state?;
        Some(match wait_for_unsent_sample(&mut generation, start_index).await {
            Ok(Some(sample_index)) => {
                let chunk = protocol.format_chunk(&generation, sample_index);
                generation.samples[sample_index].mark_as_sent();
                (chunk, Some((generation, protocol, sample_index + 1)))
            }
            Ok(None) => (protocol.format_final_chunk(&generation)?, None),
            Err(error) => (error.to_json().to_string(), None),
        })
    };
    let events = stream::unfold(Some((generation, protocol, 0)), poll_chunk)
        .chain(stream::iter(["[DONE]".to_owned()]))
        .map(|data| Ok::<_, Infallible>(Event::default().data(data)));
    Sse::new(events).into_response()
}

/// Returns the next sample from `start_index` that has unsent tokens, or `None` if all are finished and sent. The
/// samples before `start_index` must have none.
async fn wait_for_unsent_sample(generation: &mut Generation, mut start_index: usize) -> Result<Option<usize>> {
    loop {
        let samples = &generation.samples;
        let sample_index = (start_index..samples.len()).find(|&index| !samples[index].get_unsent_tokens().is_empty());
        if sample_index.is_some() || generation.is_finished() {
            return Ok(sample_index);
        }
        generation.receive_tokens().await?;
        start_index = 0;
    }
}
