//! Edge-case and corrupt input is either accepted or rejected: it never crashes or hangs the program.
//!
//! Each test runs a seeded sample of its cases. `HALFBYTE_FUZZ_CASES` sets the size of that sample.

use std::fs;
use std::process::Stdio;
use std::time::{Duration, Instant};

use common::RngKey;
use serde_json::{Value, json};

use crate::project::{Project, RUN_FILE, create_sft_run_file};

/// Only a case that hangs reaches this timeout; the others take milliseconds.
const CASE_TIMEOUT: Duration = Duration::from_secs(30);
const CORRUPT_COPY_COUNT: u64 = 300;
const SHORT_RUN: &str = "train run.toml steps=1 rl.samples=2 rl.prompts=1 rl.max_tokens=2";

/// A command that runs while `file` has the bytes `content`.
struct FuzzCase {
    file: &'static str,
    content: Vec<u8>,
    arguments: String,
}

#[derive(Debug, PartialEq)]
enum CaseResult {
    Accepted,
    Rejected,
    /// The process crashed or timed out; the value describes the case.
    Failed(String),
}

fn create_edge_values() -> Vec<Value> {
    let values = r#"[null, true, 0, 1, -1, 3, 0.5, 64, 65536, 2147483648, 9223372036854775807, 18446744073709551615,
        1e-300, 1e300, "", "é\u0000", "../x", "(", [], [null], [0, 0], [-1e300, 4294967296], {}, {"": {}}]"#;
    serde_json::from_str(values).unwrap()
}

/// Returns copies of `value` in which one node is replaced by an edge value.
fn mutate_json(value: &Value) -> Vec<Value> {
    let mut mutants = create_edge_values();
    let mut mutate_child = |child: &Value, select_child: &dyn Fn(&mut Value) -> &mut Value| {
        for mutated_child in mutate_json(child) {
            let mut mutant = value.clone();
            *select_child(&mut mutant) = mutated_child;
            mutants.push(mutant);
        }
    };
    match value {
        Value::Object(children) => children.iter().for_each(|(key, child)| mutate_child(child, &|copy| &mut copy[key])),
        Value::Array(children) => {
            for (index, child) in children.iter().take(2).enumerate() {
                mutate_child(child, &|copy| &mut copy[index]);
            }
        }
        _ => {}
    }
    mutants
}

/// Returns a copy of `bytes` that is truncated, or in which a short range near the start is deleted, duplicated,
/// overwritten or replaced by deep nesting.
fn corrupt_bytes(bytes: &[u8], key: RngKey) -> Vec<u8> {
    const SPECIAL_BYTES: &[u8] = b"\"'\\{}[],;:=.-9e\t\r\n\0\xff\xc3";
    let sample_index = |stream, bound: usize| key.fold_in(stream).sample_below(bound as u64) as usize;
    let (prefix, rest) = bytes.split_at(sample_index(0, bytes.len().min(2000)));
    let (middle, suffix) = rest.split_at(sample_index(1, 9).min(rest.len()));
    let replacement = [SPECIAL_BYTES[sample_index(2, SPECIAL_BYTES.len())]];
    match sample_index(3, 5) {
        0 => [prefix, suffix].concat(),
        1 => [prefix, middle, middle, suffix].concat(),
        2 => [prefix, &replacement.repeat(middle.len()), suffix].concat(),
        3 => [prefix, &[b"[{("[sample_index(4, 3)]; 100_000], suffix].concat(),
        _ => prefix.to_vec(),
    }
}

fn create_corrupt_cases(project: &Project, file: &'static str, arguments: &str) -> Vec<FuzzCase> {
    let create_case = |content| FuzzCase { file, content, arguments: arguments.into() };
    let original = project.read_bytes(file);
    let result = run_case(project, &create_case(original.clone()));
    assert_eq!(result, CaseResult::Accepted, "{arguments}: {}", project.read_text("stderr.log"));
    (0..CORRUPT_COPY_COUNT).map(|seed| create_case(corrupt_bytes(&original, RngKey::new(seed)))).collect()
}

