//! Downloads from a mock of the Hub.

use std::fs;
use std::path::Path;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use common::format_error_chain;
use tempfile::TempDir;

use super::mock::{Fault, MAIN_COMMIT, MockHub, PULL_REQUEST_COMMIT, get_content};
use super::{HubModelId, HubSettings, HubSnapshot};
use crate::error::HubError;
use crate::file_names::WEIGHTS_FILE;

struct Fixture {
    hub: MockHub,
    cache: TempDir,
    is_offline: bool,
}

impl Fixture {
    fn new() -> Self {
        Self { hub: MockHub::start(), cache: TempDir::new().unwrap(), is_offline: false }
    }

    fn open_snapshot(&self, name: &str) -> Result<HubSnapshot, HubError> {
        let settings = HubSettings {
            endpoint: self.hub.endpoint.clone(),
            cache_directory: self.cache.path().to_owned(),
            token: Some("secret".into()),
            is_offline: self.is_offline,
            metadata_timeout: Duration::from_secs(10),
            download_timeout: Duration::from_secs(2),
            retry_delay: Duration::from_millis(1),
        };
        HubSnapshot::open(HubModelId::parse(name).unwrap(), settings)
    }

    /// Downloads `file_name` under `faults`, and checks its content. Returns the GET requests.
    fn download_file(&self, file_name: &str, faults: impl IntoIterator<Item = Fault>) -> Result<Vec<String>, String> {
        let snapshot = self.open_snapshot("owner/model").unwrap();
        self.hub.take_requests();
        self.hub.state.lock().unwrap().faults = faults.into_iter().collect();
        let result = snapshot.download_files(&[file_name]);
        let expected = get_content(file_name).filter(|_| result.is_ok());
        assert_eq!(fs::read(snapshot.get_path().join(file_name)).ok(), expected);
        result.map_err(|error| format_error_chain(&error))?;
        Ok(self.hub.take_requests().into_iter().filter(|request| request.starts_with("get")).collect())
    }
}

#[test]
fn interrupted_download_resumes_at_its_offset() {
    let faults = [Fault::Disconnect, Fault::Status(503), Fault::Stall, Fault::Status(429)];
    let requests = Fixture::new().download_file(WEIGHTS_FILE, faults).unwrap();
    assert!(requests[1].contains("range: bytes=100-") && requests[4].contains("range: bytes=200-"), "{requests:?}");
    Fixture::new().download_file(WEIGHTS_FILE, [Fault::Disconnect, Fault::IgnoreRange]).unwrap();
}

#[test]
fn attempts_with_progress_do_not_exhaust_the_retries() {
    assert_eq!(Fixture::new().download_file(WEIGHTS_FILE, (0..15).map(|_| Fault::Disconnect)).unwrap().len(), 16);
}

#[test]
fn later_process_resumes_a_partial_file() {
    let fixture = Fixture::new();
    let error = fixture.download_file(WEIGHTS_FILE, [Fault::Disconnect, Fault::Status(403)]).unwrap_err();
    assert!(error.contains("403") && error.contains("HF_TOKEN"), "{error}");
    assert!(fixture.download_file(WEIGHTS_FILE, []).unwrap()[0].contains("range: bytes=100-"));
}

#[test]
fn corrupt_content_is_never_cached() {
    for file_name in [WEIGHTS_FILE, "tokenizer.json"] {
        let fixture = Fixture::new();
        let error = fixture.download_file(file_name, (0..20).map(|_| Fault::Corrupt)).unwrap_err();
        assert!(error.contains("checksum"), "{error}");
        assert_eq!(fixture.download_file(file_name, [Fault::Corrupt]).unwrap().len(), 2);
    }
}

#[test]
fn shards_download_concurrently() {
    let fixture = Fixture::new();
    let snapshot = fixture.open_snapshot("owner/model").unwrap();
    let barrier = Arc::new(Barrier::new(3));
    fixture.hub.state.lock().unwrap().faults = (0..3).map(|_| Fault::WaitAt(barrier.clone())).collect();
    fixture.hub.take_requests();
    snapshot.download_files(&["1.safetensors", "2.safetensors", "nested/3.safetensors"]).unwrap();
    assert_eq!(fixture.hub.take_requests().len(), 6, "a request timed out at the barrier");
    assert_eq!(fs::read(snapshot.get_path().join("nested/3.safetensors")).ok(), get_content("nested/3.safetensors"));
}

