//! `generate` and `score`.

use std::fs;

use serde_json::json;

use crate::assertions::assert_contains;
use crate::project::{Project, assert_rejected, capture_stdout, parse_jsonl, test_on_both_devices};

test_on_both_devices!(score_reproduces_the_logprobs_of_generate);

fn score_reproduces_the_logprobs_of_generate(device: &'static str) {
    let project = Project::new(device);
    project.run_command("train run.toml rl.samples=64");
    let examples = [
        json!({"input_ids": [7]}),
        json!({"prompt": "w8 w9 w10"}),
        json!({"messages": [{"role": "user", "content": "w11"}]}),
    ];
    project.write_jsonl("prompts.jsonl", examples);
    let options = "--model model --temperature 0.6";
    let output = project.run_command(&format!(
        "generate {options} --adapter out/adapter --input prompts.jsonl --samples 3 --top-p 0.8 --max-tokens 70"
    ));
    project.write_file("samples.jsonl", &output);
    let samples = parse_jsonl(&output);
    assert_eq!(samples.len(), 9);
    let prompts = Vec::from_iter(samples.iter().step_by(3).map(|sample| sample["input_ids"].clone()));
    assert_eq!(prompts, [json!([7]), json!([8, 9, 10]), json!([3, 11, 4])]);

    let reproduces_logprobs = |adapter_option: &str| {
        let scores = project.run_json_command(&format!("score {options} --input samples.jsonl{adapter_option}"));
        assert_eq!(scores.len(), samples.len());
        samples.iter().zip(scores).all(|(sample, score)| {
            let completion_offset = sample["input_ids"].as_array().unwrap().len() - 1;
            score["logprobs"].as_array().unwrap()[completion_offset..] == sample["logprobs"].as_array().unwrap()[..]
        })
    };
    assert!(reproduces_logprobs(" --adapter out/adapter"));
    assert!(!reproduces_logprobs(""));
}

#[test]
fn adapter_metadata_sets_the_recipe_and_flags_override_it() {
    let project = Project::new("cpu");
    project.run_command("train run.toml error=mae scale_max=448");
    let score_examples = |flags: &str| {
        project.run_command(&format!("score --model model --adapter out/adapter --input data.jsonl{flags}"))
    };
    let default_scores = score_examples("");
    assert_eq!(score_examples(" --scaling four-over-six --error mae --scale-max 448"), default_scores);
    assert_ne!(score_examples(" --scale-max 256"), score_examples(" --scale-max 256 --fast-error"));
    for flags in [" --error mse", " --scale-max 256", " --scaling plain", " --experts bf16"] {
        assert_ne!(score_examples(flags), default_scores, "{flags}");
    }
}

#[test]
fn token_ids_need_no_tokenizer_and_sharded_files_give_the_same_scores() {
    let project = Project::new("cpu");
    project.write_jsonl("ids.jsonl", [json!({"input_ids": [5, 6, 7]}), json!({"input_ids": [5]})]);
    let expected = project.run_command("score --model model --input ids.jsonl");
    assert!(expected.ends_with("{\"logprobs\":[]}\n"));

    for name in ["model/tokenizer.json", "model/model.safetensors"] {
        fs::remove_file(project.get_path(name)).unwrap();
    }
    let tensors = testkit::create_tensors(&testkit::create_config("granitemoe"));
    let mut index = json!({});
    for (shard_index, shard) in tensors.chunks(7).enumerate() {
        let file_name = format!("part-{shard_index}.safetensors");
        checkpoint::write_tensors(&project.get_path("model").join(&file_name), shard).unwrap();
        shard.iter().for_each(|tensor| index["weight_map"][&tensor.name] = json!(file_name));
    }
    project.write_file("model/model.safetensors.index.json", &index.to_string());
    assert_eq!(project.run_command("score --model model --input ids.jsonl"), expected);
    assert_contains(&project.run_command("generate --model model --input ids.jsonl --max-tokens 2"), "\"text\":null");
    project.assert_rejected("generate --model model --prompt w5", "no tokenizer.json");
}

#[test]
fn system_message_and_date_are_passed_to_the_chat_template() {
    let project = Project::new("cpu");
    project.write_file(
        "model/chat_template.jinja",
        "w{{ strftime_now('%d') }} {% for m in messages %}<{{ m.role }}> {{ m.content }} {% endfor %}",
    );
    let samples = project.run_json_command("generate --model model --prompt w7 --system w6 --date 2030-01-21");
    assert_eq!(samples[0]["input_ids"], json!([21, 2, 6, 3, 7]));
}

#[test]
fn halfbyte_cpu_selects_the_kernels() {
    let project = Project::new("cpu");
    let create_command = || project.create_command("bench --model model --rows prefill --prefill 1x8 --runs 1");
    assert_contains(&capture_stdout(create_command().env("HALFBYTE_CPU", "Portable")), "portable");
    assert_rejected(create_command().env("HALFBYTE_CPU", "sse"), "HALFBYTE_CPU is `sse`");
}
