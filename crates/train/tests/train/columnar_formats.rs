//! Parquet and Arrow files. `columnar/write_files.py` wrote them with pyarrow.

use halfbyte_train::data::ColumnConsumer;
use serde_json::{Value, json};

use crate::fixtures::{TestProject, assert_contains, load_rows};

const SFT: &str = "sft.batch_size=1";
const TYPED_FILES: [&[u8]; 3] = [
    include_bytes!("columnar/types.parquet"),
    include_bytes!("columnar/stream.arrow"),
    include_bytes!("columnar/file.arrow"),
];

#[test]
fn binary_and_dictionary_columns_are_text_and_unused_columns_are_not_decoded() {
    let project = TestProject::new();
    for content in TYPED_FILES {
        project.write_file("data", content);
        assert_eq!(project.preview_file("data", SFT).unwrap(), ["w5⟦w6 <stop>⟧", "w7⟦w8 <stop>⟧"]);
        let error = project.preview_file("data", "sft.batch_size=1;data.columns.completion=thumbnail").unwrap_err();
        assert_contains(&error, "data, row 1: `thumbnail` cannot be read");
        assert_contains(&error, "binary data that is not UTF-8 text");
    }
}

#[test]
fn extra_columns_are_kept_unchanged_only_for_user_code() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("data");
    let expected = json!({
        "thumbnail": "/w==",
        "prompt": "w5",
        "completion": "w6",
        "extra": {"day": "2024-02-29", "price": "1.50", "tests": [{"name": null, "id": 1}]},
    });
    for content in TYPED_FILES {
        std::fs::write(&path, content).unwrap();
        let (rows, digest) = load_rows(&path, ColumnConsumer::UserCode);
        assert_eq!(rows[0], expected);
        assert_eq!(load_rows(&path, ColumnConsumer::BuiltinReward), (vec![Value::Null; 2], digest));
        assert_eq!(load_rows(&path, ColumnConsumer::None).0[0]["extra"], "");
    }
}

#[test]
fn tool_calls_have_only_their_own_arguments() {
    let project = TestProject::new();
    let template = "{% for m in messages %}<{{ m.role }}> {{ m.content }} {% for call in m.tool_calls or [] %}\
        {{ call.function.name }} {% for key, value in call.function.arguments.items() %}{{ key }} \
        {{ 'w90' if value is none else value }} {% endfor %}{% endfor %}{% endfor %}\
        {% if add_generation_prompt %}<assistant> {% endif %}";
    project.write_file("chat_template.jinja", template);
    let format_preview = |arguments| format!("<user> w5 <assistant>⟦w6 w9 {arguments} <stop>⟧");
    project.write_file("data.parquet", include_bytes!("columnar/struct_nulls.parquet"));
    assert_eq!(project.preview_file("data.parquet", SFT).unwrap(), ["w10 w11", "w12 w13"].map(format_preview));
    // A null inside a JSON value is the author's.
    project.write_file("data.parquet", include_bytes!("columnar/json_type.parquet"));
    assert_eq!(project.preview_file("data.parquet", SFT).unwrap(), ["w10 w90"].map(format_preview));
}

#[test]
fn saved_dataset_is_read_by_its_state_file() {
    let project = TestProject::new();
    for split in ["a", "b"] {
        let state = json!({"_data_files": [{"filename": "data-00000-of-00001.arrow"}]});
        project.write_file(&format!("saved/{split}/state.json"), state.to_string());
        project.write_file(&format!("saved/{split}/dataset_info.json"), "{}");
        project.write_file(&format!("saved/{split}/data-00000-of-00001.arrow"), TYPED_FILES[1]);
        project.write_file(&format!("saved/{split}/cache-0a1b.arrow"), TYPED_FILES[1]);
    }
    project.write_file("saved/dataset_dict.json", r#"{"splits": ["a", "b"]}"#);
    assert_eq!(project.preview_file("saved/a", SFT).unwrap(), ["w5⟦w6 <stop>⟧", "w7⟦w8 <stop>⟧"]);
    assert_contains(&project.preview_file("saved", SFT).unwrap_err(), "several splits (`a`, `b`)");
}
