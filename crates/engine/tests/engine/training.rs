//! Gradients, the optimizer and checkpoints on a single rank.

use std::path::Path;

use common::{ErrorKind, HasErrorKind};
use cpu::Cpu;
use halfbyte_engine::{AdamWConfig, Datum, Error};
use ops::Device;

use crate::fixtures::{
    LoadOptions, MOE_FAMILIES, add_indices, compute_mean_error, compute_random_gradients, create_constant_loss,
    create_group_data, create_group_data_with_temperature, create_prompt,
};
use crate::policy::Policy;
use crate::support::{DeviceFactory, compute_relative_error, test_on_every_device};

test_on_every_device!(
    gradients_match_finite_differences,
    shared_prefix_gradient_is_sum_over_sequences,
    adamw_matches_float64,
    non_finite_gradient_leaves_weights_unchanged,
    resumed_adapter_training_is_bitwise_identical,
);

/// The test takes central differences in the direction of the gradient.
fn gradients_match_finite_differences<D: Device>(open_device: DeviceFactory<D>) {
    for family in testkit::FAMILIES {
        let directory = testkit::create_model_from_config(&testkit::create_smooth_config(family));
        let mut policy = Policy::from_directory(open_device(), directory.path(), &LoadOptions::new_w4a16(), 20);
        let data = create_group_data_with_temperature(0.7);
        policy.accumulate_gradients(&data);
        let initial_values = policy.download_parameters();
        let gradients = policy.take_gradients();
        let squared_norm: f64 = gradients.iter().flatten().map(|&gradient| f64::from(gradient).powi(2)).sum();
        let mut compute_loss = |step_size: f32| -> f64 {
            let (device, parameters) = policy.engine.get_parameters_mut(policy.adapter).unwrap();
            for ((parameter, values), gradient) in parameters.into_iter().zip(&initial_values).zip(&gradients) {
                let perturbed: Vec<_> =
                    values.iter().zip(gradient).map(|(value, gradient)| value + step_size * gradient).collect();
                device.write_tensor(&mut parameter.values, &perturbed).unwrap();
            }
            policy.engine.copy_master_to_model_weights(policy.adapter).unwrap();
            let scores = policy.score_data(&data);
            let terms = data
                .iter()
                .zip(&scores)
                .flat_map(|(datum, scores)| compute_random_gradients(datum, scores).into_iter().zip(scores));
            terms
                .map(|(weight, score)| f64::from(weight.logprob * score.logprob + weight.entropy * score.entropy))
                .sum()
        };
        // With this step size, the change in the loss is much larger than its rounding error.
        let step_size = (12.0 / squared_norm) as f32;
        let ratio = (compute_loss(step_size) - compute_loss(-step_size)) / (2.0 * f64::from(step_size) * squared_norm);
        assert!((ratio - 1.0).abs() < 0.05, "{family}: the ratio is {ratio}");
    }
}

fn shared_prefix_gradient_is_sum_over_sequences<D: Device>(open_device: DeviceFactory<D>) {
    for family in MOE_FAMILIES {
        let mut policy = Policy::from_family(open_device(), family, 8);
        let mut compute_gradients = |max_batch_tokens, saved_layer_count| {
            policy.engine.limits.max_batch_tokens = max_batch_tokens;
            policy.engine.limits.saved_layer_count = saved_layer_count;
            let output = policy.accumulate_gradients(&create_group_data());
            (output.token_count, policy.take_gradients())
        };
        let (shared_token_count, shared_gradients) = compute_gradients(1000, None);
        let (separate_token_count, separate_gradients) = compute_gradients(1, None);
        assert!(2 * shared_token_count < separate_token_count);
        for (shared, separate) in shared_gradients.iter().zip(&separate_gradients) {
            assert!(compute_relative_error(shared, separate) < 0.02, "{family}");
        }
        assert!(compute_gradients(1000, Some(1)).1 == shared_gradients, "recomputing layers changed the gradient");
    }
}

struct AdamElement {
    value: f64,
    first_moment: f64,
    second_moment: f64,
}

