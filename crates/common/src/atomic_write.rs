//! Writing files and directories so that a crash leaves the old content or the new one.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use serde::Serialize;

use crate::file::FileError;

/// The extension of a file or directory that is being written. The name is fixed, so that the next write removes what
/// a killed process left behind.
const TEMPORARY_EXTENSION: &str = "draft";

/// Writes `value` as indented JSON, atomically.
pub fn write_json(path: &Path, value: &impl Serialize) -> Result<(), FileError> {
    write_atomically(path, |temporary_path| fs::write(temporary_path, serde_json::to_string_pretty(value)? + "\n"))
}

/// Calls `write` with a temporary path, and then renames that file to `path`.
pub fn write_atomically(path: &Path, write: impl FnOnce(&Path) -> io::Result<()>) -> Result<(), FileError> {
    let temporary_path = path.with_added_extension(TEMPORARY_EXTENSION);
    write(&temporary_path).and_then(|()| rename_durably(&temporary_path, path)).map_err(|error| {
        // The first error is the one to report.
        let _ = fs::remove_file(&temporary_path);
        FileError::from_io(path, error)
    })
}

/// Calls `write` with an empty temporary directory, and then moves that to `path`.
///
/// If `path` exists, the written files replace those of the same name one by one, and its other files are kept.
pub fn replace_directory<T, E: From<FileError>>(
    path: &Path,
    write: impl FnOnce(&Path) -> Result<T, E>,
) -> Result<T, E> {
    let temporary_path = path.with_added_extension(TEMPORARY_EXTENSION);
    let write_and_move = || -> Result<T, E> {
        create_empty_directory(&temporary_path).map_err(|error| FileError::from_io(&temporary_path, error))?;
        let result = write(&temporary_path)?;
        move_directory(&temporary_path, path).map_err(|error| FileError::from_io(path, error))?;
        Ok(result)
    };
    // The first error is the one to report.
    write_and_move().inspect_err(|_| _ = fs::remove_dir_all(&temporary_path))
}

fn create_empty_directory(path: &Path) -> io::Result<()> {
    if path.exists() {
        fs::remove_dir_all(path)?;
    }
    fs::create_dir_all(path)
}

fn move_directory(source: &Path, destination: &Path) -> io::Result<()> {
    if !destination.exists() {
        return rename_durably(source, destination);
    }
    for entry in fs::read_dir(source)? {
        let entry = entry?;
        rename_durably(&entry.path(), &destination.join(entry.file_name()))?;
    }
    fs::remove_dir(source)
}

/// Flushes the file or directory `source`, renames it, and flushes the parent directory of `destination`.
pub fn rename_durably(source: &Path, destination: &Path) -> io::Result<()> {
    File::open(source)?.sync_all()?;
    fs::rename(source, destination)?;
    let destination = std::path::absolute(destination)?;
    File::open(destination.parent().expect("a renamed path has a parent directory"))?.sync_all()
}

#[test]
fn replace_directory_keeps_old_content_on_failure_and_unrelated_files_on_success() {
    let root = tempfile::tempdir().unwrap();
    let path = root.path().join("adapter");
    let write_weights = |version: u32, directory: &Path| write_json(&directory.join("weights"), &version);
    replace_directory(&path, |directory| write_weights(1, directory)).unwrap();
    fs::write(path.join("README.md"), "notes").unwrap();

    let write_then_fail = |directory: &Path| {
        write_weights(2, directory)?;
        write_weights(2, &directory.join("missing"))
    };
    replace_directory(&path, write_then_fail).unwrap_err();
    assert_eq!(fs::read_to_string(path.join("weights")).unwrap(), "1\n");
    assert_eq!(fs::read_dir(root.path()).unwrap().count(), 1);

    replace_directory(&path, |directory| write_weights(3, directory)).unwrap();
    assert_eq!(fs::read_to_string(path.join("weights")).unwrap(), "3\n");
    assert_eq!(fs::read_to_string(path.join("README.md")).unwrap(), "notes");
    assert_eq!(fs::read_dir(root.path()).unwrap().count(), 1);
}
