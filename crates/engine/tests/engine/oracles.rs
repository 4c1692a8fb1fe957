//! Comparisons with the float32 results of transformers and PEFT. The tolerances are those of the oracles' README.

use std::collections::BTreeMap;
use std::path::Path;

use cpu::Cpu;
use distributed::ParallelConfig;
use halfbyte_engine::{AdamWConfig, Datum};
use nvfp4::Recipe;
use ops::Device;
use safetensors::SafeTensors;

use crate::fixtures::{
    IndexedDatum, LoadOptions, StoredValues, add_indices, compute_mean_error, create_constant_loss, read_tensors,
};
use crate::policy::{NO_LORA, Policy};
use crate::ranks::{TP2_EP4, create_parallel_config, run_with_engine};
use crate::support::{DeviceFactory, compute_relative_error, get_oracle_directory, test_on_every_device};

test_on_every_device!(logprobs_and_gradients_match_committed_reference);

test_on_every_device!(
    #[ignore = "needs HALFBYTE_ORACLES"]
    oracle_models_match
);

const LOGPROB_TOLERANCE: f32 = 0.08;
const GRADIENT_TOLERANCE: f64 = 0.1;

/// The content of an `expected.safetensors` file.
struct Oracle {
    bytes: Vec<u8>,
}

impl Oracle {
    fn read(directory: &Path) -> Self {
        Self { bytes: std::fs::read(directory.join("expected.safetensors")).unwrap() }
    }

    fn get_values<T: bytemuck::Pod>(&self, name: &str) -> Vec<T> {
        bytemuck::pod_collect_to_vec(SafeTensors::deserialize(&self.bytes).unwrap().tensor(name).unwrap().data())
    }

    /// Returns the rest of each tensor name that starts with `prefix`.
    fn list_suffixes(&self, prefix: &str) -> Vec<String> {
        let tensors = SafeTensors::deserialize(&self.bytes).unwrap();
        tensors.names().into_iter().filter_map(|name| name.strip_prefix(prefix)).map(String::from).collect()
    }

    fn get_tokens(&self) -> Vec<u32> {
        self.get_values::<i64>("input_ids").into_iter().map(|token| token as u32).collect()
    }

    fn create_data(&self) -> Vec<IndexedDatum> {
        add_indices([Datum::new(self.get_tokens(), 1)])
    }

    /// `variant` is `base` or `adapter`.
    fn assert_logprobs_match<D: Device>(&self, policy: &mut Policy<D>, variant: &str) {
        let expected = self.get_values(&format!("{variant}.logprobs"));
        let error = compute_mean_error(&policy.compute_logprobs(&self.create_data()), &expected);
        println!("  {variant}: the mean log-probability error is {error:.4}");
        assert!(error < LOGPROB_TOLERANCE);
    }

    /// Compares the experts that the routers select, and the keys that the indexers select.
    fn assert_topk_matches<D: Device>(&self, policy: &Policy<D>, variant: &str) {
        let model = policy.engine.model();
        let activations = policy.compute_activations(&self.get_tokens());
        let moe_layers: Vec<_> =
            (0..).zip(&model.config().layers).filter(|(_, layer)| layer.get_moe_config().is_some()).collect();
        assert_eq!(activations.get_topk_ids().len(), moe_layers.len());
        for ((layer_index, _), topk_ids) in moe_layers.into_iter().zip(activations.get_topk_ids()) {
            let mut actual = model.device().download(topk_ids).unwrap();
            actual.chunks_mut(topk_ids.column_count()).for_each(<[u32]>::sort_unstable);
            assert_eq!(actual, self.get_values::<u32>(&format!("{variant}.route.{layer_index}")));
        }

        let topk_keys = activations.get_topk_keys();
        let indexer_layers = self.list_suffixes(&format!("{variant}.index."));
        assert_eq!(indexer_layers.is_empty(), topk_keys.is_empty());
        for layer_index in indexer_layers {
            // Slots equal positions in this batch. The oracle pads with -1.
            let keys = topk_keys[layer_index.parse::<usize>().unwrap()];
            let is_padding = |index: usize| index % keys.column_count() > index / keys.column_count();
            let slots = model.device().download(keys).unwrap().into_iter().enumerate();
            let actual: Vec<_> = slots.map(|(index, slot)| if is_padding(index) { -1 } else { slot as i32 }).collect();
            assert_eq!(actual, self.get_values::<i32>(&format!("{variant}.index.{layer_index}")));
        }
    }

    /// Accumulates the gradient of the mean cross-entropy.
    fn accumulate_gradients<D: Device>(&self, policy: &mut Policy<D>) {
        let data = self.create_data();
        let mut loss = create_constant_loss(-1.0 / data[0].targets.len() as f32);
        policy.engine.forward_backward(policy.adapter, &data, &mut loss).unwrap();
    }

