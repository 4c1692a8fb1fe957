//! Estimates how long the calls in a Python process wait for each other, which must not count towards their timeout.
//!
//! While the process computes, each of `n` pending calls holds the GIL for `1 / n` of the time. The estimate is made
//! outside the process, because a thread inside it would wait for the GIL too.

use std::collections::HashMap;
use std::fs;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use common::get_runtime;

/// The unit of the CPU times in `/proc`.
const CLOCK_TICK: Duration = Duration::from_millis(10);
const SAMPLES_PER_TIMEOUT: u32 = 20;
const MIN_SAMPLING_INTERVAL: Duration = Duration::from_millis(50);
const MAX_SAMPLING_INTERVAL: Duration = Duration::from_secs(1);
/// A process with a lower CPU utilization counts as idle.
const MIN_BUSY_UTILIZATION: f64 = 0.04;

#[derive(Default)]
pub struct ContentionMonitor {
    pending_call_count: AtomicUsize,
    finished_call_count: AtomicUsize,
    wait_microseconds: AtomicU64,
}

/// Counts as a pending call until it is dropped.
pub struct PendingCallGuard<'a>(&'a ContentionMonitor);

impl ContentionMonitor {
    /// Monitors the process `process_id` until the result is dropped.
    pub fn spawn_task(process_id: u32, timeout: Duration) -> Arc<Self> {
        let monitor = Arc::<Self>::default();
        let interval = (timeout / SAMPLES_PER_TIMEOUT).clamp(MIN_SAMPLING_INTERVAL, MAX_SAMPLING_INTERVAL);
        get_runtime().spawn(sample_process(Arc::downgrade(&monitor), process_id, interval));
        monitor
    }

    pub fn register_call(&self) -> PendingCallGuard<'_> {
        self.pending_call_count.fetch_add(1, Ordering::Relaxed);
        PendingCallGuard(self)
    }

    /// Returns the time that a call would have waited for others if it had been pending since the process started.
    pub fn get_wait_time(&self) -> Duration {
        Duration::from_micros(self.wait_microseconds.load(Ordering::Relaxed))
    }
}

impl Drop for PendingCallGuard<'_> {
    fn drop(&mut self) {
        self.0.pending_call_count.fetch_sub(1, Ordering::Relaxed);
        self.0.finished_call_count.fetch_add(1, Ordering::Relaxed);
    }
}

async fn sample_process(monitor: Weak<ContentionMonitor>, process_id: u32, interval: Duration) {
    let mut previous_ticks = HashMap::new();
    let mut previous_progress = None;
    let mut unconfirmed_wait = Duration::ZERO;
    loop {
        tokio::time::sleep(interval).await;
        let Some(monitor) = monitor.upgrade() else { return };
        let pending_count = monitor.pending_call_count.load(Ordering::Relaxed) as u32;
        if pending_count < 2 {
            unconfirmed_wait = Duration::ZERO;
            continue;
        }
        let ticks = read_thread_ticks(process_id);
        let new_ticks =
            ticks.iter().map(|(&id, count)| (count.saturating_sub(*previous_ticks.get(&id).unwrap_or(&0)), id));
        let cpu_time = CLOCK_TICK * new_ticks.clone().map(|(count, _)| count).sum::<u32>();
        let busiest_thread = new_ticks.max().map(|(_, id)| id);
        previous_ticks = ticks;
        if cpu_time < interval.mul_f64(MIN_BUSY_UTILIZATION) {
            continue;
        }
        unconfirmed_wait += interval - interval / pending_count;
        // The wait counts once another thread runs or a call returns, so a call that never releases the GIL times out.
        let progress = Some((busiest_thread, monitor.finished_call_count.load(Ordering::Relaxed)));
        if std::mem::replace(&mut previous_progress, progress) != progress {
            let wait = std::mem::take(&mut unconfirmed_wait);
            monitor.wait_microseconds.fetch_add(wait.as_micros() as u64, Ordering::Relaxed);
        }
    }
}

/// Returns the CPU time of each thread of a process, in clock ticks, by thread id.
fn read_thread_ticks(process_id: u32) -> HashMap<u32, u32> {
    let read_thread = |entry: fs::DirEntry| {
        let status = fs::read_to_string(entry.path().join("stat")).ok()?;
        // `utime` and `stime` are the 12th and 13th fields after the parenthesized name.
        let times = status.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
        Some((entry.file_name().to_str()?.parse().ok()?, times.flat_map(str::parse::<u32>).sum()))
    };
    fs::read_dir(format!("/proc/{process_id}/task")).into_iter().flatten().flatten().filter_map(read_thread).collect()
}
