//! `serve`, over real connections. `tests/test_serve.py` tests it with the `openai` client.

use std::fs;
use std::os::unix::fs::symlink;
use std::sync::Barrier;

use common::RngKey;
use reqwest::blocking::multipart::{Form, Part};
use serde_json::{Value, json};

use crate::assertions::wait_until;
use crate::project::{Project, test_on_both_devices};
use crate::server_process::{ServerProcess, assert_api_error, send_successfully};

test_on_both_devices!(concurrent_requests_all_match_generate, adapters_load_and_unload_and_share_no_kv_cache);

#[derive(Clone, Debug, PartialEq)]
struct Completion {
    token_ids: Value,
    text: Value,
    logprobs: Vec<f32>,
}

/// Parses a line of the output of `generate`, or a response of `/generate`.
fn parse_completion(sample: &Value) -> Completion {
    let logprobs = match sample["meta_info"]["output_token_logprobs"].as_array() {
        Some(entries) => entries.iter().map(|entry| entry[0].clone()).collect(),
        None => sample["logprobs"].clone(),
    };
    Completion {
        token_ids: sample["output_ids"].clone(),
        text: sample["text"].clone(),
        logprobs: serde_json::from_value(logprobs).unwrap(),
    }
}

/// Returns a prompt that is longer than a node of the prefix cache.
fn create_long_prompt() -> Vec<u32> {
    (0..300).map(|index| 5 + index % 90).collect()
}

/// Completes the long prompt with the `generate` command.
fn generate_offline(project: &Project, options: &str) -> Completion {
    project.write_jsonl("prompt.jsonl", [json!({"input_ids": create_long_prompt()})]);
    parse_completion(&project.run_json_command(&format!("generate --input prompt.jsonl --max-tokens 8 {options}"))[0])
}

/// Completes the long prompt on `server`, with the sampling parameters of [`generate_offline`].
fn request_completion(server: &ServerProcess, adapter_name: Option<&str>) -> Value {
    let body = json!({
        "input_ids": create_long_prompt(),
        "sampling_params": {"max_new_tokens": 8, "sampling_seed": 0},
        "return_logprob": true,
        "lora_path": adapter_name,
    });
    server.post_json("/generate", body)
}

/// Runs `generate` on `prompt_count` prompts of different lengths, and returns its output.
fn generate_expected_samples(project: &Project, prompt_count: usize, options: &str) -> Vec<Value> {
    let create_prompt = |index: usize| Vec::from_iter((0..1 + index % 40).map(|position| 5 + (index + position) % 90));
    project.write_jsonl("prompts.jsonl", (0..prompt_count).map(|index| json!({"input_ids": create_prompt(index)})));
    let samples = project.run_json_command(&format!("generate {options} --input prompts.jsonl --max-tokens 24"));
    assert_eq!(samples.len(), prompt_count);
    samples
}

/// Asserts that `server` reproduces sample `index` of [`generate_expected_samples`]. Even indices are streamed.
fn assert_server_reproduces_sample(server: &ServerProcess, index: usize, expected: &Value) {
    let sampling_key = RngKey::new(0).fold_in(index as u64).fold_in_sample(0, 0).random_bits();
    let body = json!({
        "input_ids": expected["input_ids"],
        "sampling_params": {"max_new_tokens": 24, "sampling_key": sampling_key},
        "return_logprob": true,
        "stream": index.is_multiple_of(2),
    });
    let text = server.create_post("/generate").json(&body).send().unwrap().text().unwrap();
    let last_message =
        text.strip_suffix("\n\ndata: [DONE]\n\n").map_or(&text[..], |events| events.rsplit("data: ").next().unwrap());
    assert_eq!(parse_completion(&serde_json::from_str(last_message).unwrap()), parse_completion(expected));
}

