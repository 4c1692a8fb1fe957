//! Digests of the content of files.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use common::{ContentHasher, FileError};
use rayon::prelude::*;
use xxhash_rust::xxh3::xxh3_128;

/// Files are hashed in parallel, in chunks of this size. Stored digests depend on it.
const HASH_CHUNK_BYTES: u64 = 1 << 20;

/// Returns the paths of the entries of `directory`, sorted.
pub fn list_entries(directory: &Path) -> Result<Vec<PathBuf>, FileError> {
    let mut paths: Vec<PathBuf> = fs::read_dir(directory)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
        .map_err(|error| FileError::from_io(directory, error))?;
    paths.sort();
    Ok(paths)
}

/// Adds the content of each of `paths` to `hasher`, and returns the digest.
pub fn hash_files(mut hasher: ContentHasher, paths: &[impl AsRef<Path>]) -> Result<String, FileError> {
    for path in paths.iter().map(AsRef::as_ref) {
        for chunk_hash in hash_file_chunks(path).map_err(|error| FileError::from_io(path, error))? {
            hasher.add_bytes(&chunk_hash.to_le_bytes());
        }
    }
    Ok(hasher.finish_hex())
}

fn hash_file_chunks(path: &Path) -> io::Result<Vec<u128>> {
    let file = File::open(path)?;
    let file_size = file.metadata()?.len();
    let hash_chunk = |buffer: &mut Vec<u8>, chunk_index: u64| {
        let offset = chunk_index * HASH_CHUNK_BYTES;
        buffer.resize((file_size - offset).min(HASH_CHUNK_BYTES) as usize, 0);
        file.read_exact_at(buffer, offset).map(|()| xxh3_128(buffer))
    };
    (0..file_size.div_ceil(HASH_CHUNK_BYTES)).into_par_iter().map_init(Vec::new, hash_chunk).collect()
}
