//! Digests that detect changed inputs.

use serde::Serialize;
use xxhash_rust::xxh3::Xxh3;

/// A 128-bit XXH3 hash. It detects accidental changes and is not cryptographic. Checkpoints store its digests.
#[derive(Default)]
pub struct ContentHasher(Xxh3);

impl ContentHasher {
    /// Hashes the compact JSON serialization of `value`.
    pub fn add_json(&mut self, value: &impl Serialize) {
        self.add_bytes(&serde_json::to_vec(value).expect("the hashed value is serializable as JSON"));
    }

    /// Hashes `bytes`.
    pub fn add_bytes(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    /// Returns the digest as 32 hexadecimal digits.
    pub fn finish_hex(self) -> String {
        format!("{:032x}", self.0.digest128())
    }
}