fn create_json_cases(project: &Project, file: &'static str, arguments: &str) -> Vec<FuzzCase> {
    let create_case = |value: Value| FuzzCase { file, content: value.to_string().into(), arguments: arguments.into() };
    let mutated_cases = mutate_json(&project.read_json(file)).into_iter().map(create_case);
    mutated_cases.chain(create_corrupt_cases(project, file, arguments)).collect()
}

fn run_case(project: &Project, FuzzCase { file, content, arguments }: &FuzzCase) -> CaseResult {
    let original = project.read_bytes(file);
    fs::write(project.get_path(file), content).unwrap();
    let log_file = fs::File::create(project.get_path("stderr.log")).unwrap();
    let mut command = project.create_command(arguments);
    // A mutated model name must not cause a request to the Hub.
    command.env("HF_HUB_OFFLINE", "1");
    let mut process = command.stdout(Stdio::null()).stderr(log_file).spawn().unwrap();
    let start_time = Instant::now();
    while process.try_wait().unwrap().is_none() && start_time.elapsed() < CASE_TIMEOUT {
        std::thread::sleep(Duration::from_millis(2));
    }
    process.kill().unwrap();
    let status = process.wait().unwrap();
    let log = project.read_text("stderr.log");
    fs::write(project.get_path(file), original).unwrap();
    let _ = fs::remove_dir_all(project.get_path("out"));
    if status.success() {
        CaseResult::Accepted
    } else if status.code() == Some(1) && log.lines().any(|line| line.starts_with("error: ")) {
        CaseResult::Rejected
    } else {
        let content = String::from_utf8_lossy(content);
        CaseResult::Failed(format!("{arguments}: {status}: {log:.300}\n{file}: {content:.900?}"))
    }
}

