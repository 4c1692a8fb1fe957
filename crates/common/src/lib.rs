//! Utilities that every crate may use: keyed random numbers, cancellation, error kinds, progress and file access.

mod atomic_write;
mod cancellation;
mod content_hasher;
mod error;
mod file;
mod format;
mod host_memory;
mod prefix;
mod progress;
mod rng;
mod runtime;
mod secrets;
mod versioned_json;

pub use atomic_write::{rename_durably, replace_directory, write_atomically, write_json};
pub use cancellation::{CancellationToken, Cancelled, ensure_not_cancelled};
pub use content_hasher::ContentHasher;
pub use error::{BoxError, ErrorKind, HasErrorKind, format_error_chain};
pub use file::{FileError, JsonError, parse_json, read_json, read_text, read_text_with_limit};
pub use format::{escape_control_characters, format_bytes};
pub use host_memory::{MemoryQueryError, get_available_host_bytes};
pub use prefix::common_prefix_length;
pub use progress::{PROGRESS_TARGET, ProgressSpan};
pub use rng::RngKey;
pub use runtime::{get_runtime, raise_open_file_limit};
pub use secrets::{register_secret, sanitize_message};
pub use versioned_json::{FORMAT_VERSION, read_versioned_json, write_versioned_json};