fn concurrent_requests_all_match_generate(device: &'static str) {
    const VALID_REQUEST_COUNT: usize = 256;
    const INVALID_REQUEST_COUNT: usize = 64;
    let project = Project::new(device);
    let expected_samples = generate_expected_samples(&project, VALID_REQUEST_COUNT, "--model model");
    // The KV cache fits only a fraction of the requests, so that many wait and some are preempted.
    let server = &ServerProcess::start(&project, "--model model --max-body 1 --cache-tokens 2048");
    let barrier = &Barrier::new(VALID_REQUEST_COUNT + INVALID_REQUEST_COUNT);
    let invalid_requests = [
        (b"{\"input_ids\": [5,".to_vec(), 400, "not valid JSON"),
        (vec![0xff; 100], 400, "not valid JSON"),
        (vec![b'['; 100_000], 400, "recursion limit"),
        (vec![b' '; 3 << 20], 413, "--max-body"),
        (br#"{"input_ids": [99]}"#.to_vec(), 400, "outside the model's vocabulary"),
        (json!({"input_ids": vec![5; 600]}).to_string().into(), 400, "context"),
        (br#"{"text": "w5", "sampling_params": {"n": 1e9}}"#.to_vec(), 400, "--queue"),
        (br#"{"text": "w5", "lora_path": "none"}"#.to_vec(), 404, "`none`"),
    ];
    std::thread::scope(|scope| {
        for (index, expected) in expected_samples.iter().enumerate() {
            scope.spawn(move || {
                barrier.wait();
                assert_server_reproduces_sample(server, index, expected);
            });
        }
        for (body, status, message) in invalid_requests.iter().cycle().take(INVALID_REQUEST_COUNT) {
            scope.spawn(move || {
                barrier.wait();
                assert_api_error(server.create_post("/generate").body(body.clone()), *status, message);
            });
        }
    });
    let token_count: usize = expected_samples.iter().map(|sample| parse_completion(sample).logprobs.len()).sum();
    assert_eq!(server.get_model_info()["samples"], 0);
    assert_eq!(server.get_model_info()["tokens"], token_count);
}

#[test]
fn two_data_parallel_ranks_match_generate() {
    let project = Project::with_divisible_model("cpu", "qwen3_moe");
    for expert_options in ["--ep 1 --etp 1", "--ep 2 --etp 1"] {
        let options = format!("--model model --gpus 2 --tp 1 {expert_options}");
        let expected_samples = generate_expected_samples(&project, 32, &options);
        let server = &ServerProcess::start(&project, &options);
        // One request leaves a rank idle, and concurrent requests use both ranks.
        assert_server_reproduces_sample(server, 31, &expected_samples[31]);
        std::thread::scope(|scope| {
            for (index, expected) in expected_samples.iter().enumerate() {
                scope.spawn(move || assert_server_reproduces_sample(server, index, expected));
            }
        });
    }
}

#[test]
fn full_queue_returns_429_and_disconnect_releases_queue_permits() {
    let mut config = testkit::create_config("llama");
    config["max_position_embeddings"] = json!(1_000_000);
    let project = Project::with_config("cpu", &config);
    let server = ServerProcess::start(&project, "--model model --queue 4");
    let sampling_params = json!({"n": 2, "max_new_tokens": 900_000, "ignore_eos": true});
    let connections = [false, true].map(|is_streaming| {
        server.open_generation(json!({"text": "w5", "sampling_params": sampling_params, "stream": is_streaming}))
    });
    wait_until(|| server.get_model_info()["samples"] == 4);
    server.assert_rejected("/generate", json!({"text": "w5"}), 429, "full");
    server.assert_rejected("/v1/completions", json!({"prompt": "w5", "n": 5}), 400, "--queue");
    drop(connections);
    wait_until(|| server.get_model_info()["samples"] == 0);

    // A stop string also aborts the request in the engine.
    let sampling_params = json!({"n": 4, "max_new_tokens": 900_000, "ignore_eos": true, "stop": "w"});
    assert_eq!(server.post_json("/generate", json!({"text": "w5", "sampling_params": sampling_params}))[3]["text"], "");
    wait_until(|| server.get_model_info()["samples"] == 0);
}

fn adapters_load_and_unload_and_share_no_kv_cache(device: &'static str) {
    assert_adapters_can_be_replaced(&Project::new(device), "--model model");
}

#[test]
fn several_ranks_accept_adapters_but_reject_weights() {
    let project = Project::with_divisible_model("cpu", "glm_moe_dsa");
    let server = assert_adapters_can_be_replaced(&project, "--model model --tp 2 --ep 4");
    assert_api_error(server.create_upload("/upload_weights", project.get_path("model")), 400, "not new weights");
    assert_eq!(request_completion(&server, Some("one"))["meta_info"]["lora_name"], "one");
}

/// Returns the server, with the adapters `one` and `two` loaded.
fn assert_adapters_can_be_replaced(project: &Project, model_options: &str) -> ServerProcess {
    const LOAD_PATH: &str = "/load_lora_adapter";
    project.write_jsonl("sft.jsonl", [json!({"prompt": "w5", "completion": "w6 w7"})]);
    project.write_file("sft.toml", "model = 'model'\nsteps = 1\ndata.train = 'sft.jsonl'\nlora.rank = 2\n[sft]");
    for (name, learning_rate) in [("a", 0.01), ("b", 0.02)] {
        project.run_command(&format!("train sft.toml out=runs/{name} optim.lr={learning_rate}"));
    }
    let [expected_base, expected_a, expected_b] = ["", " --adapter runs/a/adapter", " --adapter runs/b/adapter"]
        .map(|adapter_option| generate_offline(project, &format!("{model_options}{adapter_option}")));
    assert_ne!(expected_base, expected_a);
    assert_ne!(expected_a, expected_b);
    let server = ServerProcess::start(project, &format!("{model_options} --allowed-folder runs --max-adapters 2"));
    let generate_online = |adapter_name| parse_completion(&request_completion(&server, adapter_name));
    let create_load_body = |name: &str, path: &str| json!({"lora_name": name, "lora_path": path});
    let checksum = server.post_json(LOAD_PATH, create_load_body("one", "a/adapter"))["checksum"].take();
    assert_eq!(generate_online(None), expected_base);
    assert_eq!(generate_online(Some("one")), expected_a);
    assert_eq!(request_completion(&server, Some("one"))["meta_info"]["checksum"], checksum);
    server.post_json(LOAD_PATH, create_load_body("one", "a/adapter"));
    std::thread::scope(|scope| {
        let replacement = scope.spawn(|| server.post_json(LOAD_PATH, create_load_body("one", "b/adapter")));
        while !replacement.is_finished() {
            assert!([&expected_a, &expected_b].contains(&&generate_online(Some("one"))));
        }
    });
    assert_eq!(generate_online(Some("one")), expected_b);
    server.assert_rejected(LOAD_PATH, create_load_body("one", "b"), 400, "adapter_config.json");
    assert_eq!(generate_online(Some("one")), expected_b);

    server.post_json("/unload_lora_adapter", json!({"lora_name": "one"}));
    server.assert_rejected("/generate", json!({"text": "w5", "lora_path": "one"}), 404, "`one`");
    let create_upload = |query: &str| {
        server.create_upload(&format!("/upload_lora_adapter?{query}"), project.get_path("runs/b/adapter"))
    };
    assert_api_error(create_upload(&format!("lora_name=one&checksum={}", checksum.as_str().unwrap())), 400, "checksum");
    let config = project.read_text("runs/a/adapter/adapter_config.json");
    project.write_file("runs/a/adapter/adapter_config.json", &config.replace("\"r\": 2", "\"r\": 3"));
    server.assert_rejected(LOAD_PATH, create_load_body("one", "a/adapter"), 400, "adapter_model.safetensors");
    project.write_file("runs/a/adapter/adapter_config.json", &config);
    send_successfully(create_upload("lora_name=one"));
    server.post_json(LOAD_PATH, create_load_body("two", project.get_path("runs/a/adapter").to_str().unwrap()));
    assert_eq!(generate_online(None), expected_base);
    assert_eq!(generate_online(Some("one")), expected_b);
    assert_eq!(generate_online(Some("two")), expected_a);
    assert_api_error(create_upload("lora_name=three"), 400, "--max-adapters");
    send_successfully(create_upload("lora_name=two"));
    assert_eq!(generate_online(Some("two")), expected_b);
    server
}

#[test]
fn files_load_only_from_the_allowed_directory_or_by_upload() {
    let project = Project::new("cpu");
    project.run_command("train run.toml steps=1 out=allowed/plain scaling=plain");
    fs::create_dir(project.get_path("allowed/linked_file")).unwrap();
    symlink(project.get_path("model"), project.get_path("allowed/link")).unwrap();
    symlink(project.get_path("run.toml"), project.get_path("allowed/linked_file/adapter_config.json")).unwrap();
    let server = ServerProcess::start(&project, "--model model --allowed-folder allowed --max-upload 1");
    let create_load_body = |path: &str| json!({"lora_name": "one", "lora_path": path});
    for path in ["../model", "link", "linked_file", "missing", project.get_path("model").to_str().unwrap()] {
        server.assert_rejected("/load_lora_adapter", create_load_body(path), 403, "--allowed-folder");
        server.assert_rejected("/update_weights_from_disk", json!({"model_path": path}), 403, "--allowed-folder");
    }
    server.assert_rejected("/load_lora_adapter", create_load_body("plain/adapter"), 400, "other number formats");
    let default_server = ServerProcess::start(&project, "--model model");
    default_server.assert_rejected("/load_lora_adapter", create_load_body("."), 403, "no --allowed-folder");

    let create_upload = |path: &str, file_name: &str, byte_count: usize| {
        let part = Part::bytes(vec![b' '; byte_count]).file_name(file_name.to_owned());
        server.create_post(path).multipart(Form::new().part("file", part))
    };
    for file_name in ["adapter_model.bin", "../adapter_config.json", ""] {
        assert_api_error(create_upload("/upload_lora_adapter?lora_name=one", file_name, 1), 400, "plain name");
    }
    assert_api_error(create_upload("/upload_weights", "model.safetensors", 3 << 20), 413, "--max-upload");
    server.assert_rejected("/upload_weights", json!({}), 400, "multipart");
    assert_api_error(create_upload("/upload_weights", "config.json", 1), 400, "config.json");
    assert_eq!(parse_completion(&request_completion(&server, None)), generate_offline(&project, "--model model"));
}

#[test]
fn weight_update_waits_for_requests_in_flight() {
    let project = Project::new("cpu");
    project.run_command("train run.toml steps=1 lora.rank=0 rl.entropy_coef=0.1");
    let server = ServerProcess::start(&project, "--model model");
    let sampling_params = json!({"n": 8, "max_new_tokens": 400, "ignore_eos": true, "sampling_seed": 1});
    let body = json!({"text": "w5", "sampling_params": sampling_params});
    let expected_samples = server.post_json("/generate", body.clone());
    let old_completion = parse_completion(&request_completion(&server, None));
    let initial_token_count = server.get_model_info()["tokens"].take();
    let in_flight_samples = std::thread::scope(|scope| {
        let request_thread = scope.spawn(|| server.post_json("/generate", body));
        wait_until(|| server.get_model_info()["tokens"] != initial_token_count);
        send_successfully(server.create_upload("/upload_weights?weight_version=second", project.get_path("out/model")));
        request_thread.join().unwrap()
    });
    for index in 0..8 {
        assert_eq!(in_flight_samples[index]["output_ids"], expected_samples[index]["output_ids"]);
    }
    let new_response = request_completion(&server, None);
    assert_eq!(in_flight_samples[0]["meta_info"]["weight_version"], "default");
    assert_eq!(new_response["meta_info"]["weight_version"], "second");
    assert_eq!(parse_completion(&new_response), generate_offline(&project, "--model out/model"));
    assert_ne!(parse_completion(&new_response), old_completion);
}

#[test]
fn generation_config_sets_the_defaults_of_openai_endpoints_only() {
    let project = Project::new("cpu");
    let expected_sample = generate_offline(&project, "--model model");
    project.write_file(
        "model/generation_config.json",
        r#"{"temperature": 0.6, "top_p": 0.9, "top_k": 3, "max_new_tokens": 9}"#,
    );
    let server = ServerProcess::start(&project, "--model model");
    let neutral_server = ServerProcess::start(&project, "--model model --ignore-generation-config");
    let complete_chat = |server: &ServerProcess, mut body: Value| {
        body["messages"] = json!([{"role": "user", "content": "w5"}]);
        body["seed"] = json!(1);
        body["ignore_eos"] = json!(true);
        body["logprobs"] = json!(true);
        server.post_json("/v1/chat/completions", body)["choices"].take()
    };
    assert_eq!(
        complete_chat(&server, json!({})),
        complete_chat(&neutral_server, json!({"temperature": 0.6, "top_p": 0.9, "top_k": 3, "max_tokens": 9}))
    );
    assert_eq!(
        complete_chat(&server, json!({"temperature": 1, "top_p": 1, "top_k": -1, "max_tokens": 12})),
        complete_chat(&neutral_server, json!({"max_tokens": 12}))
    );
    assert_eq!(parse_completion(&request_completion(&server, None)), expected_sample);
    project.write_file("model/generation_config.json", r#"{"top_p": 7}"#);
    project.assert_rejected("serve --model model --port 0", "--ignore-generation-config");
}

#[test]
fn server_without_a_token_accepts_only_local_requests() {
    let project = Project::new("cpu");
    // This listen address is reserved for documentation, and is rejected before any socket is opened.
    project.assert_rejected("serve --model model --host 192.0.2.1", "HALFBYTE_TOKEN");
    let local_server = ServerProcess::start(&project, "--model model");
    let body = json!({"text": "w5"});
    project.assert_rejected(&format!("serve --model model --port {}", local_server.get_port()), "cannot listen");
    for (name, value) in [("Origin", "http://page.example"), ("Host", "page.example")] {
        assert_api_error(local_server.create_post("/generate").header(name, value).json(&body), 403, "HALFBYTE_TOKEN");
    }

    let mut command = project.create_command("serve --model model --port 0");
    let protected_server = ServerProcess::from_command(command.env("HALFBYTE_TOKEN", "secret\n"));
    for path in ["/generate", "/upload_weights", "/v1/models", "/missing"] {
        assert_api_error(protected_server.create_post(path).json(&body), 401, "token");
        assert_api_error(protected_server.create_post(path).bearer_auth("secre").json(&body), 401, "token");
    }
    send_successfully(protected_server.create_post("/generate").bearer_auth("secret").json(&body));
    send_successfully(protected_server.create_get("/health"));
}
