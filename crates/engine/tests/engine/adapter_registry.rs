//! Several adapters in one engine.

use std::collections::{BTreeMap, HashMap};

use common::RngKey;
use cpu::Cpu;
use halfbyte_engine::{AdamWConfig, AdapterId, Completion, Error, GenerationRequest};
use model::{AdapterMode, AdapterSource};
use ops::meta::MetaDevice;
use ops::{Device, Shard};

use crate::fixtures::{
    LoadOptions, compute_random_gradients, create_adapter_source, create_group_data, create_group_requests,
    create_prompt, create_request, read_files,
};
use crate::policy::{NO_LORA, Policy};
use crate::ranks::{HYBRID, TP2_EP4, create_parallel_config, run_with_policy};
use crate::support::{DeviceFactory, test_on_every_device};

test_on_every_device!(serving_and_training_do_not_affect_each_other, served_adapter_matches_training_adapter);

const TRAINED_RANK: usize = 4;
const SERVED_RANK: usize = 3;
const TRAINING_STEP_COUNT: usize = 2;

/// Adds the served adapter and returns its requests. Their prompts share a prefix with the training data.
fn create_served_requests<D: Device>(policy: &mut Policy<D>) -> Vec<GenerationRequest> {
    let adapter = policy.engine.add_adapter(&create_adapter_source(SERVED_RANK), AdapterMode::Inference).unwrap();
    create_group_requests(adapter, &[create_prompt(0, 30), create_prompt(3, 170)], 3, |index| 12 + index)
}

fn serve_in_isolation<D: Device>(mut policy: Policy<D>) -> Vec<Completion> {
    let requests = create_served_requests(&mut policy);
    policy.generate_batch(&requests)
}

fn train_in_isolation<D: Device>(mut policy: Policy<D>) -> BTreeMap<String, Vec<u8>> {
    (0..TRAINING_STEP_COUNT).for_each(|_| policy.train_step());
    read_files(policy.save_checkpoint().path())
}

/// Takes a generation step before each training call, and returns the completions and the checkpoint's files.
fn serve_while_training<D: Device>(mut policy: Policy<D>) -> (Vec<Completion>, BTreeMap<String, Vec<u8>>) {
    let requests = create_served_requests(&mut policy);
    let add_request = |(index, request): (usize, _)| (policy.engine.add_request(request).unwrap(), index);
    let request_indices: HashMap<_, _> = requests.into_iter().enumerate().map(add_request).collect();
    let mut outputs = Vec::new();
    for _ in 0..TRAINING_STEP_COUNT {
        outputs.extend(policy.engine.step().unwrap());
        policy.accumulate_gradients(&create_group_data());
        outputs.extend(policy.engine.step().unwrap());
        policy.apply_gradients(AdamWConfig { lr: 1e-3, ..AdamWConfig::default() });
    }
    outputs.extend(policy.engine.step().unwrap());
    let checkpoint_files = read_files(policy.save_checkpoint().path());
    // Every request was in flight during all of the training, and some had sampled tokens.
    assert!(!outputs.is_empty());
    assert!(outputs.iter().all(|output| output.finish_reason.is_none()));
    while policy.engine.has_unfinished_requests() {
        outputs.extend(policy.engine.step().unwrap());
    }
    let mut completions = vec![Completion::default(); request_indices.len()];
    for output in outputs {
        completions[request_indices[&output.request_id]].append_output(output).unwrap();
    }
    (completions, checkpoint_files)
}

fn serving_and_training_do_not_affect_each_other<D: Device>(open_device: DeviceFactory<D>) {
    for family in ["qwen3_moe", "glm_moe_dsa"] {
        let directory = testkit::create_model(family);
        let create_policy = |lora_rank| {
            let mut policy =
                Policy::from_directory(open_device(), directory.path(), &LoadOptions::new_w4a16(), lora_rank);
            policy.engine.limits.max_batch_tokens = 150;
            policy
        };
        let (completions, checkpoint_files) = serve_while_training(create_policy(TRAINED_RANK));
        assert_eq!(completions, serve_in_isolation(create_policy(NO_LORA)), "{family}");
        assert!(
            checkpoint_files == train_in_isolation(create_policy(TRAINED_RANK)),
            "{family}: the checkpoints differ"
        );
    }
}

