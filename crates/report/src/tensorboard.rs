//! Writes TensorBoard event files: protocol buffers in TFRecord framing (a length and two checksums).

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use common::FileError;
use prost::Message;

use crate::error::Result;
use crate::metrics::{iter_scalars, read_metrics};
use crate::run::list_directory;

const DIRECTORY_NAME: &str = "tensorboard";
/// A file name has its creation time between the prefix and the suffix. TensorBoard reads files in name order.
const FILE_NAME_PREFIX: &str = "events.out.tfevents.";
const FILE_NAME_SUFFIX: &str = ".halfbyte";
const SESSION_STATUS_START: i32 = 1;

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    /// The field is optional, because otherwise a 0 would be omitted and the value would have no type.
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct EventFile {
    timestamp: u64,
    path: PathBuf,
}

/// Mirrors the scalars of `RUN/metrics.jsonl` in `RUN/tensorboard/`.
pub struct TensorBoardWriter {
    path: PathBuf,
    file: File,
}

impl TensorBoardWriter {
    /// Replaces the run's event file with one that has exactly the current content of `metrics.jsonl`. That file must
    /// exist, and must no longer contain the steps that will be run again.
    pub fn from_run_directory(run_directory: &Path) -> Result<Self> {
        let directory = run_directory.join(DIRECTORY_NAME);
        let previous_files = fs::create_dir_all(&directory)
            .and_then(|()| list_event_files(&directory))
            .map_err(|error| FileError::from_io(&directory, error))?;
        let mut wall_times_by_step = HashMap::new();
        for EventFile { path, .. } in &previous_files {
            let bytes = fs::read(path).map_err(|error| FileError::from_io(path, error))?;
            wall_times_by_step.extend(decode_records(&bytes).map(|event| (event.step, event.wall_time)));
        }

        let file_version = Some("brain.Event:2".into());
        let mut bytes = encode_record(&Event { wall_time: get_wall_time(), file_version, ..Event::default() });
        // This event makes a running TensorBoard discard the data of the previous files.
        let session_log = Some(SessionLog { status: SESSION_STATUS_START });
        bytes.extend(encode_record(&Event { wall_time: get_wall_time(), session_log, ..Event::default() }));
        for (&step, values) in &read_metrics(run_directory)? {
            let wall_time = wall_times_by_step.get(&(step as i64)).copied().unwrap_or_else(get_wall_time);
            bytes.extend(encode_record(&create_scalar_event(step, wall_time, iter_scalars(values))));
        }

        let timestamp = previous_files.iter().map(|file| file.timestamp + 1).fold(get_wall_time() as u64, u64::max);
        let path = directory.join(format!("{FILE_NAME_PREFIX}{timestamp}{FILE_NAME_SUFFIX}"));
        let file =
            replace_event_files(&previous_files, &path, &bytes).map_err(|error| FileError::from_io(&path, error))?;
        Ok(Self { path, file })
    }

    /// Appends the finite `scalars` of `step`. The write is unbuffered, so TensorBoard can read them immediately.
    pub fn log_scalars<'a>(&self, step: usize, scalars: impl IntoIterator<Item = (&'a str, f64)>) -> Result<()> {
        let finite_scalars = scalars.into_iter().filter(|(_, value)| value.is_finite());
        let bytes = encode_record(&create_scalar_event(step as u64, get_wall_time(), finite_scalars));
        Ok((&self.file).write_all(&bytes).map_err(|error| FileError::from_io(&self.path, error))?)
    }
}

/// Lists the event files that halfbyte wrote to `directory`, oldest first.
fn list_event_files(directory: &Path) -> io::Result<Vec<EventFile>> {
    let to_event_file = |path: PathBuf| {
        let timestamp = path.file_name()?.to_str()?.strip_prefix(FILE_NAME_PREFIX)?.strip_suffix(FILE_NAME_SUFFIX)?;
        Some(EventFile { timestamp: timestamp.parse().ok()?, path })
    };
    let mut files = Vec::from_iter(list_directory(directory)?.into_iter().filter_map(to_event_file));
    files.sort();
    Ok(files)
}

