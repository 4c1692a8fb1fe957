//! Renders reports of synthetic run directories. `tests/test_report.py` opens a report in a browser.

use std::fs;
use std::path::{Path, PathBuf};

use common::format_error_chain;
use halfbyte_report::render_html;
use serde_json::{Value, json};

fn write_json_lines(path: PathBuf, records: &[Value]) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, String::from_iter(records.iter().map(|record| format!("{record}\n")))).unwrap();
}

fn create_sample(group: usize, completion: &str, reward: f64) -> Value {
    json!({"group": group, "prompt": "p", "completion": completion, "reward": reward, "finish": "stop", "tokens": 3})
}

/// Creates a run directory with two finished steps.
fn create_run_directory(root: &Path, name: &str, config: &str) -> PathBuf {
    let directory = root.join(name);
    let create_record = |step| json!({"step": step, "rollout/raw_reward": 0.25 * f64::from(step), "train/constant": 0});
    write_json_lines(directory.join("metrics.jsonl"), &[1, 2].map(create_record));
    fs::write(directory.join("config.toml"), config).unwrap();
    directory
}

fn extract_between<'a>(text: &'a str, start: &str, end: &str) -> &'a str {
    text.split_once(start).expect(start).1.split_once(end).expect(end).0
}

/// Returns the completions under `heading` in the first panel of the sample set `set_title`.
fn extract_completions<'a>(page: &'a str, set_title: &str, heading: &str) -> Vec<&'a str> {
    let panel = extract_between(page, set_title, "</section>");
    let column = panel.split("<h4>").find(|column| column.starts_with(heading)).expect(heading);
    column.split("class=\"completion\">").skip(1).map(|sample| extract_between(sample, "<bdi>", "</bdi>")).collect()
}

#[test]
fn lists_best_and_worst_samples_of_finished_steps() {
    let root = tempfile::tempdir().unwrap();
    let directory = create_run_directory(root.path(), "a", "");
    let first_samples = [create_sample(0, "first-max", 9.0), create_sample(0, "first-min", -9.0)];
    write_json_lines(directory.join("rollouts/000001.jsonl"), &first_samples);
    let latest_samples = [
        create_sample(0, "median", 1.0),
        create_sample(0, "high", 2.0),
        create_sample(0, "low", 0.0),
        create_sample(1, "negative", -1.0),
    ];
    write_json_lines(directory.join("rollouts/000002.jsonl"), &latest_samples);
    write_json_lines(directory.join("rollouts/000003.jsonl"), &[create_sample(0, "unfinished", 99.0)]);
    let page = render_html(&[directory]).unwrap();
    assert_eq!(extract_completions(&page, "Training, latest step", "Best"), ["high"]);
    assert_eq!(extract_completions(&page, "Training, latest step", "Worst"), ["negative", "low"]);
    assert_eq!(extract_completions(&page, "Training, all steps", "Best")[..2], ["first-max", "high"]);
    assert_eq!(extract_completions(&page, "Training, all steps", "Worst")[0], "first-min");
    assert!(!page.contains("unfinished"));
}

#[test]
fn escapes_markup_in_all_user_data() {
    let root = tempfile::tempdir().unwrap();
    let markup = "\"'><img src=x>{{ 6 * 7 }}\u{202e}\0";
    let directory = create_run_directory(root.path(), "<img src=x>", "model = '<img src=x>'\n'<img src=x>' = 1");
    write_json_lines(
        directory.join("metrics.jsonl"),
        &[json!({"step": 1, markup: 1, format!("warning/{markup}"): 1}), json!({"step": 2, markup: 2})],
    );
    let prompt = [json!({"role": markup, "content": markup})];
    let sample = json!({"prompt": prompt, "completion": markup, "reward": 1, "notes": {markup: markup}});
    write_json_lines(directory.join("rollouts/eval-000001.jsonl"), &[sample]);
    let page = render_html(&[directory]).unwrap();
    assert!(!page.contains("<img"));
    assert!(!page.contains("\"'>"));
    let completion = extract_between(&page, "class=\"completion\">", "</p>");
    assert!(completion.ends_with(r"&lt;img src=x&gt;{{ 6 * 7 }}\u{202e}\0</bdi>"), "{completion}");
}

#[test]
fn distinguishes_runs_by_name_and_settings_and_redacts_credentials() {
    let root = tempfile::tempdir().unwrap();
    let reward =
        "rl.reward = [{ use = 'https://a.invalid/r?key=secret' }, { use = 'a.py:f', kwargs = { k = ['secret'] } }]";
    create_run_directory(root.path(), "x/a", &format!("seed = 1\nsteps = 2\n{reward}"));
    let second_run = create_run_directory(root.path(), "y/a", "seed = 2\nsteps = 2");
    let page = render_html(&[root.path().join("x"), second_run.clone(), second_run]).unwrap();
    assert_eq!(extract_between(&page, "<title>", " ·").replace("&#x2f;", "/"), "x/a, y/a");
    assert_eq!(extract_between(&page, "Settings that differ", "</table>").matches("<tr><td>").count(), 1);
    assert!(extract_between(&page, "Constant metrics", "</table>").contains("constant</td><td>0</td><td>0</td>"));
    assert!(page.contains("a.invalid"));
    assert!(!page.contains("secret"));
}

#[test]
fn renders_incomplete_metrics_and_rejects_corrupt_metrics() {
    let root = tempfile::tempdir().unwrap();
    let render_root = || render_html(&[root.path().into()]).map_err(|error| format_error_chain(&error));
    let render_metrics = |metrics: &str| {
        fs::write(root.path().join("metrics.jsonl"), metrics).unwrap();
        render_root()
    };
    assert!(render_root().unwrap_err().contains("there is no metrics.jsonl"));
    assert!(render_metrics("{\"step\": 1}\r{\"step\": 2}").is_err());
    assert!(render_metrics("").unwrap().contains("No step has finished"));

    let expected_page = render_metrics("{\"step\": 1, \"train/loss\": 2.5}\n").unwrap();
    assert!(expected_page.contains("Training loss"));
    assert!(!expected_page.contains("Best and worst"));
    let incomplete_metrics = "\u{feff}{\"step\": 1, \"train/loss\": 2.5, \"a\": null}\r\n\r\n{\"step\": 2, \"tr";
    assert_eq!(render_metrics(incomplete_metrics).unwrap(), expected_page);

    let message = render_metrics("{\"step\": 1}\n{\"loss\": 1}\n").unwrap_err();
    assert!(message.ends_with("metrics.jsonl, line 2: missing field `step`"), "{message}");
}