fn adamw_matches_float64<D: Device>(open_device: DeviceFactory<D>) {
    let mut policy = Policy::from_family(open_device(), "llama", 3);
    let config = AdamWConfig { lr: 1e-2, betas: [0.8, 0.9], eps: 1e-4, weight_decay: 0.3, max_grad_norm: 2.0 };
    let create_element = |value: f32| AdamElement { value: value.into(), first_moment: 0.0, second_moment: 0.0 };
    let mut elements: Vec<_> = policy.download_parameters().concat().into_iter().map(create_element).collect();
    for step in 1..=3 {
        policy.accumulate_gradients(&create_group_data());
        let gradients: Vec<f64> = policy.download_gradients().concat().into_iter().map(f64::from).collect();
        let gradient_norm = gradients.iter().map(|gradient| gradient * gradient).sum::<f64>().sqrt();
        assert!(gradient_norm > config.max_grad_norm);
        assert!((policy.apply_gradients(config) / gradient_norm - 1.0).abs() < 1e-5);
        for (AdamElement { value, first_moment, second_moment }, gradient) in elements.iter_mut().zip(gradients) {
            let clipped = gradient * config.max_grad_norm / gradient_norm;
            *first_moment = 0.8 * *first_moment + 0.2 * clipped;
            *second_moment = 0.9 * *second_moment + 0.1 * clipped * clipped;
            let denominator = (*second_moment / (1.0 - 0.9f64.powi(step))).sqrt() + config.eps;
            let update = *first_moment / (1.0 - 0.8f64.powi(step)) / denominator;
            *value -= config.lr * (config.weight_decay * *value + update);
        }
    }
    let expected: Vec<f32> = elements.iter().map(|element| element.value as f32).collect();
    assert!(compute_relative_error(&policy.download_parameters().concat(), &expected) < 1e-5);
    assert!(policy.download_gradients().concat().iter().all(|&gradient| gradient == 0.0));
}

fn non_finite_gradient_leaves_weights_unchanged<D: Device>(open_device: DeviceFactory<D>) {
    let mut policy = Policy::from_family(open_device(), "granitemoe", 4);
    let mut control = Policy::from_family(open_device(), "granitemoe", 4);
    policy.engine.forward_backward(policy.adapter, &create_group_data(), &mut create_constant_loss(f32::NAN)).unwrap();
    assert!(matches!(policy.engine.optim_step(policy.adapter, &AdamWConfig::default()), Err(Error::NonFiniteGradient)));
    policy.train_step();
    control.train_step();
    assert!(policy.download_parameters() == control.download_parameters());
}

fn resumed_adapter_training_is_bitwise_identical<D: Device>(open_device: DeviceFactory<D>) {
    let mut uninterrupted = Policy::from_family(open_device(), "qwen3_moe", 5);
    let mut resumed = Policy::from_family(open_device(), "qwen3_moe", 2);
    uninterrupted.train_step();
    resumed.load_checkpoint(uninterrupted.save_checkpoint().path()).unwrap();
    uninterrupted.train_step();
    resumed.train_step();
    assert!(uninterrupted.download_parameters() == resumed.download_parameters());
}

#[test]
fn workload_that_exceeds_memory_is_rejected_in_advance() {
    let mut config = testkit::create_config("llama");
    config["max_position_embeddings"] = (1u64 << 40).into();
    let directory = testkit::create_model_from_config(&config);
    let Policy { mut engine, adapter } =
        Policy::from_directory(Cpu::new(), directory.path(), &LoadOptions::default(), 2);
    engine.validate_training_memory(adapter, 128, 1000).unwrap();
    assert_eq!(engine.validate_training_memory(adapter, 128, 1 << 40).unwrap_err().kind(), ErrorKind::OutOfMemory);
}

/// At these sizes, the GPU kernels loop where they otherwise need a single iteration.
#[test]
#[ignore = "needs a GPU"]
fn wide_model_on_gpu_matches_cpu() {
    fn compute_logprobs_and_gradients<D: Device>(device: D, directory: &Path) -> (Vec<f32>, Vec<f32>) {
        let mut policy = Policy::from_directory(device, directory, &LoadOptions::new_w4a16(), 72);
        policy.accumulate_gradients(&create_group_data());
        let mut logprobs = policy.compute_logprobs(&create_group_data());
        logprobs.extend(policy.compute_logprobs(&add_indices([Datum::new(create_prompt(0, 30), 1)])));
        (logprobs, policy.take_gradients().concat())
    }
    let mut config = testkit::create_config("qwen3_moe");
    for (key, value) in [
        ("hidden_size", 4160),
        ("num_experts", 130),
        ("num_experts_per_tok", 11),
        ("num_attention_heads", 66),
        ("num_hidden_layers", 2),
    ] {
        config[key] = value.into();
    }
    config["mlp_only_layers"] = [0].into();
    let directory = testkit::create_model_from_config(&config);
    let (expected_logprobs, expected_gradients) = compute_logprobs_and_gradients(Cpu::new(), directory.path());
    let (logprobs, gradients) = compute_logprobs_and_gradients(cuda::Cuda::new().unwrap(), directory.path());
    let logprob_error = compute_mean_error(&logprobs, &expected_logprobs);
    let gradient_error = compute_relative_error(&gradients, &expected_gradients);
    assert!(logprob_error < 0.02, "the mean log-probability error is {logprob_error}");
    assert!(gradient_error < 0.05, "the relative gradient error is {gradient_error}");
}
