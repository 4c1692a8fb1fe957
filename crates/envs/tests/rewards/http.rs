//! HTTP rewards, tested against a mock server on the loopback interface.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Barrier};

use common::{CancellationToken, ErrorKind, HasErrorKind};
use serde_json::{Value, json};

use crate::helpers::{
    assert_error_contains, compute_cancellable_rewards, compute_rewards, compute_totals, create_example, create_reward,
    get_totals, list_metrics,
};

/// Starts a server on a free port, and returns its URL. `handler` maps the headers and body of a request to the status
/// and body of the response.
fn start_mock_server(handler: impl Fn(&str, Value) -> (u16, String) + Send + Sync + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/grader?key=secret", listener.local_addr().unwrap());
    let handler = Arc::new(handler);
    std::thread::spawn(move || {
        for stream in listener.incoming() {
            let mut stream = BufReader::new(stream.unwrap());
            let handler = handler.clone();
            std::thread::spawn(move || {
                let mut headers = String::new();
                while stream.read_line(&mut headers).ok()? > 2 {}
                let length = headers.lines().find_map(|line| line.strip_prefix("content-length: "))?.parse().ok()?;
                let (status, body) = handler(&headers, serde_json::from_reader(stream.by_ref().take(length)).ok()?);
                write!(stream.get_mut(), "HTTP/1.1 {status} X\r\nconnection: close\r\n\r\n{body}").ok()
            });
        }
    });
    url
}

fn block_forever() -> ! {
    loop {
        std::thread::park();
    }
}

#[test]
fn samples_are_posted_concurrently_in_miles_format() {
    let barrier = Barrier::new(3);
    let url = start_mock_server(move |headers, body| {
        assert!(headers.contains("authorization: Bearer halfbyte-envs\r\n"));
        assert_eq!(body["prompt"], "p");
        assert_eq!(body["label"], 5);
        assert_eq!(body["metadata"], json!({"a": 1}));
        barrier.wait();
        (200, body["response"].as_str().unwrap().into())
    });
    let examples = [create_example(1, json!({"prompt": "p", "label": 5, "metadata": {"a": 1}}))];
    let toml = format!("{{ use = '{url}', token_env = 'CARGO_PKG_NAME', timeout = 20 }}");
    let results =
        compute_rewards(&toml, &examples, &["0.5", "true", r#"{"reward": 2, "tests": 3, "why": "x"}"#]).unwrap();
    assert_eq!(get_totals(&results), [0.5, 1.0, 2.0]);
    assert_eq!(list_metrics(&results[2]), [("grader/tests", 3.0)]);
    assert_eq!(results[2].metadata["grader/why"], "x");
}

#[test]
fn status_503_is_retried() {
    let request_count = AtomicUsize::new(0);
    let url = start_mock_server(move |_, _| {
        (if request_count.fetch_add(1, Ordering::Relaxed) == 0 { 503 } else { 200 }, "1".into())
    });
    assert_eq!(compute_totals(&format!("'{url}'"), &[create_example(1, json!({}))], &["a"]), [1.0]);
}

#[test]
fn only_retryable_statuses_are_retried_and_at_most_three_times() {
    for (status, expected_request_count) in [(429, 4), (422, 1)] {
        let request_count = Arc::new(AtomicUsize::new(0));
        let server_request_count = request_count.clone();
        let url = start_mock_server(move |_, _| {
            server_request_count.fetch_add(1, Ordering::Relaxed);
            (status, String::new())
        });
        let result = compute_rewards(&format!("'{url}'"), &[create_example(1, json!({}))], &["a"]);
        assert_error_contains(result, &[&format!("status {status}")]);
        assert_eq!(request_count.load(Ordering::Relaxed), expected_request_count);
    }
}

#[test]
fn error_names_sample_and_omits_query_string() {
    let url = start_mock_server(|_, body| match body["response"].as_str().unwrap() {
        "hang" => block_forever(),
        "reject" => (422, "no such field".into()),
        "fail" => (500, "internal error".into()),
        "oversized" => (200, " ".repeat(2 << 20)),
        response => (200, response.into()),
    });
    let cases = [
        ("hang", "no response within"),
        ("reject", "422 Unprocessable Entity and body \"no such field\""),
        ("fail", "status 500"),
        ("oversized", "longer than"),
        ("NaN", "is not JSON"),
        ("\"1\"", "not a finite number"),
        ("{\"points\": 1}", "set `key`"),
        ("null", "no reward"),
    ];
    let toml = format!("{{ use = '{url}', timeout = 1.2 }}");
    for (completion, expected) in cases {
        let result = compute_rewards(&toml, &[create_example(4, json!({}))], &["1", completion]);
        assert!(!format!("{result:?}").contains("secret"));
        assert_error_contains(result, &["reward", "line 4, sample 2", expected]);
    }
}

#[test]
fn cancellation_aborts_request_in_flight() {
    let cancellation_token = CancellationToken::new();
    let server_token = cancellation_token.clone();
    let url = start_mock_server(move |_, _| {
        server_token.cancel();
        block_forever()
    });
    let mut reward = create_reward(&format!("'{url}'")).unwrap();
    let result =
        compute_cancellable_rewards(&mut *reward, &[create_example(1, json!({}))], &["a"], &cancellation_token);
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Cancelled);
}
