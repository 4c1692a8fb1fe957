//! The handlers of termination signals.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use common::CancellationToken;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU};
use signal_hook::iterator::Signals;
use tracing::warn;

/// The signals with which terminals and job schedulers end a process, or announce its end.
pub const TERMINATION_SIGNALS: [i32; 7] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGXCPU];
/// The signals that a user sends from the keyboard. Schedulers repeat or escalate the others while a run saves.
const KEYBOARD_SIGNALS: [i32; 2] = [SIGINT, SIGQUIT];

/// Signals within this interval of the first count as one. Launchers such as `timeout` send one signal twice, to the
/// process and to its process group.
const DEBOUNCE_INTERVAL: Duration = Duration::from_millis(300);

/// Returns [`TERMINATION_SIGNALS`], without SIGHUP if the process ignores it, as it does under `nohup`.
pub fn list_termination_signals() -> Vec<i32> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored_mask =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    let handles_hangup = ignored_mask.is_some_and(|mask| mask & (1 << (SIGHUP - 1)) == 0);
    TERMINATION_SIGNALS.into_iter().filter(|&signal| signal != SIGHUP || handles_hangup).collect()
}

/// Makes the first signal log `message` and cancel `cancellation_token`, so that the command can stop without a loss. A
/// later keyboard signal terminates the process, and so does any signal before `has_started` is set.
pub fn cancel_on_signal(
    cancellation_token: CancellationToken,
    has_started: Arc<AtomicBool>,
    message: &'static str,
) -> Result<()> {
    let mut signals = Signals::new(list_termination_signals())?;
    std::thread::spawn(move || {
        let mut first_signal_time = None;
        for signal in &mut signals {
            let is_second_signal = first_signal_time.get_or_insert_with(Instant::now).elapsed() > DEBOUNCE_INTERVAL;
            if is_second_signal && KEYBOARD_SIGNALS.contains(&signal) || !has_started.load(Ordering::Relaxed) {
                // Signals have no default action on PID 1.
                if std::process::id() == 1 {
                    signal_hook::low_level::exit(128 + signal);
                }
                signal_hook::low_level::emulate_default_handler(signal).expect("all termination signals are known");
            }
            if !cancellation_token.is_cancelled() {
                cancellation_token.cancel();
                warn!("{message}");
            }
        }
    });
    Ok(())
}

/// Replaces the default handlers, which terminate the process, with handlers that have no effect.
pub fn ignore_termination_signals() -> Result<()> {
    for signal in TERMINATION_SIGNALS {
        signal_hook::flag::register(signal, Arc::default())?;
    }
    Ok(())
}
