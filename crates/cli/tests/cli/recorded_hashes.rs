//! Results stay the same to the bit. `fixtures/recorded_hashes.json` has the hashes that commit f27e7bb gives.
//!
//! A change that alters results on purpose replaces the entries with those that a failing test prints.

use common::ContentHasher;
use serde_json::{Value, json};

use crate::project::{Project, format_jsonl};

const TRAINING: &str = r#"train run.toml rl.samples=4 rl.entropy_coef=0.1 rl.kl_coef=0.1 micro_batch_tokens=48 lora.targets=["mlp","attention"]"#;
const INFERENCE_OPTIONS: &str = "--model model --adapter out/adapter --input tokens.jsonl";

fn compute_hash(bytes: &[u8]) -> String {
    let mut hasher = ContentHasher::default();
    hasher.add_bytes(bytes);
    hasher.finish_hex()[..16].to_owned()
}

fn compute_hashes(device: &'static str, cpu_kernels: Option<&'static str>, family: &str) -> Value {
    let mut config = testkit::create_divisible_config(family, false);
    config["rms_norm_eps"] = json!(1e-6);
    let project = Project { cpu_kernels, ..Project::with_config(device, &config) };
    let create_example =
        |length: usize| json!({"input_ids": Vec::from_iter((0..length).map(|index| index * index % 94 + 5))});
    project.write_file("tokens.jsonl", &format_jsonl([3, 40, 150].map(create_example)));
    let has_experts = family.contains("moe");
    let hash_file = |name| compute_hash(&project.read_bytes(name));
    let hash_inference = |world_size, options: &str| {
        let generation = format!("generate {INFERENCE_OPTIONS} --samples 3 --max-tokens 12 --top-p 0.9{options}");
        let outputs = [format!("score {INFERENCE_OPTIONS}{options}"), generation];
        compute_hash(outputs.map(|arguments| project.run_on_ranks(world_size, &arguments)).concat().as_bytes())
    };

    project.run_command(TRAINING);
    project.run_command("train run.toml out=full steps=2 rl.samples=4 rl.entropy_coef=0.1 lora.rank=0");
    let expert_options = if has_experts { " parallel.ep=2 parallel.etp=2" } else { "" };
    project.run_on_ranks(4, &format!("{TRAINING} out=parallel parallel.tp=2{expert_options}"));
    json!({
        "adapter": hash_file("out/adapter/adapter_model.safetensors"),
        "full_weights": hash_file("full/checkpoints/step-000002/master_weights.safetensors"),
        "logprobs": hash_inference(1, ""),
        "adapter_on_4_ranks": hash_file("parallel/adapter/adapter_model.safetensors"),
        "logprobs_on_4_ranks": hash_inference(4, if has_experts { " --tp 2 --ep 2 --etp 2" } else { " --tp 2" }),
    })
}

fn assert_hashes_are_unchanged(name: &str, device: &'static str, cpu_kernels: Option<&'static str>) {
    let recorded: Value = serde_json::from_str(include_str!("../fixtures/recorded_hashes.json")).unwrap();
    let actual: Value = std::thread::scope(|scope| {
        let threads =
            testkit::FAMILIES.map(|family| (family, scope.spawn(move || compute_hashes(device, cpu_kernels, family))));
        threads.into_iter().map(|(family, thread)| (family, thread.join().unwrap())).collect()
    });
    assert!(actual == recorded[name], "the hashes for {name} are now {actual}");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn portable_cpu_kernels_give_the_recorded_hashes() {
    assert_hashes_are_unchanged("portable", "cpu", Some("portable"));
}

#[test]
#[cfg(target_arch = "x86_64")]
fn avx2_kernels_give_the_recorded_hashes() {
    assert_hashes_are_unchanged("avx2", "cpu", Some("avx2"));
}

#[test]
#[ignore = "needs an H100 or H200"]
fn hopper_gpu_gives_the_recorded_hashes() {
    assert_hashes_are_unchanged("hopper", "cuda", None);
}
