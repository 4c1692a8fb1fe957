//! Hub ids, resolved against a mock Hub on the loopback address.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::checkpoint_fixtures::{read_tensors, write_shards};
use crate::project::{Project, assert_rejected, capture_stdout, run_successfully};

/// Responds to one authorized request with a file of `directory`. Like some mirrors, the mock omits the commit header
/// when a file is missing.
fn handle_request(mut stream: TcpStream, directory: &Path) {
    let header_lines: Vec<String> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let file_name = header_lines[0].split(' ').nth(1).unwrap().rsplit('/').next().unwrap();
    let is_authorized = header_lines.iter().any(|line| line.ends_with("Bearer secret"));
    let (status, body) = match fs::read(directory.join(file_name)) {
        _ if !is_authorized => ("401 Unauthorized".to_owned(), vec![]),
        Ok(body) => (format!("200 OK\r\nETag: \"{file_name}\"\r\nX-Repo-Commit: {}", "a".repeat(40)), body),
        Err(_) => ("404 Not Found".to_owned(), vec![]),
    };
    write!(stream, "HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len()).unwrap();
    if header_lines[0].starts_with("GET") {
        stream.write_all(&body).unwrap();
    }
}

#[test]
fn hub_model_is_downloaded_once_and_then_loaded_from_the_cache() {
    const SCORE: &str = "score --model owner/tiny --input data.jsonl";
    let project = Project::new("cpu");
    write_shards(&project, "model", &read_tensors(&project, "model"), 3);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let request_count = Arc::new(AtomicUsize::new(0));
    let server_request_count = request_count.clone();
    let model_directory = project.get_path("model");
    std::thread::spawn(move || {
        for stream in listener.incoming() {
            server_request_count.fetch_add(1, Ordering::Relaxed);
            handle_request(stream.unwrap(), &model_directory);
        }
    });
    let create_command = |arguments: &str, token: &str, offline: &str| {
        let mut command = project.create_command(arguments);
        command.env_clear().env("HF_HOME", project.get_path("cache"));
        command.envs([("HF_ENDPOINT", &*endpoint), ("HF_TOKEN", token), ("HF_HUB_OFFLINE", offline)]);
        command
    };
    assert_rejected(&mut create_command(SCORE, "wrong", "0"), "model `owner/tiny` is not a directory");
    assert_rejected(&mut create_command(SCORE, "secret", "1"), "config.json is not cached");

    run_successfully(&mut create_command("plan --model owner/tiny", "secret", "0"));
    let snapshot = project.get_path("cache/hub/models--owner--tiny/snapshots").join("a".repeat(40));
    let downloaded_files = Vec::from_iter(fs::read_dir(snapshot).unwrap().map(|entry| entry.unwrap().file_name()));
    assert_eq!(downloaded_files, ["config.json"]);

    let expected = project.run_command("score --model model --input data.jsonl");
    assert_eq!(capture_stdout(&mut create_command(SCORE, "secret", "0")), expected);
    let initial_request_count = request_count.load(Ordering::Relaxed);
    assert_eq!(capture_stdout(&mut create_command(SCORE, "secret", "0")), expected);
    assert_eq!(request_count.load(Ordering::Relaxed), initial_request_count);

    // A cache that another tool filled has no markers of missing files, and the Hub rejects every request.
    let model_cache = project.get_path("cache/hub/models--owner--tiny");
    fs::remove_dir_all(model_cache.join(".no_exist")).unwrap();
    assert_eq!(capture_stdout(&mut create_command(SCORE, "wrong", "0")), expected);

    // An adapter records the commit, which still applies after the branch has moved.
    run_successfully(&mut create_command("train run.toml steps=1 model=owner/tiny@main", "secret", "1"));
    let config = project.read_json("out/adapter/adapter_config.json");
    assert_eq!(config["base_model_name_or_path"], "owner/tiny");
    assert_eq!(config["revision"], "a".repeat(40));
    fs::write(model_cache.join("refs/main"), "b".repeat(40)).unwrap();
    run_successfully(&mut create_command("export out/adapter merged --format merged-bf16 --force", "secret", "1"));
}
