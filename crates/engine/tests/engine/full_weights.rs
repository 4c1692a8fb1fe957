//! Full-weight training, and quantized activations.

use std::path::Path;

use common::format_error_chain;
use cpu::Cpu;
use halfbyte_engine::{AdamWConfig, Datum, TokenGradient, TokenScore};
use model::BackwardMode::{self, Dequantized, HighPrecision};
use nvfp4::Recipe;
use ops::Device;
use tempfile::TempDir;

use crate::fixtures::{
    IndexedDatum, LoadOptions, MOE_FAMILIES, add_indices, compute_mean_error, convert_to_data, create_group_data,
    create_group_data_with_temperature, create_group_requests, create_prompt, get_logprobs, get_sampled_logprobs,
    run_with_threads,
};
use crate::policy::{NO_LORA, Policy};
use crate::support::{DeviceFactory, compute_relative_error, test_on_every_device};

test_on_every_device!(
    quantized_activations_have_zero_mismatch,
    updated_weights_have_zero_mismatch,
    weight_gradients_match_cpu,
    small_moe_model_learns,
    weight_decay_skips_norm_weights,
    saved_model_matches_trained_policy,
    resumed_full_weight_training_is_bitwise_identical,
    snapshot_preserves_initial_policy,
);

fn create_trainable_policy<D: Device>(
    device: D,
    directory: &Path,
    options: LoadOptions,
    mode: BackwardMode,
) -> Policy<D> {
    Policy::from_directory(device, directory, &options.with_backward_mode(mode), NO_LORA)
}

fn compute_group_logprobs<D: Device>(policy: &mut Policy<D>) -> Vec<f32> {
    policy.compute_logprobs(&create_group_data())
}

fn assert_zero_mismatch<D: Device>(policy: &mut Policy<D>) {
    let prompts = [create_prompt(2, 17), create_prompt(3, 70)];
    let requests = create_group_requests(policy.adapter, &prompts, 3, |index| 3 + 5 * index);
    let completions = policy.generate_batch(&requests);
    for max_batch_tokens in [33, D::PROFILE.default_batch_tokens] {
        policy.engine.limits.max_batch_tokens = max_batch_tokens;
        let logprobs = policy.compute_training_logprobs(&convert_to_data(&requests, &completions)).0;
        assert_eq!(logprobs, get_sampled_logprobs(&completions));
    }
}

fn quantized_activations_have_zero_mismatch<D: Device>(open_device: DeviceFactory<D>) {
    for (family, recipe) in MOE_FAMILIES.into_iter().zip([Recipe::Plain, Recipe::default(), Recipe::Plain]) {
        let create_policy =
            |directory: &TempDir, options| Policy::from_directory(open_device(), directory.path(), &options, 5);
        // The model is smooth, because a different selection of experts or keys would mask the quantization error.
        let smooth_model = testkit::create_model_from_config(&testkit::create_smooth_config(family));
        let w4a4_logprobs = compute_group_logprobs(&mut create_policy(&smooth_model, LoadOptions::new_w4a4(recipe)));
        let w4a16_logprobs =
            compute_group_logprobs(&mut create_policy(&smooth_model, LoadOptions::from_recipe(Some(recipe))));
        let difference = compute_mean_error(&w4a4_logprobs, &w4a16_logprobs);
        assert!(difference > 0.003, "{family}: {difference}");
        assert!(difference < 0.1, "{family}: {difference}");

        let mut policy = create_policy(&testkit::create_model(family), LoadOptions::new_w4a4(recipe));
        policy.train_step();
        assert_zero_mismatch(&mut policy);
    }
}

