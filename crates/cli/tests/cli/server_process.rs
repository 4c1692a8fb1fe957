//! A `halfbyte serve` process on the loopback address, and an HTTP client for it.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use reqwest::blocking::multipart::Form;
use reqwest::blocking::{Client, RequestBuilder};
use serde_json::Value;

use crate::assertions::assert_contains;
use crate::project::Project;

/// Dropping the value kills the process.
pub struct ServerProcess {
    pub process: Child,
    pub url: String,
    client: Client,
}

impl ServerProcess {
    /// Starts `serve` with `arguments`, on a free port unless they specify one.
    pub fn start(project: &Project, arguments: &str) -> Self {
        let port_option = if arguments.contains("--port") { "" } else { " --port 0" };
        Self::from_command(&mut project.create_command(&format!("serve {arguments}{port_option}")))
    }

    /// Spawns `command`, and waits until it prints its URL.
    pub fn from_command(command: &mut Command) -> Self {
        let mut process = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut url = String::new();
        BufReader::new(process.stdout.take().unwrap()).read_line(&mut url).unwrap();
        assert!(url.starts_with("http://127.0.0.1:"), "{url}");
        Self { process, url: url.trim().into(), client: Client::builder().no_proxy().timeout(None).build().unwrap() }
    }

    pub fn get_port(&self) -> u16 {
        self.url.rsplit(':').next().unwrap().parse().unwrap()
    }

    pub fn create_get(&self, path: &str) -> RequestBuilder {
        self.client.get(format!("{}{path}", self.url))
    }

    pub fn create_post(&self, path: &str) -> RequestBuilder {
        self.client.post(format!("{}{path}", self.url))
    }

    /// Creates a multipart request with every file of `directory`.
    pub fn create_upload(&self, path: &str, directory: PathBuf) -> RequestBuilder {
        let files = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
        self.create_post(path).multipart(files.fold(Form::new(), |form, file| form.file("file", file).unwrap()))
    }

    /// Sends a request to `/generate`, and returns the connection without reading the response.
    pub fn open_generation(&self, body: Value) -> TcpStream {
        let mut connection = TcpStream::connect(("127.0.0.1", self.get_port())).unwrap();
        let body = body.to_string();
        let length = body.len();
        write!(connection, "POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n{body}")
            .unwrap();
        connection
    }

    #[track_caller]
    pub fn post_json(&self, path: &str, body: Value) -> Value {
        send_successfully(self.create_post(path).json(&body))
    }

    #[track_caller]
    pub fn assert_rejected(&self, path: &str, body: Value, expected_status: u16, expected_message: &str) {
        assert_api_error(self.create_post(path).json(&body), expected_status, expected_message);
    }

    pub fn get_model_info(&self) -> Value {
        send_successfully(self.create_get("/model_info"))
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

#[track_caller]
fn send_request(request: RequestBuilder, expected_status: u16) -> Value {
    let response = request.send().unwrap();
    let status = response.status().as_u16();
    let body: Value = response.json().unwrap();
    assert_eq!(status, expected_status, "{body}");
    body
}

/// Sends a request that must get the status 200, and returns the body of the response.
#[track_caller]
pub fn send_successfully(request: RequestBuilder) -> Value {
    send_request(request, 200)
}

#[track_caller]
pub fn assert_api_error(request: RequestBuilder, expected_status: u16, expected_message: &str) {
    assert_contains(send_request(request, expected_status)["error"]["message"].as_str().unwrap(), expected_message);
}
