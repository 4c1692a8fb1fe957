//! The `halfbyte` command, run as users run it, on tiny models.

mod format_v1;
mod project;
mod recorded_hashes;
