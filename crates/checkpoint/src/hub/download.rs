//! Downloading one blob: resuming a partial file, and verifying it before it gets its final name.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

use common::{FileError, ProgressSpan, rename_durably};
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::cache::create_in_directory;
use super::client::{HubClient, RemoteFile};
use super::model_id::is_hexadecimal;
use crate::error::TransferError;

pub(super) const BYTES_PER_MEGABYTE: u64 = 1_000_000;
const BUFFER_BYTES: usize = 1 << 20;

/// Writes `file` to `blob_path`. The caller holds the lock of that blob.
pub(super) fn download_blob(
    client: &HubClient,
    file: &RemoteFile,
    blob_path: &Path,
    progress: &ProgressSpan,
) -> Result<(), TransferError> {
    let partial_path = blob_path.with_added_extension("incomplete");
    let mut download = BlobDownload { client, file, partial_path: &partial_path, progress, max_offset: 0 };
    loop {
        let previous_offset = download.max_offset;
        match client.retry_request(&file.name, || download.fetch_remainder()) {
            // The retry limit applies to attempts without progress, so a large file survives any number of disconnects.
            Err(error) if error.is_retryable() && download.max_offset > previous_offset => {}
            result => break result?,
        }
    }
    match rename_durably(&partial_path, blob_path) {
        // On a file system without locks, another process may have finished first.
        Err(error) if !blob_path.exists() => Err(FileError::from_io(blob_path, error).into()),
        _ => Ok(()),
    }
}

struct BlobDownload<'a> {
    client: &'a HubClient<'a>,
    file: &'a RemoteFile,
    partial_path: &'a Path,
    progress: &'a ProgressSpan,
    /// The greatest length that the partial file has had.
    max_offset: u64,
}

impl BlobDownload<'_> {
    /// Completes the partial file. It is removed if its content is wrong.
    fn fetch_remainder(&mut self) -> Result<(), TransferError> {
        let path = self.partial_path;
        let wrap_io_error = |error| FileError::from_io(path, error);
        let stored_count = fs::metadata(path).map_or(0, |metadata| metadata.len());
        let resume_offset = if self.file.byte_count > Some(stored_count) { stored_count } else { 0 };
        let (mut body, mut offset) = self.client.fetch_content(self.file, resume_offset)?;
        let open_file = |path: &Path| File::options().read(true).write(true).create(true).truncate(false).open(path);
        let mut partial_file = create_in_directory(path, open_file)?;
        let mut checksum = Checksum::new(self.file);
        io::copy(&mut (&partial_file).take(offset), &mut checksum).map_err(wrap_io_error)?;
        partial_file.seek(SeekFrom::Start(offset)).map_err(wrap_io_error)?;

        let mut buffer = vec![0; BUFFER_BYTES];
        while offset <= self.file.byte_count.unwrap_or(u64::MAX) {
            let read_count = body.read(&mut buffer).map_err(TransferError::Interrupted)?;
            if read_count == 0 {
                break;
            }
            let bytes = &buffer[..read_count];
            partial_file.write_all(bytes).and_then(|()| checksum.write_all(bytes)).map_err(wrap_io_error)?;
            offset += read_count as u64;
            self.record_progress(offset);
        }
        let size_error = self.file.byte_count.filter(|&expected| expected != offset);
        let error = match size_error {
            Some(expected) => TransferError::SizeMismatch { expected, actual: offset },
            None if checksum.matches_etag(&self.file.etag) => {
                return Ok(partial_file
                    .set_len(offset)
                    .and_then(|()| partial_file.sync_all())
                    .map_err(wrap_io_error)?);
            }
            None => TransferError::ChecksumMismatch,
        };
        // A body that ends early may be an error page. Only a checksum can show that later, so it is kept only with one.
        if self.file.byte_count <= Some(offset) || matches!(checksum, Checksum::Unknown) {
            fs::remove_file(path).map_err(wrap_io_error)?;
        }
        Err(error)
    }

    fn record_progress(&mut self, offset: u64) {
        let previous_megabytes = self.max_offset / BYTES_PER_MEGABYTE;
        self.max_offset = self.max_offset.max(offset);
        if let megabytes @ 1.. = self.max_offset / BYTES_PER_MEGABYTE - previous_megabytes {
            self.progress.advance_by(megabytes as usize);
        }
    }
}

/// The hash function that a file's ETag implies.
enum Checksum {
    /// The object id of a large file.
    Sha256(Sha256),
    /// The object id of a file that Git stores.
    GitBlob(Sha1),
    /// A mirror's own ETag. Only the size is verified.
    Unknown,
}

impl Checksum {
    fn new(file: &RemoteFile) -> Self {
        match (is_hexadecimal(&file.etag), file.etag.len(), file.byte_count) {
            (true, 64, _) => Self::Sha256(Sha256::new()),
            (true, 40, Some(byte_count)) => Self::GitBlob(Sha1::new_with_prefix(format!("blob {byte_count}\0"))),
            _ => Self::Unknown,
        }
    }

    fn matches_etag(&self, etag: &str) -> bool {
        let digest = match self {
            Self::Sha256(hasher) => hasher.clone().finalize().to_vec(),
            Self::GitBlob(hasher) => hasher.clone().finalize().to_vec(),
            Self::Unknown => return true,
        };
        String::from_iter(digest.iter().map(|byte| format!("{byte:02x}"))).eq_ignore_ascii_case(etag)
    }
}

impl Write for Checksum {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Sha256(hasher) => hasher.update(bytes),
            Self::GitBlob(hasher) => hasher.update(bytes),
            Self::Unknown => {}
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
