//! The format of log lines, the `HALFBYTE_LOG` filter, and the server's request log.

use std::collections::BTreeSet;
use std::fs::File;

use serde_json::json;

use crate::assertions::{assert_contains, assert_omits, wait_until};
use crate::project::{Project, assert_rejected, capture_stderr};
use crate::server_process::{ServerProcess, assert_api_error, send_successfully};

/// This run logs at `info`, and at `warn` because it skips the long example of [`write_training_data`].
const TRAINING: &str = "train run.toml steps=1 data.train=long.jsonl data.max_length=20";

fn write_training_data(project: &Project) {
    let long_example = json!({"prompt": "w7 ".repeat(30), "label": ""});
    project.write_file("long.jsonl", &format!("{}{long_example}\n", project.read_text("data.jsonl")));
}

struct LogLine<'a> {
    level: &'a str,
    message: &'a str,
}

/// Parses a line such as `2027-01-08 12:00:00  INFO message`.
fn parse_log_line(line: &str) -> LogLine<'_> {
    let (timestamp, rest) = line.split_at_checked("2027-01-08 12:00:00".len()).unwrap_or_else(|| panic!("{line}"));
    assert!(timestamp.parse::<jiff::civil::DateTime>().is_ok(), "{line}");
    let (level, message) = rest.trim_start().split_once(' ').unwrap();
    LogLine { level, message }
}

fn collect_levels(log: &str) -> Vec<&str> {
    BTreeSet::from_iter(log.lines().map(|line| parse_log_line(line).level)).into_iter().collect()
}

#[test]
fn log_lines_have_a_level_and_with_several_ranks_a_rank() {
    let project = Project::with_divisible_model("cpu", "granitemoe");
    write_training_data(&project);
    let single_rank_log = project.capture_log(TRAINING);
    assert_eq!(collect_levels(&single_rank_log), ["INFO", "WARN"]);
    assert_omits(&single_rank_log, "[rank ");

    let log = project.capture_log(&format!("{TRAINING} out=parallel parallel.gpus=2"));
    assert_eq!(collect_levels(&log), ["INFO", "WARN"]);
    for line in log.lines() {
        let message = parse_log_line(line).message;
        assert!(message.starts_with("[rank 0] ") || message.starts_with("[rank 1] "), "{line}");
    }
    assert_eq!(log.matches(" INFO [rank 0] step 1/1").count(), 1, "{log}");
}

#[test]
fn halfbyte_log_filters_by_level_and_target() {
    let project = Project::new("cpu");
    write_training_data(&project);
    let cases: [(&str, &[&str]); 5] = [
        ("off", &[]),
        ("warn", &["WARN"]),
        ("info", &["INFO", "WARN"]),
        ("debug", &["DEBUG", "INFO", "WARN"]),
        ("halfbyte_server=debug", &[]),
    ];
    for (index, (filter, expected_levels)) in cases.into_iter().enumerate() {
        let log =
            capture_stderr(project.create_command(&format!("{TRAINING} out={index}")).env("HALFBYTE_LOG", filter));
        assert_eq!(collect_levels(&log), expected_levels, "{filter}: {log}");
    }
    let log = capture_stderr(project.create_command(TRAINING).env("HALFBYTE_LOG", "halfbyte_train=info"));
    assert_contains(&log, " INFO step 1/1");

    assert_rejected(project.create_command(TRAINING).env("HALFBYTE_LOG", "verbose"), "HALFBYTE_LOG is `verbose`");
    // The final error message is not a log line, so no filter hides it.
    assert_rejected(project.create_command("train missing.toml").env("HALFBYTE_LOG", "off"), "missing.toml");
}

#[test]
fn server_logs_each_request_without_prompts_or_keys() {
    const TOKEN: &str = "valid-key";
    const PROMPT: &str = "w71 w72 w73";
    let project = Project::new("cpu");
    let mut command = project.create_command("serve --model model --port 0");
    // The most verbose level must not reveal the content of requests either.
    command.env("HALFBYTE_TOKEN", TOKEN).env("HALFBYTE_LOG", "trace");
    let server = ServerProcess::from_command(command.stderr(File::create(project.get_path("server.log")).unwrap()));
    let create_post = |path: &str, body| server.create_post(path).bearer_auth(TOKEN).json(&body);

    let sampling_params = json!({"max_new_tokens": 5, "ignore_eos": true});
    send_successfully(create_post(
        "/generate?key=query-key",
        json!({"text": PROMPT, "sampling_params": sampling_params}),
    ));
    let chat = json!({"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 2});
    send_successfully(create_post("/v1/chat/completions", chat));
    // The error response quotes the request.
    assert_api_error(create_post("/v1/completions", json!({"prompt": "w5", "max_tokens": PROMPT})), 400, "max_tokens");
    assert_api_error(
        server.create_post("/generate").bearer_auth("wrong-key").json(&json!({"text": PROMPT})),
        401,
        "token",
    );

    wait_until(|| project.read_text("server.log").matches(" INFO generation finished").count() == 2);
    let log = project.read_text("server.log");
    let requests = log.lines().filter_map(|line| line.split_once(" INFO request ")?.1.split_once(" latency_ms="));
    assert_eq!(
        Vec::from_iter(requests.map(|(fields, _)| fields)),
        [
            "method=POST path=/generate status=200",
            "method=POST path=/v1/chat/completions status=200",
            "method=POST path=/v1/completions status=400",
            "method=POST path=/generate status=401",
        ]
    );
    assert_contains(&log, "samples=1 prompt_tokens=3 completion_tokens=5");
    for private_text in ["w71", "71, 72", TOKEN, "wrong-key", "query-key"] {
        assert_omits(&log, private_text);
    }
}