    /// `gradients` has the keys and the layout of the PEFT adapter.
    fn assert_gradients_match(&self, gradients: BTreeMap<String, StoredValues>) {
        assert_eq!(gradients.len(), self.list_suffixes("grad.").len());
        let mut max_error = 0.0;
        for (key, gradient) in gradients {
            let error = compute_relative_error(&gradient.values, &self.get_values(&format!("grad.{key}")));
            assert!(error < GRADIENT_TOLERANCE, "{key} has a relative error of {error}");
            max_error = error.max(max_error);
        }
        println!("  the maximum gradient error is {max_error:.4}");
    }

    /// Replaces the LoRA weights by their gradients, so that saving the adapter converts those to PEFT's layout.
    fn assert_single_rank_gradients_match<D: Device>(&self, policy: &mut Policy<D>) {
        self.accumulate_gradients(policy);
        for parameter in policy.engine.get_parameters_mut(policy.adapter).unwrap().1 {
            parameter.values = parameter.state.take().unwrap().gradient;
        }
        self.assert_gradients_match(read_peft_weights(policy));
    }
}

fn read_peft_weights<D: Device>(policy: &mut Policy<D>) -> BTreeMap<String, StoredValues> {
    read_tensors(&policy.save_adapter().path().join("adapter_model.safetensors"))
}

/// `reference/generate.py` wrote these results. The base weights are not stored, because `testkit` recreates them.
fn logprobs_and_gradients_match_committed_reference<D: Device>(open_device: DeviceFactory<D>) {
    for family in ["qwen3_moe", "glm_moe_dsa"] {
        println!("{family}");
        let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference").join(family);
        let oracle = Oracle::read(&directory);
        let model_directory =
            testkit::create_model_from_config(&common::read_json(&directory.join("config.json")).unwrap());
        let mut policy =
            Policy::from_directory(open_device(), model_directory.path(), &LoadOptions::default(), NO_LORA);
        oracle.assert_logprobs_match(&mut policy, "base");
        policy.switch_adapter(&directory.join("adapter"));
        oracle.assert_logprobs_match(&mut policy, "adapter");
        oracle.assert_single_rank_gradients_match(&mut policy);
    }
}

fn oracle_models_match<D: Device>(open_device: DeviceFactory<D>) {
    for (family, adapter_name) in [
        ("granitemoe", "adapter"),
        ("qwen3_moe", "adapter"),
        ("qwen3_moe", "adapter_per_expert"),
        ("glm_moe_dsa", "adapter"),
    ] {
        let directory = get_oracle_directory().join("models").join(family);
        let oracle = Oracle::read(&directory);
        for recipe in [Some(Recipe::Plain), None] {
            println!("{family}, {adapter_name}, {recipe:?}");
            let mut policy =
                Policy::from_directory(open_device(), &directory, &LoadOptions::from_recipe(recipe), NO_LORA);
            oracle.assert_logprobs_match(&mut policy, "base");
            oracle.assert_topk_matches(&policy, "base");
            policy.switch_adapter(&directory.join(adapter_name));
            oracle.assert_logprobs_match(&mut policy, "adapter");
            oracle.assert_topk_matches(&policy, "adapter");
            oracle.assert_single_rank_gradients_match(&mut policy);
        }
    }
}

/// Recovers the unsharded gradients from an optimizer step that subtracts `g / (|g| + 1)` for each gradient `g`.
fn recover_gradients(policy: &mut Policy<Cpu>) -> BTreeMap<String, StoredValues> {
    let mut tensors = read_peft_weights(policy);
    policy.apply_gradients(AdamWConfig { lr: 1.0, eps: 1.0, max_grad_norm: 1e9, ..AdamWConfig::default() });
    for (tensor, updated) in tensors.values_mut().zip(read_peft_weights(policy).into_values()) {
        for (value, updated_value) in tensor.values.iter_mut().zip(updated.values) {
            let update = *value - updated_value;
            *value = update / (1.0 - update.abs());
        }
    }
    tensors
}

#[test]
#[ignore = "needs HALFBYTE_ORACLES"]
fn oracle_gradients_match_on_several_ranks() {
    // These models are too small for ETP, and the last one also for TP.
    let expert_parallel = create_parallel_config(4, 1, 4, 1);
    for (family, parallel_config) in [("granitemoe", TP2_EP4), ("qwen3_moe", TP2_EP4), ("glm_moe_dsa", expert_parallel)]
    {
        let directory = get_oracle_directory().join("models").join(family);
        let oracle = Oracle::read(&directory);
        for parallel_config in [ParallelConfig::SINGLE_RANK, parallel_config] {
            println!("{family}, {parallel_config}");
            let options = LoadOptions::from_recipe(Some(Recipe::Plain)).with_parallel_config(parallel_config);
            run_with_engine(&directory, &options, |engine| {
                let mut policy = Policy::from_engine(engine, NO_LORA);
                policy.switch_adapter(&directory.join("adapter"));
                oracle.accumulate_gradients(&mut policy);
                oracle.assert_gradients_match(recover_gradients(&mut policy));
            });
        }
    }
}
