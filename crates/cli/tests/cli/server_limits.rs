//! What one client can cost the others, and how `serve` ends.

use std::io::Read;
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::assertions::{assert_contains, get_number, wait_until};
use crate::project::{Project, send_signal};
use crate::server_process::ServerProcess;

const ENDLESS_TOKEN_COUNT: usize = 900_000;

fn start_long_context_server(options: &str) -> (Project, ServerProcess) {
    let mut config = testkit::create_config("llama");
    config["max_position_embeddings"] = json!(1_000_000);
    let project = Project::with_config("cpu", &config);
    let server = ServerProcess::start(&project, format!("--model model {options}").trim_end());
    (project, server)
}

fn create_request(sample_count: usize, max_tokens: usize) -> Value {
    let sampling_params =
        json!({"n": sample_count, "max_new_tokens": max_tokens, "ignore_eos": true, "sampling_seed": 1});
    json!({"text": "w5", "sampling_params": sampling_params, "return_logprob": true})
}

fn read_response(mut connection: TcpStream) -> String {
    let mut response = String::new();
    connection.read_to_string(&mut response).unwrap();
    response
}

#[test]
fn small_request_overtakes_one_that_fills_the_queue_or_has_a_long_prompt() {
    let (_project, server) = start_long_context_server("");
    let run_small_request =
        || server.post_json("/generate", create_request(1, 4))["meta_info"]["output_token_logprobs"].take();
    let expected = run_small_request();
    let long_prompt = json!({"input_ids": vec![6; ENDLESS_TOKEN_COUNT]});
    for (large_request, sample_count) in [(create_request(4096, ENDLESS_TOKEN_COUNT), 4096), (long_prompt, 1)] {
        let _connection = server.open_generation(large_request);
        wait_until(|| server.get_model_info()["samples"] == sample_count);
        assert_eq!(run_small_request(), expected);
        assert_eq!(server.get_model_info()["samples"], sample_count);
    }
}

#[test]
fn large_response_is_not_held_in_memory() {
    let (_project, server) = start_long_context_server("");
    let get_peak_kib = || -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", server.process.id())).unwrap();
        status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
    };
    let prompt = vec![5; 1000];
    let mut body = json!({"prompt": prompt, "n": 2048, "max_tokens": 1});
    server.post_json("/v1/completions", body.clone());
    let initial_peak_kib = get_peak_kib();
    body["return_token_ids"] = json!(true);
    let response = server.post_json("/v1/completions", body.clone());
    assert_eq!(response["choices"][2047]["prompt_token_ids"], json!(prompt));
    body["stream"] = json!(true);
    let events = server.create_post("/v1/completions").json(&body).send().unwrap().text().unwrap();
    assert_eq!(events.matches("data: ").count(), 2048 + 1);
    // As a JSON tree, the response takes 140 MiB.
    assert!(get_peak_kib() - initial_peak_kib < 32 << 10, "{initial_peak_kib} KiB grew to {}", get_peak_kib());
}

#[test]
fn request_fails_when_its_output_exceeds_the_limit() {
    let (_project, server) = start_long_context_server("--max-output 1");
    let mut body = create_request(512, ENDLESS_TOKEN_COUNT);
    body["top_logprobs_num"] = json!(20);
    server.assert_rejected("/generate", body, 400, "--max-output");
    assert_eq!(server.get_model_info()["samples"], 0);
}

#[test]
fn stalled_reader_holds_no_queue_permits_and_is_disconnected() {
    // The events are cumulative, so they soon exceed the socket buffers.
    let create_stream_request = |max_tokens| {
        let mut body = create_request(4, max_tokens);
        body["top_logprobs_num"] = json!(20);
        body["stream"] = json!(true);
        body
    };
    for (send_timeout, max_tokens) in [(86_400, 400), (1, ENDLESS_TOKEN_COUNT)] {
        let (_project, server) = start_long_context_server(&format!("--queue 4 --send-timeout {send_timeout}"));
        let _connection = server.open_generation(create_stream_request(max_tokens));
        wait_until(|| get_number(&server.get_model_info(), "tokens") > 0.0 && server.get_model_info()["samples"] == 0);
        server.post_json("/generate", create_request(4, 1));
    }
}

#[test]
fn sigterm_lets_requests_in_flight_finish() {
    let (_project, mut server) = start_long_context_server("");
    let _idle_connection = TcpStream::connect(("127.0.0.1", server.get_port())).unwrap();
    let connection = server.open_generation(create_request(1, 2000));
    wait_until(|| server.get_model_info()["tokens"] != 0);
    send_signal("TERM", &server.process);
    assert_contains(&read_response(connection), r#""completion_tokens":2000"#);
    assert_eq!(server.process.wait().unwrap().code(), Some(0));
}

#[test]
fn drain_timeout_fails_unfinished_requests_with_503() {
    let (_project, mut server) = start_long_context_server("--drain-timeout 1");
    let connection = server.open_generation(create_request(1, ENDLESS_TOKEN_COUNT));
    wait_until(|| server.get_model_info()["samples"] == 1);
    send_signal("TERM", &server.process);
    assert_contains(&read_response(connection), "503 Service Unavailable");
    assert_eq!(server.process.wait().unwrap().code(), Some(0));
}
