//! Checkpoints store global tensors, so they load under any parallel configuration.

use std::path::Path;

use checkpoint::peft::{AdapterLayout, LinearSpec, LoraRankConfig, LoraWeights, write_adapter};
use checkpoint::{HostTensor, write_tensors};
use cpu::Cpu;
use distributed::ParallelConfig;
use tempfile::TempDir;

use crate::fixtures::{StoredValues, compute_mean_error, create_group_data, read_files, read_tensors};
use crate::policy::{NO_LORA, Policy};
use crate::ranks::{HYBRID, PARALLEL_CONFIGS, TP2_EP4, run_with_policy};

const MOMENT_FILES: [&str; 2] = ["first_moment.safetensors", "second_moment.safetensors"];
/// The rank of an adapter that a checkpoint replaces.
const PLACEHOLDER_RANK: usize = 1;

/// Returns values that encode their index in the global tensor and `tensor_tag`, so that all values are distinct.
fn create_tagged_values(count: usize, tensor_tag: usize) -> Vec<f32> {
    (0..count).map(|index| (index * 128 + tensor_tag) as f32 / (1 << 30) as f32).collect()
}

/// Writes a checkpoint in which all LoRA weights and moments are distinct.
fn create_tagged_checkpoint(mut policy: Policy<Cpu>, shared_outer: bool) -> TempDir {
    let rank_config = LoraRankConfig { rank: 3, alpha: 6.0 };
    let create_weights = |(index, spec): (usize, LinearSpec)| {
        let shared_outer = shared_outer && spec.group_count() > 1;
        let group_counts = spec.get_lora_group_counts(shared_outer);
        let lora_a = create_tagged_values(group_counts.lora_a * rank_config.rank * spec.input_size, 2 * index);
        let lora_b = create_tagged_values(group_counts.lora_b * rank_config.rank * spec.output_size(), 2 * index + 1);
        (spec, LoraWeights { rank_configs: vec![rank_config], shared_outer, lora_a, lora_b })
    };
    let model = policy.engine.model();
    let modules = model.config().get_linear_specs().into_iter().enumerate().map(create_weights).collect();
    let adapter_directory = TempDir::new().unwrap();
    write_adapter(adapter_directory.path(), model.metadata(), modules, AdapterLayout::PerExpert).unwrap();
    policy.switch_adapter(adapter_directory.path());
    let checkpoint = policy.save_checkpoint();
    for (file_index, file_name) in MOMENT_FILES.into_iter().enumerate() {
        let tag_tensor = |(index, (name, StoredValues { shape, values })): (usize, _)| HostTensor {
            name,
            shape,
            values: create_tagged_values(values.len(), 40 * (file_index + 1) + index),
        };
        let path = checkpoint.path().join(file_name);
        write_tensors(&path, &Vec::from_iter(read_tensors(&path).into_iter().enumerate().map(tag_tensor))).unwrap();
    }
    checkpoint
}

#[test]
fn weights_and_moments_round_trip_through_every_parallel_config() {
    let read_contents = |directory: &Path| {
        [MOMENT_FILES[0], MOMENT_FILES[1], "adapter/adapter_model.safetensors"]
            .map(|name| read_tensors(&directory.join(name)))
    };
    for (family, shared_outer, parallel_configs) in
        [("glm_moe_dsa", true, &PARALLEL_CONFIGS[..]), ("qwen3_moe", false, &PARALLEL_CONFIGS[..3])]
    {
        let directory = testkit::create_model_from_config(&testkit::create_divisible_config(family, false));
        let mut checkpoint =
            run_with_policy(directory.path(), ParallelConfig::SINGLE_RANK, PLACEHOLDER_RANK, |policy| {
                create_tagged_checkpoint(policy, shared_outer)
            });
        let expected = read_contents(checkpoint.path());
        // Each configuration loads the checkpoint that the previous one saved.
        for &parallel_config in parallel_configs {
            checkpoint = run_with_policy(directory.path(), parallel_config, PLACEHOLDER_RANK, |mut policy| {
                policy.load_checkpoint(checkpoint.path()).unwrap();
                policy.save_checkpoint()
            });
            assert!(read_contents(checkpoint.path()) == expected, "{family}, {parallel_config}");
        }
    }
}

#[test]
fn resume_is_bitwise_identical_in_same_parallel_config_and_close_in_another() {
    let directory = testkit::create_model_from_config(&testkit::create_divisible_config("glm_moe_dsa", true));
    let train_and_score = |policy: &mut Policy<Cpu>| {
        policy.train_step();
        policy.compute_logprobs(&create_group_data())
    };
    for (lora_rank, parallel_config) in [(5, HYBRID), (NO_LORA, TP2_EP4)] {
        let (first_logprobs, checkpoint, second_logprobs) =
            run_with_policy(directory.path(), parallel_config, lora_rank, |mut policy| {
                (train_and_score(&mut policy), policy.save_checkpoint(), train_and_score(&mut policy))
            });
        let resume_training = |parallel_config| {
            let initial_rank = if lora_rank == NO_LORA { NO_LORA } else { PLACEHOLDER_RANK };
            run_with_policy(directory.path(), parallel_config, initial_rank, |mut policy| {
                policy.load_checkpoint(checkpoint.path()).unwrap();
                assert!(
                    read_files(policy.save_checkpoint().path()) == read_files(checkpoint.path()),
                    "{parallel_config}"
                );
                train_and_score(&mut policy)
            })
        };
        assert_eq!(resume_training(parallel_config), second_logprobs);
        let step_change = compute_mean_error(&first_logprobs, &second_logprobs);
        let error = compute_mean_error(&resume_training(ParallelConfig::SINGLE_RANK), &second_logprobs);
        assert!(error < step_change / 5.0, "the error is {error}, and the step changed the policy by {step_change}");
    }
}
