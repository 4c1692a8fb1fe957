//! Loading and running models on the shape-only device.

use checkpoint::peft::{AdapterMetadata, LoraRankConfig};
use common::RngKey;
use distributed::ParallelConfig;
use halfbyte_model::{
    AdapterMode, AdapterSource, BackwardMode, ForwardMode, LoraAdapter, LoraTargets, Model, ModelBatch, ModelConfig,
    ShapeOnlyWeights,
};
use ops::meta::MetaDevice;
use ops::prelude::*;
use ops::{Batch, DeviceProfile, Shard};

use crate::fixtures::create_full_size_glm_config;

fn create_device(world_size: usize) -> MetaDevice {
    let profile = DeviceProfile { default_batch_tokens: 64, supports_graphs: false, get_workspace_bytes: |_| 0 };
    MetaDevice::new(profile, Shard { index: 0, count: world_size })
}

fn load_quantized(config: ModelConfig, parallel_config: ParallelConfig) -> Model<MetaDevice> {
    let metadata = AdapterMetadata { recipe: Some(nvfp4::Recipe::default()), ..AdapterMetadata::default() };
    let device = create_device(parallel_config.world_size);
    Model::load(device, parallel_config, config, &ShapeOnlyWeights::default(), metadata).unwrap()
}

fn load_adapter(model: &Model<MetaDevice>, mode: AdapterMode) -> LoraAdapter<MetaDevice> {
    let source = AdapterSource::Random {
        targets: LoraTargets { mlp: true, attention: true, shared_outer: false },
        rank_config: LoraRankConfig { rank: 16, alpha: 32.0 },
        key: RngKey::new(0),
        b_bound: 0.0,
    };
    LoraAdapter::load(model, &source, mode).unwrap()
}

#[test]
fn meta_twin_allocates_as_much_as_its_model() {
    let glm_parallel_config = ParallelConfig { world_size: 8, tp_size: 8, ep_size: 8, etp_size: 1 };
    let mut models = vec![load_quantized(create_full_size_glm_config(), glm_parallel_config)];
    for family in testkit::FAMILIES {
        let config = ModelConfig::from_json(&testkit::create_config(family)).unwrap();
        let mut model = load_quantized(config, ParallelConfig::SINGLE_RANK);
        model.unfreeze_weights(&ShapeOnlyWeights::default(), BackwardMode::default()).unwrap();
        models.push(model);
    }
    for model in models {
        let twin = model.create_meta_twin(create_device(model.rank().config.world_size)).unwrap();
        assert_eq!(twin.weight_bytes(), model.weight_bytes());
        assert_eq!(twin.device().allocated_bytes(), model.device().allocated_bytes());
        assert_eq!(twin.metadata(), model.metadata());
    }
}

#[test]
fn inference_adapter_holds_no_master_weights() {
    let config = ModelConfig::from_json(&testkit::create_config("qwen3_moe")).unwrap();
    let model = load_quantized(config, ParallelConfig::SINGLE_RANK);
    let model_bytes = model.device().allocated_bytes();
    let inference_adapter = load_adapter(&model, AdapterMode::Inference);
    let inference_bytes = model.device().allocated_bytes() - model_bytes;
    let training_adapter = load_adapter(&model, AdapterMode::Training);
    let training_bytes = model.device().allocated_bytes() - model_bytes - inference_bytes;
    assert_eq!(inference_adapter.iter_parameters().count(), 0);
    assert_eq!(training_bytes - inference_bytes, 2 * training_adapter.weight_bytes());
}

#[test]
fn training_step_frees_all_activations_under_every_parallel_config() {
    let tokens = [1; 40];
    let mut batch = Batch::default();
    batch.push_tree_node(&tokens, None);
    for family in testkit::FAMILIES {
        let config = ModelConfig::from_json(&testkit::create_divisible_config(family, false)).unwrap();
        for parallel_config in [1, 4].into_iter().flat_map(|world_size| config.list_parallel_configs(world_size)) {
            let model = load_quantized(config.clone(), parallel_config);
            let device = model.device();
            let mut adapter = load_adapter(&model, AdapterMode::Training);
            for parameter in adapter.iter_parameters_mut() {
                parameter.get_or_allocate_state(device).unwrap();
            }
            let model_batch = ModelBatch {
                metadata: &model.upload_batch(&batch, tokens.len()).unwrap(),
                page_table: &device.upload(&batch.build_page_table(), 1).unwrap(),
                dp_token_counts: &vec![tokens.len(); parallel_config.dp_size()],
            };
            let resident_bytes = device.allocated_bytes();
            let output = model.forward(&adapter, model_batch, ForwardMode::Train { saved_layer_count: 1 }).unwrap();
            assert_eq!(output.hidden_states.row_count(), tokens.len());
            model.backward(&mut adapter, model_batch, output.activations, output.hidden_states).unwrap();
            assert_eq!(device.allocated_bytes(), resident_bytes, "{family}, {parallel_config}");
        }
    }
}
