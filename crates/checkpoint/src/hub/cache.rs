//! The layout of one model in the cache of `huggingface_hub`.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use common::{FileError, read_json, read_text_with_limit};
use serde_json::Value;
use tracing::info;

use super::model_id::is_commit;

/// Other users of a shared cache must be able to open a lock file for writing.
const LOCK_FILE_MODE: u32 = 0o664;

pub(super) struct ModelCache {
    directory: PathBuf,
    lock_directory: PathBuf,
}

impl ModelCache {
    pub fn new(cache_directory: &Path, repository_id: &str) -> Self {
        let name = format!("models--{}", repository_id.replace('/', "--"));
        Self { directory: cache_directory.join(&name), lock_directory: cache_directory.join(".locks").join(name) }
    }

    pub fn get_snapshot_path(&self, commit: &str) -> PathBuf {
        self.directory.join("snapshots").join(commit)
    }

    pub fn get_blob_path(&self, etag: &str) -> PathBuf {
        self.directory.join("blobs").join(etag)
    }

    /// Lists the commits whose snapshot has `file_name`.
    pub fn list_commits(&self, file_name: &str) -> Vec<String> {
        let entries = fs::read_dir(self.directory.join("snapshots")).into_iter().flatten().flatten();
        let names = entries.filter(|entry| entry.path().join(file_name).exists()).map(|entry| entry.file_name());
        let mut commits =
            Vec::from_iter(names.filter_map(|name| name.into_string().ok()).filter(|name| is_commit(name)));
        commits.sort();
        commits
    }

    /// Returns the commit that the branch or tag `revision` had when it was cached.
    pub fn read_reference(&self, revision: &str) -> Option<String> {
        let text = read_text_with_limit(&self.directory.join("refs").join(revision), 1).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    pub fn write_reference(&self, revision: &str, commit: &str) -> Result<(), FileError> {
        // Concurrent processes may write the same reference, so each needs a temporary file with a unique name.
        create_in_directory(&self.directory.join("refs").join(revision), |path| {
            let mut builder = tempfile::Builder::new();
            let file = builder.permissions(Permissions::from_mode(0o666)).tempfile_in(&self.directory)?;
            fs::write(file.path(), commit)?;
            Ok(file.persist(path).map(drop)?)
        })
    }

    /// Returns whether `commit` has `file_name`, if a marker or the listing of `snapshot_download` records that.
    pub fn read_file_existence(&self, commit: &str, file_name: &str) -> Option<bool> {
        if self.get_missing_marker_path(commit, file_name).exists() {
            return Some(false);
        }
        let tree: Value = read_json(&self.directory.join(format!("trees/{commit}.json"))).ok()?;
        Some(tree["files"].as_object().filter(|_| tree["format_version"] == 1)?.contains_key(file_name))
    }

    /// Records that `commit` has no `file_name`. In a read-only cache, the next process asks the Hub again.
    pub fn mark_file_as_missing(&self, commit: &str, file_name: &str) {
        _ = create_in_directory(&self.get_missing_marker_path(commit, file_name), |path| fs::write(path, ""));
    }

    /// Waits for the exclusive lock of the blob `etag`, which is held until the result is dropped.
    pub fn lock_blob(&self, etag: &str, file_name: &str) -> Result<File, FileError> {
        create_in_directory(&self.lock_directory.join(format!("{etag}.lock")), |path| {
            loop {
                let file = File::options().create(true).append(true).open(path)?;
                _ = file.set_permissions(Permissions::from_mode(LOCK_FILE_MODE));
                match file.try_lock() {
                    Err(TryLockError::WouldBlock) => {
                        info!("waiting for another process to download {file_name}");
                        file.lock()?;
                    }
                    // Lustre may be mounted without locks. Concurrent downloads write equal bytes at equal offsets.
                    Err(TryLockError::Error(error)) if error.kind() == ErrorKind::Unsupported => {}
                    result => result?,
                }
                // Python's `filelock` may unlink the file when it releases the lock.
                let inode = file.metadata()?.ino();
                if fs::metadata(path).is_ok_and(|metadata| metadata.ino() == inode) {
                    return Ok(file);
                }
            }
        })
    }

    /// Makes the blob `etag` appear as `file_name` in the snapshot of `commit`.
    pub fn link_blob(&self, etag: &str, commit: &str, file_name: &str) -> Result<(), FileError> {
        let target = format!("{}blobs/{etag}", "../".repeat(Path::new(file_name).components().count() + 1));
        create_in_directory(&self.get_snapshot_path(commit).join(file_name), |path| {
            if path.is_symlink() && !path.exists() {
                fs::remove_file(path)?;
            }
            match symlink(target, path) {
                Err(_) if path.exists() => Ok(()),
                // Like `huggingface_hub`, move the blob on a file system without symbolic links.
                Err(_) => fs::rename(self.get_blob_path(etag), path),
                Ok(()) => Ok(()),
            }
        })
    }

    fn get_missing_marker_path(&self, commit: &str, file_name: &str) -> PathBuf {
        self.directory.join(".no_exist").join(commit).join(file_name)
    }
}

/// Creates the parent directory of `path`, and calls `create_file`.
pub(super) fn create_in_directory<T>(
    path: &Path,
    create_file: impl FnOnce(&Path) -> io::Result<T>,
) -> Result<T, FileError> {
    let directory = path.parent().expect("a cached file is in a directory");
    fs::create_dir_all(directory).and_then(|()| create_file(path)).map_err(|error| FileError::from_io(path, error))
}
