//! Python reward functions in worker processes.

use std::time::Duration;

use common::{CancellationToken, ErrorKind, HasErrorKind, get_runtime};
use serde_json::json;

use crate::helpers::{
    assert_error_contains, compute_cancellable_rewards, compute_rewards, compute_totals, create_example, create_reward,
    get_totals, list_metrics,
};

const FUNCTIONS_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/rewards/functions.py");

/// Returns the TOML of a term that calls `function_name` in `functions.py`.
fn format_term(function_name: &str, extra_keys: &str) -> String {
    format!("{{ use = '{FUNCTIONS_PATH}:{function_name}', {extra_keys} }}")
}

/// Polls `condition` for 30 seconds, and returns whether it became true.
fn wait_until(condition: impl Fn() -> bool) -> bool {
    (0..3000).any(|_| {
        std::thread::sleep(Duration::from_millis(10));
        condition()
    })
}

#[test]
fn trl_function_receives_lists_and_all_columns() {
    let examples = [create_example(1, json!({"prompt": "p", "level": 10})), create_example(2, json!({"prompt": "p"}))];
    let results = compute_rewards(&format_term("trl_raw_text", ""), &examples, &["a", "é\n"]).unwrap();
    assert_eq!(list_metrics(&results[1]), [("trl_raw_text/size", 2.0)]);
    assert_eq!(results[1].metadata["trl_raw_text/upper"], "É\n");
    assert_eq!(get_totals(&results), [10.0, 20.0, 1.0, 2.0]);

    let chat_examples = [create_example(1, json!({"prompt": [{"role": "user", "content": "p"}], "label": "b"}))];
    assert_eq!(compute_totals(&format_term("trl_chat", ""), &chat_examples, &["a", "b"]), [0.0, 1.0]);
}

#[test]
fn none_excludes_term_from_sum() {
    let toml = format!("['exact-match', {}]", format_term("score_long_completions", "weight = 3"));
    assert_eq!(compute_totals(&toml, &[create_example(1, json!({"label": "a"}))], &["a", "bb"]), [1.0, 6.0]);
    let toml = format_term("score_long_completions", "if_none = -1");
    assert_eq!(compute_totals(&toml, &[create_example(1, json!({}))], &["a", "bb"]), [-1.0, 2.0]);
}

#[test]
fn verl_function_receives_four_keyword_arguments() {
    let examples = [create_example(1, json!({"data_source": "sums", "label": "4", "extra_info": {"index": 3}}))];
    let results =
        compute_rewards(&format_term("verl_single", "kwargs = { bonus = 0.5 }"), &examples, &["4", "5"]).unwrap();
    assert_eq!(list_metrics(&results[0]), [("verl_single/acc", 1.0)]);
    assert_eq!(results[0].metadata["verl_single/pred"], "4");
    assert_eq!(get_totals(&results), [1.5, 0.5]);
    assert_eq!(compute_totals(&format_term("verl_batch", ""), &examples, &["4", "5"]), [1.0, 0.0]);
}

#[test]
fn miles_calls_are_awaited_concurrently() {
    let examples =
        [2, 3].map(|value| create_example(value, json!({"prompt": "p", "label": "a", "metadata": {"value": value}})));
    let toml = format_term("miles_single", "workers = 1, timeout = 20, kwargs = { call_count = 4 }");
    assert_eq!(compute_totals(&toml, &examples, &["a", "a,"]), [2.0, -1.0, 3.0, -1.0]);
    assert_eq!(compute_totals(&format_term("miles_group", ""), &examples, &["a", "b"]), [1.0, 0.0, 1.0, 0.0]);
}

#[test]
fn standard_streams_do_not_corrupt_protocol_and_results_keep_sample_order() {
    let toml = format_term("use_standard_streams", "workers = 3");
    let totals = compute_totals(&toml, &[create_example(1, json!({}))], &[&"x".repeat(300_000), "x", "", "xx"]);
    assert_eq!(totals, [300_000.0, 1.0, 0.0, 2.0]);
}

#[test]
fn reward_can_be_computed_inside_runtime_task() {
    let task = get_runtime().spawn(async {
        compute_totals(&format_term("score_long_completions", ""), &[create_example(1, json!({}))], &["bb"])
    });
    assert_eq!(get_runtime().block_on(task).unwrap(), [2.0]);
}

#[test]
fn failure_names_its_sample_with_every_signature() {
    let cases = [
        ("raise", "the Python code raised ZeroDivisionError at "),
        ("exit", "SystemExit"),
        ("crash", "was killed"),
        ("backtrack", "did not return within `timeout` (2s)"),
        ("nan", "\"NaN\", which is not a finite number"),
        ("inf", "\"-inf\", which is not a finite number"),
        ("text", "not a finite number"),
        ("none", "no reward"),
        ("huge", "too large"),
    ];
    std::thread::scope(|scope| {
        for function_name in ["failing_trl", "failing_verl", "failing_miles"] {
            scope.spawn(move || {
                for (failure, expected) in cases {
                    let toml = format_term(function_name, "timeout = 2, workers = 1");
                    let result = compute_rewards(&toml, &[create_example(9, json!({}))], &["ok", "ok", failure, "ok"]);
                    let sample_context = format!("data.jsonl, line 9, sample 3 ({failure:?})");
                    assert_error_contains(result, &[function_name, &sample_context, expected, "on_error"]);
                }
            });
        }
    });
}

