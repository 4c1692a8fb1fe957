//! A tiny model with data files, and dry runs on it.

use std::fs;
use std::path::{Path, PathBuf};

use common::{ContentHasher, format_error_chain};
use halfbyte_train::config::RunConfig;
use halfbyte_train::data::{
    ColumnConsumer, ColumnMapping, DataError, Dataset, DatasetFiles, EncodedExample, EncodedRow,
};
use serde_json::{Value, json};
use tempfile::TempDir;

/// The result of a dry run: the previews of the examples without their headings, or the error message.
pub type PreviewResult = Result<Vec<String>, String>;

/// The directory of a tiny model whose tokens are `w5`, `w6` and so on. Tests write their data files into it.
pub struct TestProject(TempDir);

impl TestProject {
    pub fn new() -> Self {
        Self(testkit::create_model("llama"))
    }

    pub fn get_path(&self, file_name: &str) -> PathBuf {
        self.0.path().join(file_name)
    }

    pub fn write_file(&self, file_name: &str, content: impl AsRef<[u8]>) {
        let path = self.get_path(file_name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    /// Performs a dry run on `file_name`. `overrides` are separated by `;`.
    pub fn preview_file(&self, file_name: &str, overrides: &str) -> PreviewResult {
        let data = json!({"train": self.get_path(file_name)});
        let config = json!({"model": self.get_path(""), "out": self.get_path("out"), "steps": 1, "data": data});
        let overrides: Vec<_> = overrides.split_terminator(';').map(str::to_owned).collect();
        let config = RunConfig::from_json(config, &overrides).map_err(|error| format_error_chain(&error))?;
        let description = halfbyte_train::describe_run(config).map_err(|error| format_error_chain(&error))?;
        let remove_heading = |preview: &str| preview.split_once('\n').unwrap().1.trim().to_owned();
        Ok(description.split("\n== ").skip(1).map(remove_heading).collect())
    }

    /// Returns the SFT sequences of `row`, joined by ` | `, or the error message.
    pub fn preview_sft_row(&self, row: &Value, overrides: &str) -> String {
        self.write_file("data.jsonl", row.to_string());
        let result = self.preview_file("data.jsonl", &format!("sft.batch_size=1;{overrides}"));
        result.map_or_else(|message| message, |sequences| sequences.join(" | "))
    }

    /// Returns the RL prompt, label and columns of `row`, or the error message.
    pub fn preview_rl_row(&self, row: &Value, overrides: &str) -> String {
        self.write_file("data.jsonl", row.to_string());
        self.preview_file("data.jsonl", overrides).map_or_else(|message| message, |previews| previews.concat())
    }
}

struct UnencodedRow(Value);

impl EncodedExample for UnencodedRow {
    fn max_sequence_length(&self) -> usize {
        0
    }

    fn hash_content(&self, hasher: &mut ContentHasher) {
        hasher.add_json(&self.0);
    }

    fn free_column_values(&mut self) {
        self.0 = Value::Null;
    }
}

/// Returns the rows of `path` as an algorithm keeps them, and their digest.
pub fn load_rows(path: &Path, column_consumer: ColumnConsumer) -> (Vec<Value>, String) {
    let files =
        DatasetFiles { train: &[path.to_owned()], eval: &[], columns: &ColumnMapping::default(), column_consumer };
    let dataset =
        Dataset::load(files, |_, row| Ok::<_, DataError>(EncodedRow::Example(UnencodedRow(row.clone().into()))));
    let dataset = dataset.unwrap();
    (dataset.iter().map(|row| row.0.clone()).collect(), dataset.compute_summary().train_digest)
}

/// Parses `role: content` pairs, separated by `,`, into a list of messages.
pub fn parse_chat(text: &str) -> Value {
    let create_message = |(role, content): (&str, &str)| json!({"role": role.trim(), "content": content.trim()});
    text.split(',').map(|pair| create_message(pair.split_once(':').unwrap())).collect()
}

#[track_caller]
pub fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "expected {expected:?} in {text:?}");
}