fn replace_event_files(previous_files: &[EventFile], path: &Path, content: &[u8]) -> io::Result<File> {
    let mut file = File::create_new(path)?;
    file.write_all(content)?;
    // The files are truncated and not deleted, because TensorBoard's Python reader never advances past a deleted file.
    previous_files.iter().try_for_each(|previous_file| fs::write(&previous_file.path, ""))?;
    Ok(file)
}

/// Returns the seconds since the Unix epoch.
fn get_wall_time() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

fn create_scalar_event<'a>(step: u64, wall_time: f64, scalars: impl Iterator<Item = (&'a str, f64)>) -> Event {
    let values = scalars.map(|(tag, value)| Scalar { tag: tag.into(), simple_value: Some(value as f32) }).collect();
    Event { wall_time, step: step as i64, summary: Some(Summary { values }), ..Event::default() }
}

fn compute_masked_crc(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

fn encode_record(event: &Event) -> Vec<u8> {
    let payload = event.encode_to_vec();
    let length = (payload.len() as u64).to_le_bytes();
    [&length[..], &compute_masked_crc(&length), &payload, &compute_masked_crc(&payload)].concat()
}

/// Decodes the events that precede the first corrupt record.
fn decode_records(mut bytes: &[u8]) -> impl Iterator<Item = Event> {
    std::iter::from_fn(move || {
        let (length, remainder) = bytes.split_first_chunk()?;
        let (payload, remainder) = remainder.get(4..)?.split_at_checked(u64::from_le_bytes(*length) as usize)?;
        bytes = remainder.strip_prefix(&compute_masked_crc(payload))?;
        Event::decode(payload).ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metrics::METRICS_FILE_NAME;

    #[derive(Debug, PartialEq)]
    struct LoggedScalar {
        step: i64,
        value: f32,
        wall_time: f64,
    }

    fn read_logged_scalars(run_directory: &Path) -> Vec<LoggedScalar> {
        let files = list_event_files(&run_directory.join(DIRECTORY_NAME)).unwrap();
        let bytes = Vec::from_iter(files.iter().flat_map(|file| fs::read(&file.path).unwrap()));
        let to_scalar = |event: Event| {
            let value = event.summary?.values[0].simple_value?;
            Some(LoggedScalar { step: event.step, value, wall_time: event.wall_time })
        };
        decode_records(&bytes).filter_map(to_scalar).collect()
    }

    #[test]
    fn reopening_preserves_wall_times_of_retained_steps_and_drops_other_steps() {
        let temporary_directory = tempfile::tempdir().unwrap();
        let run_directory = temporary_directory.path();
        let metrics_path = run_directory.join(METRICS_FILE_NAME);
        fs::write(&metrics_path, "").unwrap();
        let writer = TensorBoardWriter::from_run_directory(run_directory).unwrap();
        (1..=3).for_each(|step| writer.log_scalars(step, [("a", step as f64 - 1.0)]).unwrap());
        let truncated_record = [200, 0, 0, 0, 0, 0, 0, 0, 1, 2, 3, 4, 5];
        (&writer.file).write_all(&truncated_record).unwrap();
        let scalars_before = read_logged_scalars(run_directory);

        fs::write(&metrics_path, "{\"step\": 1, \"a\": 0}\n{\"step\": 2, \"a\": 1}\n").unwrap();
        TensorBoardWriter::from_run_directory(run_directory).unwrap().log_scalars(3, [("a", 7.0)]).unwrap();
        let scalars_after = read_logged_scalars(run_directory);
        assert_eq!(scalars_after.len(), 3);
        assert_eq!(scalars_after[..2], scalars_before[..2]);
        assert_eq!(scalars_after[2].value, 7.0);
    }
}
