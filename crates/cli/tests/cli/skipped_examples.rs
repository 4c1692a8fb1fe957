//! Examples and columns that a run leaves out.

use serde_json::json;

use crate::project::{Project, create_sft_run_file};

#[test]
fn skipped_examples_are_counted_in_the_run_directory_and_the_report() {
    let project = Project::new("cpu");
    project.write_file("sft.toml", &create_sft_run_file("batch_size = 1"));
    let long_prompt = "w6 ".repeat(30);
    let rows = [("w6", true), (&long_prompt, true), ("w7", false), (&long_prompt, true)]
        .map(|(prompt, label)| json!({"id": 1, "prompt": prompt, "completion": "w8", "label": label}));
    project.write_jsonl("data.jsonl", rows);
    assert!(project.run_command("train sft.toml --dry-run").contains("Unused columns: `id`."));
    project.run_command("train sft.toml steps=1 data.max_length=20");
    project.run_command("report out");

    let counts = project.read_json("out/example_counts.json");
    let report = project.read_text("out/report.html");
    for split in ["train", "eval"] {
        assert_eq!(counts[split]["total"], 4);
        assert_eq!(counts[split]["unused_columns"], json!(["id"]));
        let expected = [(2, "having more than 20 tokens", "line 2"), (1, "being marked undesirable", "line 3")];
        for (index, (count, reason, line)) in expected.into_iter().enumerate() {
            let skipped = &counts[split]["skipped"][index];
            assert_eq!(skipped["count"], count);
            assert!(skipped["first"].as_str().unwrap().ends_with(line), "{skipped}");
            assert!(report.contains(&format!("data.{split}: {count} of 4 rows are skipped for {reason}")));
        }
    }
}
