//! Assertions on output and metrics that several test modules share.

use std::time::{Duration, Instant};

use serde_json::Value;

/// The metric of the train-inference mismatch.
pub const LOGPROB_ABS_DIFF: &str = "train/train_rollout_logprob_abs_diff";

const WAIT_TIMEOUT: Duration = Duration::from_secs(120);

#[track_caller]
pub fn get_number(object: &Value, key: &str) -> f64 {
    object[key].as_f64().unwrap_or_else(|| panic!("{key} is not a number in {object}"))
}

#[track_caller]
pub fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "expected {expected:?} in {text:.4000}");
}

#[track_caller]
pub fn assert_omits(text: &str, unexpected: &str) {
    assert!(!text.contains(unexpected), "unexpected {unexpected:?} in {text:.4000}");
}

/// Asserts that each of `steps` has a train-inference mismatch of zero and a nonzero gradient.
#[track_caller]
pub fn assert_trained_without_mismatch(steps: &[Value]) {
    for step in steps {
        assert_eq!(step[LOGPROB_ABS_DIFF], 0.0, "{step}");
        assert!(get_number(step, "train/grad_norm") > 0.0, "{step}");
    }
}

#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let start_time = Instant::now();
    while !condition() {
        assert!(start_time.elapsed() < WAIT_TIMEOUT, "the condition is still false after {WAIT_TIMEOUT:?}");
        std::thread::sleep(Duration::from_millis(5));
    }
}
