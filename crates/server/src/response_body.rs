//! Writing JSON responses without holding more than a part of them in memory.

use std::convert::Infallible;
use std::io;

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

use crate::options::BYTES_PER_MIB;

/// A response of at most this size has a `Content-Length`; a larger one has chunked encoding.
const MAX_BUFFERED_BYTES: usize = BYTES_PER_MIB;

/// Writes each `f32` as an `f64`, so that a client that parses numbers as `f64` reads exactly the engine's value.
struct ExactFloatFormatter;

impl Formatter for ExactFloatFormatter {
    fn write_f32<W: io::Write + ?Sized>(&mut self, writer: &mut W, value: f32) -> io::Result<()> {
        self.write_f64(writer, value.into())
    }
}

pub fn format_json(value: &impl Serialize) -> String {
    let mut serializer = Serializer::with_formatter(Vec::new(), ExactFloatFormatter);
    value.serialize(&mut serializer).expect("responses have only string keys");
    String::from_utf8(serializer.into_inner()).expect("JSON is UTF-8")
}

/// Returns the concatenation of `parts`, which are produced only as fast as the client reads them.
pub fn create_json_response(mut parts: impl Iterator<Item = String> + Send + 'static) -> Response {
    let mut head = String::new();
    let body = loop {
        match parts.next() {
            None => break Body::from(head),
            Some(part) => head += &part,
        }
        if head.len() > MAX_BUFFERED_BYTES {
            break Body::from_stream(stream::iter([head].into_iter().chain(parts).map(Ok::<_, Infallible>)));
        }
    };
    ([(CONTENT_TYPE, "application/json")], body).into_response()
}
