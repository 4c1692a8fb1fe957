//! Assembling and installing the global subscriber.

use std::io::{self, IsTerminal};

use anyhow::{Context, Result, anyhow};
use common::PROGRESS_TARGET;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::{FilterExt, filter_fn};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::{EnvFilter, Layer};

use super::format::LogFormat;
use super::progress_layer::ProgressLayer;
use super::stderr::LogWriter;

const FILTER_VARIABLE: &str = "HALFBYTE_LOG";
/// A directive matches targets by prefix, so this covers every crate of the workspace.
const TARGET_PREFIX: &str = "halfbyte";

/// Installs the subscriber that writes logs, and on a terminal progress bars, to standard error. If the process already
/// has a subscriber, that one is kept.
///
/// `HALFBYTE_LOG` is a level for halfbyte's crates (`info` by default), or a list of `tracing` filter directives.
pub fn init_logging() -> Result<()> {
    let setting = std::env::var_os(FILTER_VARIABLE).unwrap_or_default();
    let setting = setting.to_string_lossy();
    let filter = parse_filter(setting.trim()).with_context(|| format!("{FILTER_VARIABLE} is `{setting}`"))?;
    let log_layer = tracing_subscriber::fmt::layer()
        .with_ansi(false)
        .event_format(LogFormat)
        .with_writer(|| LogWriter)
        .with_filter(filter.and(filter_fn(|metadata| metadata.target() != PROGRESS_TARGET)));
    let progress_layer = ProgressLayer.with_filter(filter_fn(|metadata| metadata.target() == PROGRESS_TARGET));
    let subscriber =
        tracing_subscriber::registry().with(log_layer).with(io::stderr().is_terminal().then_some(progress_layer));
    // The only possible error is that a subscriber is already installed.
    let _ = tracing::subscriber::set_global_default(subscriber);
    Ok(())
}

fn parse_filter(setting: &str) -> Result<EnvFilter> {
    let directives = if setting.is_empty() {
        format!("{TARGET_PREFIX}=info")
    } else if setting.contains(['=', ',']) {
        setting.to_owned()
    } else {
        // `tracing` would read a misspelled level as a target, and silently disable all logs.
        let level: LevelFilter = setting.parse().map_err(|_| {
            anyhow!("expected off, error, warn, info, debug, trace, or directives such as halfbyte_server=debug")
        })?;
        format!("{TARGET_PREFIX}={level}")
    };
    // The source of a parse error repeats its message.
    EnvFilter::builder().parse(directives).map_err(|error| anyhow!("{error}"))
}

#[test]
fn level_applies_only_to_halfbyte_and_invalid_filters_are_rejected() {
    let format_filter = |setting| parse_filter(setting).unwrap().to_string();
    assert_eq!(format_filter(""), "halfbyte=info");
    assert_eq!(format_filter("DEBUG"), "halfbyte=debug");
    assert_eq!(format_filter("hyper=trace"), "hyper=trace");
    parse_filter("verbose").unwrap_err();
    parse_filter("halfbyte=verbose").unwrap_err();
}
