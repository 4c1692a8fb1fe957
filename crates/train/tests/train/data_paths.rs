//! Directories of shards, and glob patterns.

use crate::fixtures::{TestProject, assert_contains};

#[test]
fn directories_and_patterns_yield_their_shards_in_order() {
    let project = TestProject::new();
    for (name, content) in [
        ("[x]/part=2/train-0.jsonl", r#"{"text": "w5 w8"}"#),
        ("[x]/part=1/train-1.jsonl", r#"{"prompt": "w5", "completion": "w7"}"#),
        ("[x]/part=1/train-0.jsonl", r#"{"text": "w5 w6"}"#),
        ("[x]/part=1/train-2.jsonl", ""),
        ("[x]/part=1/._train-0.jsonl", "resource fork"),
        ("[x]/dataset_info.json", "{}"),
        ("[x]/README.md", "# Shards"),
    ] {
        project.write_file(name, content);
    }
    let preview = |path| project.preview_file(path, "sft.batch_size=1");
    let expected = ["w5⟦w6 <stop>⟧", "w5⟦w7 <stop>⟧", "w5⟦w8 <stop>⟧"];
    for path in ["[x]", "[x]/**/*.jsonl", "[x]/part=?"] {
        assert_eq!(preview(path).unwrap(), expected, "{path}");
    }
    assert_contains(&preview("[x]/*.parquet").unwrap_err(), "no file matches this pattern");
    project.write_file("[x]/copy.csv", "text\nw5 w6");
    assert_contains(&preview("[x]").unwrap_err(), "`copy.csv` and `part=1/train-0.jsonl` have different formats");
    project.write_file("[x]/test-0.jsonl", "{}");
    assert_contains(&preview("[x]").unwrap_err(), "several splits (`test`, `train`)");
    project.write_file("empty/README.md", "");
    assert_contains(&preview("empty").unwrap_err(), "the directory has no JSONL");
}
