//! Standard error, which log lines and progress bars share.

use std::io::{self, Write};
use std::sync::LazyLock;

use common::sanitize_message;
use indicatif::MultiProgress;

/// All visible progress bars. They are drawn only if standard error is a terminal.
pub(super) static PROGRESS_BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Clears the progress bars while `write` writes to the terminal, and then redraws them. `write` must not log.
pub fn suspend_progress_bars<T>(write: impl FnOnce() -> T) -> T {
    PROGRESS_BARS.suspend(write)
}

/// Writes `line` to standard error, without a timestamp and regardless of the log level.
pub fn print_to_stderr(line: &str) {
    write_escaped(&format!("{line}\n"));
}

/// Unlike `eprint!`, this ignores errors, so that a closed pipe or a full disk does not end a run before it has saved.
fn write_escaped(text: &str) {
    let escaped = sanitize_message(text);
    let _ = suspend_progress_bars(|| io::stderr().write_all(escaped.as_bytes()));
}

/// The destination of formatted log events. The formatting layer passes each event in a single write.
pub(super) struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        write_escaped(&String::from_utf8_lossy(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
