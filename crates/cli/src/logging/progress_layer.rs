//! Draws each [`common::ProgressSpan`] as a progress bar, which disappears when the span closes.

use std::fmt::Debug;

use common::escape_control_characters;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use tracing::Subscriber;
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::LookupSpan;

use super::format::get_current_rank;
use super::stderr::PROGRESS_BARS;

const BAR_TEMPLATE: &str = "{prefix} {wide_bar} {pos}/{len} {msg} {eta}";
/// The template for work whose total is unknown.
const COUNTER_TEMPLATE: &str = "{pos} {prefix} {msg}";

/// The layer must be filtered to [`common::PROGRESS_TARGET`].
pub(super) struct ProgressLayer;

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for ProgressLayer {
    fn on_new_span(&self, attributes: &Attributes, id: &Id, context: Context<S>) {
        // The ranks on one node share a terminal, so only the driver draws.
        let Some(span) = context.span(id).filter(|_| get_current_rank().is_none_or(|rank| rank == 0)) else { return };
        let bar = ProgressBar::with_draw_target(None, ProgressDrawTarget::hidden());
        attributes.record(&mut BarUpdater(&bar));
        let template = if bar.length().is_some() { BAR_TEMPLATE } else { COUNTER_TEMPLATE };
        bar.set_style(ProgressStyle::with_template(template).expect("the template is valid"));
        let bar = PROGRESS_BARS.add(bar);
        bar.tick();
        span.extensions_mut().insert(bar);
    }

    fn on_record(&self, id: &Id, values: &Record, context: Context<S>) {
        if let Some(bar) = get_progress_bar(id, &context) {
            values.record(&mut BarUpdater(&bar));
        }
    }

    fn on_close(&self, id: Id, context: Context<S>) {
        if let Some(bar) = get_progress_bar(&id, &context) {
            bar.finish_and_clear();
            PROGRESS_BARS.remove(&bar);
        }
    }
}

fn get_progress_bar<S: Subscriber + for<'a> LookupSpan<'a>>(id: &Id, context: &Context<S>) -> Option<ProgressBar> {
    context.span(id)?.extensions().get::<ProgressBar>().cloned()
}

/// Copies the fields of a progress span to its bar.
struct BarUpdater<'a>(&'a ProgressBar);

impl Visit for BarUpdater<'_> {
    fn record_u64(&mut self, field: &Field, value: u64) {
        match field.name() {
            "total" => self.0.set_length(value),
            // Threads may record their positions out of order.
            "position" => self.0.set_position(value.max(self.0.position())),
            _ => {}
        }
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "label" => self.0.set_prefix(value.to_owned()),
            "detail" => self.0.set_message(escape_control_characters(value)),
            _ => {}
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}

#[test]
fn progress_span_updates_its_bar() {
    use tracing_subscriber::layer::SubscriberExt;

    /// Captures the bar of the latest span.
    struct BarCapture(std::sync::mpsc::Sender<ProgressBar>);

    impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for BarCapture {
        fn on_new_span(&self, _: &Attributes, id: &Id, context: Context<S>) {
            self.0.send(get_progress_bar(id, &context).unwrap()).unwrap();
        }
    }

    let (sender, receiver) = std::sync::mpsc::channel();
    let _guard =
        tracing::subscriber::set_default(tracing_subscriber::registry().with(ProgressLayer).with(BarCapture(sender)));
    let span = common::ProgressSpan::new("loading", Some(10));
    let bar = receiver.recv().unwrap();
    span.advance_by(3);
    span.advance_by(4);
    span.set_detail("shard\u{1b}[2J");
    assert_eq!(bar.prefix(), "loading");
    assert_eq!(bar.length(), Some(10));
    assert_eq!(bar.position(), 7);
    assert_eq!(bar.message(), "shard\\u{1b}[2J");
    drop(span);
    assert!(bar.is_finished());
}