fn assert_no_case_fails(project: &Project, mut cases: Vec<FuzzCase>) {
    let sample_size = std::env::var("HALFBYTE_FUZZ_CASES").map_or(40, |size| size.parse().unwrap());
    let mut failures = Vec::new();
    for seed in 0..sample_size.min(cases.len()) {
        let case = cases.swap_remove(RngKey::new(seed as u64).sample_below(cases.len() as u64) as usize);
        if let CaseResult::Failed(description) = run_case(project, &case) {
            failures.push(description);
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

#[test]
fn fuzz_model_configs() {
    for family in ["granitemoe", "qwen3_moe", "glm_moe_dsa"] {
        let project = Project::from_family(family);
        let commands = ["generate --model model --prompt w7 --max-tokens 2", "plan --model model"];
        let cases = commands.iter().flat_map(|arguments| create_json_cases(&project, "model/config.json", arguments));
        assert_no_case_fails(&project, cases.collect());
    }
}

#[test]
fn fuzz_weights_and_chat_templates() {
    let project = Project::new("cpu");
    let arguments = "generate --model model --chat --prompt w7 --max-tokens 2";
    let mut cases = create_corrupt_cases(&project, "model/model.safetensors", arguments);
    cases.extend(create_json_cases(&project, "model/tokenizer_config.json", arguments));
    assert_no_case_fails(&project, cases);
}

#[test]
fn fuzz_adapters() {
    let project = Project::new("cpu");
    project.run_command(&format!("{SHORT_RUN} out=first"));
    let mut cases = Vec::new();
    for arguments in [
        "generate --model model --adapter first/adapter --prompt w7 --max-tokens 2",
        "export first/adapter out --format per-expert",
        &format!("{SHORT_RUN} adapter=first/adapter"),
    ] {
        for file in ["first/adapter/adapter_config.json", "first/adapter/halfbyte.json"] {
            cases.extend(create_json_cases(&project, file, arguments));
        }
        cases.extend(create_corrupt_cases(&project, "first/adapter/adapter_model.safetensors", arguments));
    }
    assert_no_case_fails(&project, cases);
}

#[test]
fn fuzz_run_files() {
    let project = Project::new("cpu");
    project.run_command(&format!("{SHORT_RUN} out=first"));
    // The resolved config contains every key that has a default.
    let resolved_config: toml::Table = project.read_text("first/config.toml").parse().unwrap();
    let keys = resolved_config.iter().flat_map(|(key, value)| match value.as_table() {
        Some(table) => table.keys().map(|nested_key| format!("{key}.{nested_key}")).collect(),
        None => vec![key.clone()],
    });
    // A long run is not a failure, the run directory must stay within the project, and no case may name a host.
    let keys = keys.filter(|key| !["steps", "rl.passes", "out", "rl.servers"].contains(&&**key));
    let mut cases = create_corrupt_cases(&project, "run.toml", &format!("{SHORT_RUN} out=out"));
    for key in keys.chain(["keep", "keep_first", "data.max_length", "rl.env", "rl.reward.use"].map(String::from)) {
        let json_values = create_edge_values().into_iter().map(|value| value.to_string());
        cases.extend(json_values.chain(["nan", "inf"].map(String::from)).map(|value| FuzzCase {
            file: "run.toml",
            content: RUN_FILE.into(),
            arguments: format!("{SHORT_RUN} {key}={value}"),
        }));
    }
    assert_no_case_fails(&project, cases);
}

#[test]
fn fuzz_datasets() {
    let project = Project::new("cpu");
    project.write_file("sft.toml", &create_sft_run_file("batch_size = 1"));
    project.write_file("data.csv", "prompt,completion,label\r\n\"w5, \"\"w6\"\"\",w7,1\r\nw8,\"w9\nw10\",2\r\n");
    let mut cases =
        create_corrupt_cases(&project, "data.csv", "train sft.toml steps=1 data.train=data.csv data.eval=data.csv");
    let messages =
        json!([{"role": "user", "content": [{"type": "text", "text": "w6"}]}, {"role": "assistant", "content": "w7"}]);
    for example in [
        json!({"prompt": "w6", "completion": "w7", "label": "w7"}),
        json!({"messages": messages, "tools": [], "label": 1}),
        json!({"conversations": [{"from": "human", "value": "w6"}, {"from": "gpt", "value": "w7"}], "label": 1}),
        json!({"input_ids": [5, 6], "labels": [-100, 6], "output_ids": [7], "reward_model": {"ground_truth": "w7"}}),
    ] {
        project.write_file("data.jsonl", &example.to_string());
        for arguments in [SHORT_RUN, "train sft.toml steps=1", "score --model model --input data.jsonl"] {
            cases.extend(create_json_cases(&project, "data.jsonl", arguments));
        }
    }
    assert_no_case_fails(&project, cases);
}

#[test]
fn input_that_exceeds_a_limit_is_rejected() {
    let project = Project::new("cpu");
    let nested_override = format!("data.chat_template_kwargs.{}b=1", "a.".repeat(50_000));
    project.assert_rejected(&format!("train run.toml {nested_override}"), "more than 80 deep");
    project.write_file("large.toml", &(RUN_FILE.to_owned() + &"#".repeat(1_000_000)));
    project.assert_rejected("train large.toml", "larger than 1 MB");

    project.write_file("sft.toml", &create_sft_run_file(""));
    let turn = [json!({"role": "user", "content": "w6"}), json!({"role": "assistant", "content": "w7"})];
    for (example, expected) in [
        (json!({"prompt": "w".repeat(8_000_001), "completion": "w7"}).to_string(), "the limit is 8"),
        (json!({"messages": vec![turn; 1001].concat()}).to_string(), "1001 assistant messages"),
        (format!("{{\"prompt\": {}{}}}", "[".repeat(128), "]".repeat(128)), "recursion limit"),
    ] {
        project.write_file("data.jsonl", &example);
        project.assert_rejected("train sft.toml", expected);
    }
    fs::File::create(project.get_path("model/config.json")).unwrap().set_len(100_000_001).unwrap();
    project.assert_rejected("plan --model model", "larger than 100 MB");
}