#[test]
fn crashed_worker_is_restarted_for_next_batch() {
    let mut reward = create_reward(&format_term("failing_verl", "workers = 2")).unwrap();
    let examples = [create_example(1, json!({}))];
    let mut compute_batch =
        |completions| compute_cancellable_rewards(&mut *reward, &examples, completions, &CancellationToken::new());
    assert_error_contains(compute_batch(&["sleep", "crash"]), &["sample 2", "was killed"]);
    assert_eq!(get_totals(&compute_batch(&["ok", "ok"]).unwrap()), [1.0, 1.0]);
}

#[test]
fn incompatible_function_is_rejected() {
    let cases = [
        ("missing", "", "has no `missing`; it defines trl_raw_text"),
        ("started_indices", "", "is a list, not a function"),
        ("unknown_signature", "", "(text, answer) match no supported signature"),
        ("trl_raw_text", "", "a parameter `level`, but no example has that column"),
        ("verl_single", "kwargs = { bonsu = 1 }", "`bonsu`"),
        ("miles_single", "", "`args` has no `call_count`; set it in the reward's `kwargs`"),
        ("return_too_few", "", "1 rewards for 2 completions"),
        ("return_scalar", "", "a float, not a list"),
    ];
    let examples = [create_example(1, json!({"prompt": "p"}))];
    for (function_name, extra_keys, expected) in cases {
        let result = compute_rewards(&format_term(function_name, extra_keys), &examples, &["a", "b"]);
        assert_error_contains(result, &[function_name, expected]);
    }
}

#[test]
fn import_reports_errors_and_accepts_unusual_files() {
    let directory = tempfile::tempdir().unwrap();
    let run_file = |file_name: &str, source: &str| {
        let path = directory.path().join(file_name);
        std::fs::write(&path, source).unwrap();
        compute_rewards(&format!("'{}:f'", path.display()), &[create_example(1, json!({}))], &["a"])
    };
    assert_error_contains(run_file("sibling.py", "def f(:"), &["SyntaxError", "sibling.py", "line 1"]);
    assert_error_contains(
        run_file("sibling.py", "\nimport missing_package"),
        &["sibling.py, line 2", "missing_package"],
    );
    assert_error_contains(run_file("sibling.py", "TWO = 2"), &["it defines no function"]);
    let source = "\u{feff}import math, sibling\r\ndef f(solution_str):\r\n  return math.floor(sibling.TWO)\r\n";
    assert_eq!(get_totals(&run_file("math.py", source).unwrap()), [2.0]);
    assert_eq!(get_totals(&run_file("my rewards.v2.py", source).unwrap()), [2.0]);
    assert_error_contains(create_reward("'missing.py:f'"), &["there is no file", "missing.py"]);
}

#[test]
fn cancellation_kills_stuck_worker_and_its_subprocesses() {
    let directory = tempfile::tempdir().unwrap();
    let pid_path = directory.path().join("pids");
    let cancellation_token = CancellationToken::new();
    let mut reward = create_reward(&format_term("hang_with_subprocess", "")).unwrap();
    let result = std::thread::scope(|scope| {
        scope.spawn(|| {
            wait_until(|| std::fs::read_to_string(&pid_path).is_ok_and(|pids| pids.ends_with('\n')));
            cancellation_token.cancel();
        });
        let examples = [create_example(1, json!({}))];
        compute_cancellable_rewards(&mut *reward, &examples, &[pid_path.to_str().unwrap()], &cancellation_token)
    });
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Cancelled);
    for pid in std::fs::read_to_string(&pid_path).unwrap().split_whitespace() {
        // A zombie process has an empty command line.
        assert!(wait_until(|| std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default().is_empty()));
    }
}

#[test]
fn forked_child_exits_without_replying() {
    let toml = format_term("return_in_forked_child", "workers = 1");
    let totals = compute_totals(&toml, &[create_example(1, json!({}))], &["ok", "raise", "exit", "a"]);
    assert_eq!(totals, [20.0, 51.0, 43.0, 10.0]);
}

#[test]
fn miles_function_receives_chat_as_rendered_text() {
    let examples = [create_example(1, json!({"prompt": [{"role": "user", "content": "p"}]}))];
    assert_eq!(compute_totals(&format_term("check_rendered_prompt", ""), &examples, &["a"]), [1.0]);
}

#[test]
fn skip_policy_excludes_only_failing_samples_with_every_signature() {
    let completions = ["ok", "raise", "ok", "crash", "nan", "none", "huge", "sleep", "ok"];
    std::thread::scope(|scope| {
        for function_name in ["failing_trl", "failing_verl", "failing_miles"] {
            scope.spawn(move || {
                let toml = format_term(function_name, "timeout = 2, workers = 1, on_error = 'skip'");
                let results = compute_rewards(&toml, &[create_example(1, json!({}))], &completions).unwrap();
                let rewards = results.iter().map(|result| result.skip_reason.is_none().then_some(result.total));
                assert_eq!(Vec::from_iter(rewards), completions.map(|text| (text == "ok").then_some(1.0)));
            });
        }
    });
}
