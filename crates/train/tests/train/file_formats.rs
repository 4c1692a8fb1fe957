//! File formats, with the variations that common tools write.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::json;

use crate::fixtures::{TestProject, assert_contains};

#[test]
fn all_formats_yield_the_same_rows() {
    let project = TestProject::new();
    let rows = [json!({"prompt": "w6 ,\nw7", "label": "a \"b\"; c"}), json!({"prompt": "w9", "label": "1,5"})];
    project.write_file("clean.jsonl", format!("{}\n{}\n", rows[0], rows[1]));
    let expected = project.preview_file("clean.jsonl", "").unwrap();
    assert_contains(&expected[0], r#"label: "a \"b\"; c""#);
    let csv = "prompt,label\n\"w6 ,\nw7\",\"a \"\"b\"\"; c\"\nw9,\"1,5\"";
    for (name, text) in [
        ("array.json", format!("{:#}", json!(rows))),
        ("array.jsonl", json!(rows).to_string()),
        ("indented.json", format!("{:#}\n\n\u{feff}{:#}", rows[0], rows[1])),
        ("plain.csv", csv.to_owned()),
        ("EXCEL.CSV", format!("\u{feff}\n{csv}\n,\n\n").replace('\n', "\r\n")),
        ("german.csv", "sep=;\nprompt;label;\n\"w6 ,\nw7\";\"a \"\"b\"\"; c\";\n;;\nw9;1,5;\n".to_owned()),
        ("pandas.tsv", "\tPrompt \tlabel\n0\t\"w6 ,\nw7\"\t\"a \"\"b\"\"; c\"\n1\tw9\t1,5\n".to_owned()),
    ] {
        project.write_file(name, text);
        assert_eq!(project.preview_file(name, "").as_ref(), Ok(&expected), "{name}");
    }
}

/// pyarrow wrote the file, with one row group per row, and gzip, Snappy, LZ4 and Zstandard among its columns.
#[test]
fn verl_parquet_file_is_parsed() {
    let project = TestProject::new();
    let file = include_bytes!("verl.parquet");
    project.write_file("data.parquet", file);
    let columns = r#"columns for the reward: ["data_source", "ability", "reward_model", "extra_info"]"#;
    let format_preview = |prompt, label| format!("<user> {prompt} <assistant>⟦...⟧\nlabel: \"{label}\"\n{columns}");
    assert_eq!(
        project.preview_file("data.parquet", "").unwrap(),
        [format_preview("w6 w7", "w8"), format_preview("w9", "w10")]
    );
    assert_contains(
        &project.preview_file("data.parquet", "data.columns.label=x").unwrap_err(),
        "data.parquet, row 1: ",
    );
    project.write_file("data.parquet", &file[..file.len() / 2]);
    assert_contains(&project.preview_file("data.parquet", "").unwrap_err(), "data.parquet: ");
}

#[test]
fn invalid_row_error_names_its_line() {
    let project = TestProject::new();
    let valid_row = r#"{"prompt": "w5", "label": "w6"}"#;
    for (name, text, expected) in [
        ("a.jsonl", format!("{valid_row}\n\n{{\"prompt\": \"w5\"\n{valid_row}"), "line 3: the row is not valid JSON"),
        ("a.jsonl", format!("{}{{}}\n{{", format!("{valid_row}\n").repeat(5000)), "line 5001: there is no `prompt`"),
        (
            "a.json",
            format!("[\n{valid_row},\n{valid_row},\n {{\"prompt\": []}}\n]"),
            "line 4: the list of messages is empty",
        ),
        ("a.json", format!("[\n{valid_row},\n"), "line 3: the array is truncated"),
        ("a.json", format!("[{valid_row}]\n[{valid_row}]"), "line 2: unexpected text after the array"),
        ("a.json", "[]".into(), "has no rows"),
        ("a.csv", "prompt,label\n\"w5\nw6\",w7\n\n\nw5,w6,w7\n".into(), "line 6: the row has 3 cells"),
        ("a.csv", "prompt,label\nw5,\"w6\nw7,w8\n".into(), "line 2: a quote is opened and never closed"),
        ("a.csv", "prompt,label\nw5,w6\n,w7\n".into(), "line 3: `prompt` is empty"),
        ("a.csv", "prompt,label,answer\nw5,,w6\n".into(), "line 2: there is no `label`"),
        ("a.json", "{\"instruction\": \"w5\"}\n{\"input\": \"w6\"}".into(), "line 2: the prompt is in `input`"),
        ("a.csv", "prompt,label,label\n".into(), "line 1: the header has two columns `label`"),
        ("a.csv", "prompt,label\n\"[{'role': 'user', 'content': 'w5'}]\",w6".into(), "string that is not valid JSON"),
    ] {
        project.write_file(name, text);
        assert_contains(&project.preview_file(name, "").unwrap_err(), expected);
    }
}

#[test]
fn symlink_extension_determines_the_format() {
    let project = TestProject::new();
    project.write_file("0a1b2c", "prompt,completion\nw5,w6\n");
    std::os::unix::fs::symlink("0a1b2c", project.get_path("rows.csv")).unwrap();
    assert_eq!(project.preview_file("rows.csv", "sft.batch_size=1").unwrap().len(), 1);
}

fn compress_with_gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn compressed_and_utf16_text_is_decoded() {
    let project = TestProject::new();
    let first_line = "{\"prompt\": \"w5\", \"completion\": \"w6\", \"id\": \"}\\\"NaN\\\\\", \"score\": NaN}\n";
    let second_line = "{\"prompt\": \"w7\", \"completion\": \"w8\", \"score\": [-Infinity]}\n";
    let csv = "prompt,completion\nw5,w6\nw7,w8";
    for (name, content) in [
        ("a.jsonl.gz", [first_line, second_line].map(compress_with_gzip).concat()),
        ("a.jsonl.zst", [first_line, second_line].map(|line| zstd::encode_all(line.as_bytes(), 1).unwrap()).concat()),
        ("a.csv.gz", compress_with_gzip(csv)),
        ("a.csv", format!("\u{feff}{csv}").encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("mac.csv", csv.replace('\n', "\r").into_bytes()),
    ] {
        project.write_file(name, content);
        let actual = project.preview_file(name, "sft.batch_size=1");
        assert_eq!(actual.unwrap(), ["w5⟦w6 <stop>⟧", "w7⟦w8 <stop>⟧"], "{name}");
    }
}

#[test]
fn undecodable_content_is_named() {
    let project = TestProject::new();
    let compressed = compress_with_gzip(&"{\"prompt\": \"w5\", \"label\": \"w6\"}\n".repeat(100));
    let cases: [(&str, &[u8], &str); 7] = [
        ("a.json", b"\n{\n\"prompt\": \"caf\xe9\"}", "line 3: the line is not valid UTF-8 (byte 0xe9)"),
        ("a.csv", b"prompt,label\r\n\r\n\"w5\r\nw6\",caf\xe9\r\n", "line 4: the line is not valid UTF-8 (byte 0xe9)"),
        ("a.jsonl.gz", &compressed[..compressed.len() - 4], "truncated or corrupt"),
        ("a.jsonl", b"{\0\"\0p\0", "UTF-16 without a byte order mark"),
        ("a.jsonl.xz", b"\xfd7zXZ\0", "compressed with xz"),
        ("a.xlsx", b"PK\x03\x04", "save it as CSV"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ];
    for (name, content, expected) in cases {
        project.write_file(name, content);
        assert_contains(&project.preview_file(name, "").unwrap_err(), expected);
    }
}
