//! A mock of the Hub on the loopback interface, with scripted failures.

use std::collections::{HashMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;

use sha1::Sha1;
use sha2::{Digest, Sha256};

pub const MAIN_COMMIT: &str = "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa";
pub const PULL_REQUEST_COMMIT: &str = "bbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbbb";

/// How the mock responds to one GET request.
pub enum Fault {
    Status(u16),
    /// The connection closes after 100 bytes.
    Disconnect,
    /// The connection stays open after 100 bytes.
    Stall,
    Corrupt,
    IgnoreRange,
    WaitAt(Arc<Barrier>),
}

#[derive(Default)]
pub struct MockState {
    pub faults: VecDeque<Fault>,
    /// The lowercase request line and headers of each request.
    pub requests: Vec<String>,
    /// The server to which requests for safetensors files are redirected.
    pub storage_endpoint: Option<String>,
    pub is_down: bool,
}

pub struct MockHub {
    pub endpoint: String,
    pub state: Arc<Mutex<MockState>>,
}

impl MockHub {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self { endpoint: format!("http://{}", listener.local_addr().unwrap()), state: Arc::default() };
        let state = hub.state.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = state.clone();
                std::thread::spawn(move || handle_request(stream, &state));
            }
        });
        hub
    }

    /// Returns and forgets the requests so far.
    pub fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }
}

pub fn get_content(file_name: &str) -> Option<Vec<u8>> {
    let exists = file_name.ends_with(".safetensors") || ["config.json", "tokenizer.json"].contains(&file_name);
    exists.then(|| (0..100).flat_map(|index| format!("{file_name}{index}").into_bytes()).collect())
}

fn handle_request(mut stream: TcpStream, state: &Mutex<MockState>) -> std::io::Result<()> {
    let lines =
        Vec::from_iter(BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()));
    let headers: HashMap<_, _> = lines.iter().filter_map(|line| line.split_once(": ")).collect();
    let is_get = lines[0].starts_with("GET");
    let path = lines[0].split(' ').nth(1).unwrap();
    let (revision, file_name) = path.strip_prefix("/owner/model/resolve/").unwrap().split_once('/').unwrap();
    let mut state = state.lock().unwrap();
    state.requests.push(lines.join("\n").to_lowercase());
    if state.is_down {
        return Ok(());
    }
    let storage_endpoint = state.storage_endpoint.clone().filter(|_| file_name.ends_with(".safetensors"));
    let fault = if is_get { state.faults.pop_front() } else { None };
    drop(state);

    let mut write_head = |status: u16, headers: &str, length: usize| {
        write!(stream, "HTTP/1.1 {status} -\r\nConnection: close\r\n{headers}Content-Length: {length}\r\n\r\n")
    };
    let commit = match revision {
        "main" | MAIN_COMMIT => MAIN_COMMIT,
        "refs%2Fpr%2F1" | PULL_REQUEST_COMMIT => PULL_REQUEST_COMMIT,
        _ => return write_head(404, "X-Error-Code: RevisionNotFound\r\n", 0),
    };
    let Some(mut body) = get_content(file_name) else { return write_head(404, "X-Error-Code: EntryNotFound\r\n", 0) };
    let size = body.len();
    let digest = match file_name.ends_with(".safetensors") {
        true => Sha256::digest(&body).to_vec(),
        false => Sha1::new_with_prefix(format!("blob {size}\0")).chain_update(&body).finalize().to_vec(),
    };
    let etag = String::from_iter(digest.iter().map(|byte| format!("{byte:02x}")));
    let commit_header = format!("X-Repo-Commit: {commit}\r\n");
    if let Some(endpoint) = storage_endpoint {
        let link = format!("Location: {endpoint}{path}\r\nX-Linked-Etag: \"{etag}\"\r\nX-Linked-Size: {size}\r\n");
        return write_head(302, &(commit_header + &link), 0);
    }
    let range = headers.get("range").filter(|_| !matches!(fault, Some(Fault::IgnoreRange)));
    let offset = range.map_or(0, |range| range["bytes=".len()..].trim_end_matches('-').parse().unwrap());
    let mut status = if offset > 0 { 206 } else { 200 };
    let mut end = if is_get { size } else { 0 };
    match &fault {
        Some(Fault::Status(code)) => status = *code,
        Some(Fault::Disconnect | Fault::Stall) => end = size.min(offset + 100),
        Some(Fault::Corrupt) => body[size - 1] ^= 1,
        Some(Fault::WaitAt(barrier)) => _ = barrier.wait(),
        Some(Fault::IgnoreRange) | None => {}
    }
    let content_headers = format!("ETag: \"{etag}\"\r\nContent-Range: bytes {offset}-{}/{size}\r\n", size - 1);
    write_head(status, &(commit_header + &content_headers), size - offset)?;
    stream.write_all(&body[offset..end])?;
    if matches!(fault, Some(Fault::Stall)) {
        std::thread::sleep(Duration::from_secs(60));
    }
    Ok(())
}