fn updated_weights_have_zero_mismatch<D: Device>(open_device: DeviceFactory<D>) {
    for (family, backward_mode) in MOE_FAMILIES.into_iter().zip([HighPrecision, Dequantized, HighPrecision]) {
        let directory = testkit::create_model(family);
        let options = LoadOptions::new_w4a4(Recipe::default());
        let mut frozen = Policy::from_directory(open_device(), directory.path(), &options, NO_LORA);
        let mut policy = create_trainable_policy(open_device(), directory.path(), options, backward_mode);
        let initial_logprobs = compute_group_logprobs(&mut policy);
        let initial_values = policy.download_parameters();
        assert_eq!(initial_logprobs, compute_group_logprobs(&mut frozen));
        policy.train_step();
        assert_ne!(compute_group_logprobs(&mut policy), initial_logprobs);
        for (index, (updated, initial)) in policy.download_parameters().iter().zip(&initial_values).enumerate() {
            assert!(updated != initial, "{family}: parameter {index} was not updated");
        }
        assert_zero_mismatch(&mut policy);
    }
}

/// The Python tests compare the CPU with transformers. Every token uses every expert, so the routing cannot differ.
fn weight_gradients_match_cpu<D: Device>(open_device: DeviceFactory<D>) {
    fn compute_gradients<D: Device>(policy: &mut Policy<D>, saved_layer_count: usize) -> Vec<Vec<f32>> {
        policy.engine.limits.saved_layer_count = Some(saved_layer_count);
        policy.accumulate_gradients(&create_group_data_with_temperature(0.7));
        policy.take_gradients()
    }
    for (family, backward_mode) in MOE_FAMILIES.into_iter().zip([Dequantized, HighPrecision, Dequantized]) {
        let directory = testkit::create_model_from_config(&testkit::create_smooth_config(family));
        let mut cpu_policy =
            create_trainable_policy(Cpu::new(), directory.path(), LoadOptions::new_w4a16(), backward_mode);
        let mut policy =
            create_trainable_policy(open_device(), directory.path(), LoadOptions::new_w4a16(), backward_mode);
        let gradients = compute_gradients(&mut policy, 9);
        for (index, (actual, expected)) in gradients.iter().zip(&compute_gradients(&mut cpu_policy, 9)).enumerate() {
            let error = compute_relative_error(actual, expected);
            assert!(error < 0.03, "{family}: parameter {index} has a relative error of {error}");
        }
        let recomputed = run_with_threads(3, || compute_gradients(&mut policy, 0));
        assert!(recomputed == gradients, "{family}: the gradients are not deterministic");
    }
}

/// The task is to count in steps of 3. When only the experts train, their updates must reach the NVFP4 weights.
fn small_moe_model_learns<D: Device>(open_device: DeviceFactory<D>) {
    const TARGET_COUNT: f32 = 99.0;
    let directory = testkit::create_model("granitemoe");
    let create_datum = |first_token: u32| {
        Datum::new((0..34).map(|index| (first_token + 3 * index) % 99).collect(), 1).with_temperature(0.5)
    };
    let data = add_indices((0..3).map(create_datum));
    for (backward_mode, trains_only_experts) in [(Dequantized, false), (Dequantized, true), (HighPrecision, true)] {
        let options = LoadOptions::new_w4a4(Recipe::default());
        let mut policy = create_trainable_policy(open_device(), directory.path(), options, backward_mode);
        let losses = [(); 20].map(|()| {
            let mut loss = 0.0;
            let mut cross_entropy = |_: &IndexedDatum, scores: &[TokenScore]| {
                loss -= get_logprobs(scores).iter().sum::<f32>() / TARGET_COUNT;
                vec![TokenGradient { logprob: -1.0 / TARGET_COUNT, entropy: 0.0 }; scores.len()]
            };
            policy.engine.forward_backward(policy.adapter, &data, &mut cross_entropy).unwrap();
            for parameter in policy.engine.get_parameters_mut(policy.adapter).unwrap().1 {
                if trains_only_experts && parameter.spec().group_count() == 1 {
                    parameter.state = None;
                }
            }
            policy.apply_gradients(AdamWConfig { lr: 1e-2, ..AdamWConfig::default() });
            loss
        });
        let case = format!("{backward_mode:?}, only experts: {trains_only_experts}: {losses:?}");
        assert!(losses[0] > 4.5, "{case}");
        assert!(losses[19] < 0.5, "{case}");
    }
}

