//! Commands replace only their own output, and print no control characters from data.

use std::fs;

use serde_json::json;

use crate::assertions::assert_omits;
use crate::project::Project;

#[test]
fn report_and_replay_replace_only_their_own_output() {
    let project = Project::new("cpu");
    project.run_command("train run.toml steps=1 rl.samples=2");
    let examples = project.read_text("data.jsonl");
    for command in ["report out --out", "play --replay"] {
        project.assert_rejected(&format!("{command} data.jsonl"), "this command did not write it");
        assert_eq!(project.read_text("data.jsonl"), examples);
        for _ in 0..2 {
            project.run_command(&format!("{command} output"));
        }
        fs::remove_file(project.get_path("output")).unwrap();
    }
}

#[test]
fn export_leaves_no_temporary_directory_of_a_killed_one() {
    let project = Project::new("cpu");
    project.run_command("train run.toml steps=1 rl.samples=2");
    for (destination, temporary_directory) in [("new", "new.halfbyte-draft"), ("empty", "empty/halfbyte-draft")] {
        fs::create_dir_all(project.get_path(temporary_directory)).unwrap();
        project.write_file(&format!("{temporary_directory}/adapter_model.safetensors.draft"), "partial");
        project.run_command(&format!("export out/adapter {destination} --format peft"));
        assert!(!project.get_path(temporary_directory).exists());
        assert_eq!(project.read_directory(destination).len(), 3);
    }
}

#[test]
fn dry_run_escapes_control_characters_in_file_names_and_data() {
    let project = Project::new("cpu");
    project.write_jsonl("\u{9b}2J.jsonl", [json!({"prompt": "w6", "label": "\u{9b}2J"})]);
    assert_omits(&project.run_command("train run.toml --dry-run data.train=\u{9b}2J.jsonl"), "\u{9b}");
}