#[test]
fn serving_and_training_do_not_affect_each_other_on_several_ranks() {
    let data_parallel = create_parallel_config(3, 1, 1, 1);
    for (family, parallel_config) in [("granitemoe", TP2_EP4), ("glm_moe_dsa", HYBRID), ("qwen3_moe", data_parallel)] {
        let directory = testkit::create_model_from_config(&testkit::create_divisible_config(family, false));
        let path = directory.path();
        let (completions, checkpoint_files) =
            run_with_policy(path, parallel_config, TRAINED_RANK, serve_while_training);
        assert_eq!(completions, run_with_policy(path, parallel_config, TRAINED_RANK, serve_in_isolation), "{family}");
        let expected_files = run_with_policy(path, parallel_config, TRAINED_RANK, train_in_isolation);
        assert!(checkpoint_files == expected_files, "{family}: the checkpoints differ");
    }
}

fn served_adapter_matches_training_adapter<D: Device>(open_device: DeviceFactory<D>) {
    let mut policy = Policy::from_family(open_device(), "qwen3_moe", 5);
    let data = create_group_data();
    let expected = policy.score_data(&data);
    let directory = policy.save_adapter();
    let engine = &mut policy.engine;
    for source in [create_adapter_source(5), AdapterSource::Directory(directory.path().to_owned())] {
        let adapter = engine.add_adapter(&source, AdapterMode::Inference).unwrap();
        assert_eq!(engine.score(adapter, &data).unwrap(), expected);
        assert_eq!(engine.get_adapter(adapter).unwrap().iter_parameters().count(), 0);
        assert!(matches!(
            engine.forward_backward(adapter, &data, &mut compute_random_gradients),
            Err(Error::NotTrainable)
        ));
        assert!(matches!(engine.optim_step(adapter, &AdamWConfig::default()), Err(Error::NotTrainable)));
    }
}

/// The shape-only device counts every allocation, so no copy of the weights can go unnoticed.
#[test]
fn served_adapter_allocates_no_f32_copy() {
    let device = MetaDevice::new(Cpu::PROFILE, Shard::UNSHARDED);
    let mut engine = Policy::from_family(device, "qwen3_moe", NO_LORA).engine;
    let mut measure_adapter = |mode| {
        let initial_bytes = engine.model().device().allocated_bytes();
        let id = engine.add_adapter(&create_adapter_source(16), mode).unwrap();
        let allocated_bytes = engine.model().device().allocated_bytes() - initial_bytes;
        let bf16_bytes = engine.get_adapter(id).unwrap().weight_bytes();
        engine.remove_adapter(id).unwrap();
        assert_eq!(engine.model().device().allocated_bytes(), initial_bytes);
        allocated_bytes as f64 / bf16_bytes as f64
    };
    // Besides its bf16 matrices, an adapter has a few scales.
    let inference_ratio = measure_adapter(AdapterMode::Inference);
    assert!((1.0..1.02).contains(&inference_ratio), "{inference_ratio}");
    let training_ratio = measure_adapter(AdapterMode::Training);
    assert!((3.0..3.02).contains(&training_ratio), "{training_ratio}");
}

#[test]
fn removed_adapter_rejects_new_requests() {
    let Policy { mut engine, adapter } = Policy::from_family(Cpu::new(), "llama", 4);
    let request = create_request(adapter, &[5, 6], 3, RngKey::new(0));
    let request_id = engine.add_request(request.clone()).unwrap();
    engine.remove_adapter(adapter).unwrap();
    assert!(matches!(engine.add_request(request), Err(Error::UnknownAdapter(_))));
    assert_eq!(engine.step().unwrap()[0].request_id, request_id);
    assert!(engine.remove_adapter(AdapterId::BASE).is_err());
}