fn weight_decay_skips_norm_weights<D: Device>(open_device: DeviceFactory<D>) {
    const NORM_WEIGHT_SIZE: usize = 128;
    let directory = testkit::create_model("qwen3_moe");
    let mut policy = create_trainable_policy(open_device(), directory.path(), LoadOptions::new_w4a16(), Dequantized);
    let initial_values = policy.download_parameters();
    policy.apply_gradients(AdamWConfig { lr: 0.5, weight_decay: 1.0, ..AdamWConfig::default() });
    for (updated, initial) in policy.download_parameters().into_iter().zip(initial_values) {
        let scale = if initial.len() == NORM_WEIGHT_SIZE { 1.0 } else { 0.5 };
        assert!(updated.into_iter().eq(initial.into_iter().map(|value| value * scale)));
    }
}

fn saved_model_matches_trained_policy<D: Device>(open_device: DeviceFactory<D>) {
    for family in testkit::FAMILIES {
        let mut options = if MOE_FAMILIES.contains(&family) {
            LoadOptions::new_w4a4(Recipe::Plain)
        } else {
            LoadOptions::new_w4a16()
        };
        options.metadata.exclusions.first_layer_count = 1;
        let mut serving_options = LoadOptions::default();
        serving_options.metadata.activation_recipe = options.metadata.activation_recipe;
        // The second iteration starts from the NVFP4 model that the first one saves.
        let directories = [testkit::create_model(family), TempDir::new().unwrap(), TempDir::new().unwrap()];
        for [source, destination] in directories.array_windows() {
            let mut policy = create_trainable_policy(open_device(), source.path(), options.clone(), Dequantized);
            policy.train_step();
            policy.engine.save_model(destination.path()).unwrap();
            let mut served = Policy::from_directory(open_device(), destination.path(), &serving_options, NO_LORA);
            assert_eq!(compute_group_logprobs(&mut served), compute_group_logprobs(&mut policy), "{family}");
            assert_eq!(served.engine.model().weight_bytes(), policy.engine.model().weight_bytes());
        }
    }
}

fn resumed_full_weight_training_is_bitwise_identical<D: Device>(open_device: DeviceFactory<D>) {
    let directory = testkit::create_model("granitemoe");
    let create_policy = || {
        create_trainable_policy(
            open_device(),
            directory.path(),
            LoadOptions::new_w4a4(Recipe::default()),
            HighPrecision,
        )
    };
    let mut uninterrupted = create_policy();
    uninterrupted.train_step();
    let checkpoint = uninterrupted.save_checkpoint();
    let mut resumed = create_policy();
    // Loading must discard these gradients.
    resumed.accumulate_gradients(&create_group_data());
    resumed.load_checkpoint(checkpoint.path()).unwrap();
    uninterrupted.train_step();
    resumed.train_step();
    assert!(uninterrupted.download_parameters() == resumed.download_parameters());

    let error = Policy::from_family(open_device(), "granitemoe", 4).load_checkpoint(checkpoint.path()).unwrap_err();
    let message = format_error_chain(&error);
    assert!(message.contains("holds full weights"), "{message}");
    std::fs::write(checkpoint.path().join("second_moment.safetensors"), "").unwrap();
    assert!(resumed.load_checkpoint(checkpoint.path()).is_err());
    assert!(uninterrupted.download_parameters() == resumed.download_parameters());
}

fn snapshot_preserves_initial_policy<D: Device>(open_device: DeviceFactory<D>) {
    let directory = testkit::create_model("qwen3_moe");
    let mut policy = create_trainable_policy(open_device(), directory.path(), LoadOptions::new_w4a16(), Dequantized);
    let data = create_group_data();
    let initial_scores = policy.score_data(&data);
    let reference = policy.engine.snapshot_base_weights().unwrap();
    policy.train_step();
    let trained_scores = policy.score_data(&data);
    assert_ne!(trained_scores, initial_scores);
    assert_eq!(policy.engine.score(reference, &data).unwrap(), initial_scores);
    assert_eq!(policy.score_data(&data), trained_scores);
}
