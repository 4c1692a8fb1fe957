//! `init`.

use crate::project::{Project, RUN_FILE};

#[test]
fn starter_project_trains_within_its_directory() {
    let project = Project::new("cpu");
    assert_eq!(project.run_command("init new/starter"), "new/starter/run.toml\n");
    project.run_command("train new/starter/run.toml model=model steps=1 rl.samples=2 rl.max_tokens=1");
    assert!(project.get_path("new/starter/runs/quickstart/adapter").is_dir());
}

#[test]
fn existing_files_are_never_overwritten() {
    let project = Project::new("cpu");
    project.assert_rejected("init", "run.toml already exists");
    assert_eq!(project.read_text("run.toml"), RUN_FILE);
    assert!(!project.get_path("data").exists());

    project.run_command("init starter");
    project.run_command("init starter");
    project.write_file("starter/data/eval.jsonl", "user content");
    project.assert_rejected("init starter", "eval.jsonl already exists");
    assert_eq!(project.read_text("starter/data/eval.jsonl"), "user content");
}
