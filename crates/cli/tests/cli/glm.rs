//! Features that only the checkpoints of GLM have.

use std::collections::BTreeSet;

use serde_json::json;

use crate::checkpoint_fixtures::{read_tensors, write_shards};
use crate::project::Project;

#[test]
fn every_configured_stop_token_ends_a_completion() {
    // The tokenizer's EOS token is 0.
    const STOP_TOKEN_IDS: [u32; 4] = [0, 7, 8, 9];
    let project = Project::from_family("glm_moe_dsa");
    project.edit_json("model/config.json", |config| config["eos_token_id"] = json!([7, 8]));
    project.write_file("model/generation_config.json", r#"{"eos_token_id": [8, 9]}"#);
    let mut last_tokens = BTreeSet::new();
    for sample in project.run_json_command("generate --model model --prompt w5 --samples 64 --max-tokens 400") {
        let tokens: Vec<u32> = serde_json::from_value(sample["output_ids"].clone()).unwrap();
        assert_eq!(tokens.iter().position(|token| STOP_TOKEN_IDS.contains(token)), Some(tokens.len() - 1));
        last_tokens.insert(tokens[tokens.len() - 1]);
    }
    assert_eq!(Vec::from_iter(last_tokens), STOP_TOKEN_IDS);
}

#[test]
fn draft_layer_is_ignored_on_load_and_copied_on_save() {
    let project = Project::from_family("glm_moe_dsa");
    let expected = project.score_fixed_sequence("model");
    let mut tensors = read_tensors(&project, "model");
    let last_layer = tensors.iter().filter(|(name, _)| name.starts_with("model.layers.2."));
    let mut draft_layer =
        Vec::from_iter(last_layer.map(|(name, tensor)| (name.replace("layers.2.", "layers.3."), tensor.clone())));
    for (module, source) in [("eh_proj", "lm_head"), ("enorm", "model.norm"), ("shared_head.norm", "model.norm")] {
        draft_layer.push((format!("model.layers.3.{module}.weight"), tensors[&format!("{source}.weight")].clone()));
    }
    tensors.extend(draft_layer);
    write_shards(&project, "model", &tensors, 2);
    project.edit_json("model/config.json", |config| config["num_nextn_predict_layers"] = 1.into());

    project.run_command("quantize model nvfp4");
    assert_eq!(project.score_fixed_sequence("model"), expected);
    assert_eq!(project.score_fixed_sequence("nvfp4"), expected);
    project.run_command("train run.toml model=nvfp4 steps=1");
    project.run_command("train run.toml out=full steps=1 lora.rank=0");
    for directory in ["nvfp4", "full/model"] {
        let name = "model.layers.3.eh_proj.weight";
        assert_eq!(read_tensors(&project, directory)[name], tensors[name]);
    }
}
