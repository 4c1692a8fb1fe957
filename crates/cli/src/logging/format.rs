//! The format of a log line: `2027-01-08 12:00:00  INFO [rank 1] message key=value`.

use std::cell::Cell;
use std::fmt;
use std::sync::Mutex;

use tracing::{Event, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

static PROCESS_RANK: Mutex<Option<usize>> = Mutex::new(None);

thread_local! {
    static THREAD_RANK: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Sets the rank that log lines show. `None` omits it, for a job with one rank.
pub fn set_process_rank(rank: Option<usize>) {
    *PROCESS_RANK.lock().expect("no thread panics while it holds the lock") = rank;
}

/// Overrides the rank for the current thread, for ranks that are threads of one process.
pub fn set_thread_rank(rank: usize) {
    THREAD_RANK.set(Some(rank));
}

pub(super) fn get_current_rank() -> Option<usize> {
    THREAD_RANK.get().or(*PROCESS_RANK.lock().expect("no thread panics while it holds the lock"))
}

pub(super) struct LogFormat;

impl<S, F> FormatEvent<S, F> for LogFormat
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    F: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, context: &FmtContext<S, F>, mut writer: Writer, event: &Event) -> fmt::Result {
        let timestamp = jiff::ZonedDateTime::now().strftime("%Y-%m-%d %H:%M:%S");
        write!(writer, "{timestamp} {:>5} ", event.metadata().level())?;
        if let Some(rank) = get_current_rank() {
            write!(writer, "[rank {rank}] ")?;
        }
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}
