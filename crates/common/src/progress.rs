//! Progress as `tracing` spans. Libraries record it, and the subscriber of the front decides how to display it.

use std::sync::atomic::{AtomicU64, Ordering};

use tracing::field::Empty;

/// The target of progress spans. Their fields are `label`, `total`, `position` and `detail`.
pub const PROGRESS_TARGET: &str = "progress";

/// The progress of one piece of work. It ends when the span is dropped.
pub struct ProgressSpan {
    span: tracing::Span,
    position: AtomicU64,
}

impl ProgressSpan {
    /// Starts work of `total` units, or of an unknown length.
    pub fn new(label: &'static str, total: Option<usize>) -> Self {
        let span =
            tracing::info_span!(target: PROGRESS_TARGET, "progress", label, total, position = Empty, detail = Empty);
        Self { span, position: AtomicU64::new(0) }
    }

    /// Adds `unit_count` finished units.
    pub fn advance_by(&self, unit_count: usize) {
        let previous = self.position.fetch_add(unit_count as u64, Ordering::Relaxed);
        self.span.record("position", previous + unit_count as u64);
    }

    /// Sets the text that is displayed beside the position.
    pub fn set_detail(&self, detail: impl std::fmt::Display) {
        self.span.record("detail", tracing::field::display(detail));
    }
}