#[test]
fn clients_that_share_a_cache_download_each_file_once() {
    let fixture = Fixture::new();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| fixture.open_snapshot("owner/model").unwrap().download_files(&[WEIGHTS_FILE]).unwrap());
        }
    });
    assert_eq!(fixture.hub.take_requests().iter().filter(|request| request.starts_with("get")).count(), 2);
}

#[test]
fn token_is_not_sent_to_the_storage_server() {
    let fixture = Fixture::new();
    let storage = MockHub::start();
    fixture.hub.state.lock().unwrap().storage_endpoint = Some(storage.endpoint.clone());
    assert!(fixture.download_file(WEIGHTS_FILE, []).unwrap()[0].contains("bearer secret"));
    let requests = storage.take_requests();
    assert!(requests.len() == 1 && !requests[0].contains("secret"), "{requests:?}");
}

#[test]
fn revision_selects_the_commit() {
    let fixture = Fixture::new();
    assert_eq!(fixture.open_snapshot("owner/model@refs/pr/1").unwrap().commit, PULL_REQUEST_COMMIT);
    assert_eq!(fixture.open_snapshot("owner/model").unwrap().commit, MAIN_COMMIT);
    let error = format_error_chain(&fixture.open_snapshot("owner/model@v9").err().unwrap());
    assert!(error.contains("check the model id and the revision"), "{error}");
    for name in ["owner/model@", "owner/model@../x", "owner/model/extra", "model"] {
        assert!(HubModelId::parse(name).is_none(), "{name}");
    }
}

#[test]
fn cache_filled_by_commit_is_used_offline_unless_it_is_ambiguous() {
    let mut fixture = Fixture::new();
    let mut open_offline = |commit: &str| {
        fixture.is_offline = false;
        fixture.open_snapshot(&format!("owner/model@{commit}")).unwrap();
        fixture.is_offline = true;
        fixture.open_snapshot("owner/model").map(|snapshot| snapshot.commit)
    };
    assert_eq!(open_offline(PULL_REQUEST_COMMIT).unwrap(), PULL_REQUEST_COMMIT);
    assert!(matches!(open_offline(MAIN_COMMIT), Err(HubError::AmbiguousCommit { .. })));
}

#[test]
fn unavailable_hub_is_an_error_only_if_weights_are_missing() {
    let fixture = Fixture::new();
    let snapshot = fixture.open_snapshot("owner/model").unwrap();
    let set_down = |is_down| fixture.hub.state.lock().unwrap().is_down = is_down;
    set_down(true);
    assert!(snapshot.download_optional_file("generation_config.json").is_err());
    set_down(false);
    fixture.download_file(WEIGHTS_FILE, []).unwrap();
    set_down(true);
    snapshot.download_optional_file("generation_config.json").unwrap();
    snapshot.download_optional_file("chat_template.jinja").unwrap();
    assert_eq!(fixture.hub.take_requests().len(), 1);
}

#[test]
fn listing_of_snapshot_download_replaces_requests() {
    let mut fixture = Fixture::new();
    fixture.download_file(WEIGHTS_FILE, []).unwrap();
    let directory = fixture.cache.path().join("models--owner--model/trees");
    fs::create_dir(&directory).unwrap();
    let listing = r#"{"format_version": 1, "files": {"tokenizer.json": {}}}"#;
    fs::write(directory.join(format!("{MAIN_COMMIT}.json")), listing).unwrap();
    fixture.open_snapshot("owner/model").unwrap().download_optional_file("generation_config.json").unwrap();
    assert!(fixture.hub.take_requests().is_empty());
    fixture.is_offline = true;
    let result = fixture.open_snapshot("owner/model").unwrap().download_optional_file("tokenizer.json");
    assert!(matches!(result, Err(HubError::NotCached { .. })));
}

#[test]
fn variables_are_read_as_in_huggingface_hub() {
    let read_settings = |disables_token: &str| {
        let variables = [
            ("HOME", "/home/user"),
            ("HF_HOME", "~/$TEAM"),
            ("TEAM", "ml"),
            ("HF_TOKEN", "secret\n"),
            ("HF_HUB_DISABLE_IMPLICIT_TOKEN", disables_token),
        ];
        HubSettings::from_variables(|name| variables.iter().find(|entry| entry.0 == name).map(|entry| entry.1.into()))
    };
    assert_eq!(read_settings("0").cache_directory, Path::new("/home/user/ml/hub"));
    assert_eq!(read_settings("0").token.as_deref(), Some("secret"));
    assert_eq!(read_settings("True").token, None);
}
