//! Determinism on a fully occupied GPU. Races between warps or overlapping kernels appear only under that load.

use checkpoint::peft::AdapterMetadata;
use common::RngKey;
use cuda::Cuda;
use distributed::ParallelConfig;
use model::{MatrixRequest, Model, ModelConfig, WeightRole, WeightSource};
use nvfp4::Recipe;
use ops::{Device, Matrix};
use serde_json::{Value, json};

use crate::fixtures::{convert_to_data, create_group_requests, create_prompt};
use crate::glm::create_glm_config;
use crate::policy::Policy;

/// Weights that the device generates, for models that are too large to write to a file.
struct RandomWeights;

impl<D: Device> WeightSource<D> for RandomWeights {
    fn load_matrix(&self, device: &D, request: &MatrixRequest) -> model::Result<Matrix<D>> {
        // A large embedding and a small attention output keep tokens distinct, so that they use different experts.
        let standard_deviation = match request.spec.role {
            WeightRole::Embedding => 1.0,
            WeightRole::AttentionOutput => 0.002,
            _ => 0.02,
        };
        let key = RngKey::new(0).fold_in_name(&request.get_first_local_tensor_name());
        let mut matrix = device.allocate_matrix(request.shape, request.format())?;
        device.randomize_matrix(&mut matrix, key, standard_deviation)?;
        Ok(matrix)
    }
}

/// Asserts, for both sets of GPU kernels, that the train-inference mismatch is 0 and that five runs give the same
/// completions and gradients.
fn assert_gpu_is_deterministic(
    config: &Value,
    prompts: &[Vec<u32>],
    group_size: usize,
    get_max_tokens: fn(usize) -> usize,
) {
    for open_device in [Cuda::new, Cuda::portable] {
        let config = ModelConfig::from_json(config).unwrap();
        let metadata =
            AdapterMetadata { base_model: "random".into(), recipe: Some(Recipe::Plain), ..AdapterMetadata::default() };
        let model = Model::load(open_device().unwrap(), ParallelConfig::SINGLE_RANK, config, &RandomWeights, metadata);
        let mut policy = Policy::from_model(model.unwrap(), 16);
        let requests = create_group_requests(policy.adapter, prompts, group_size, get_max_tokens);
        let mut run_step = || {
            let completions = policy.generate_batch(&requests);
            policy.accumulate_gradients_on_policy(&convert_to_data(&requests, &completions), &completions);
            (completions, policy.take_gradients())
        };
        let expected = run_step();
        for repetition in 1..=4 {
            assert!(run_step() == expected, "repetition {repetition} differs");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gqa_is_deterministic_on_saturated_gpu() {
    let config = json!({
        "model_type": "qwen3_moe", "num_hidden_layers": 3, "hidden_size": 2048, "vocab_size": 5000, "head_dim": 128,
        "num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
        "moe_intermediate_size": 768, "max_position_embeddings": 2048,
    });
    let prompts: Vec<_> =
        (0..32).map(|index| create_prompt(index, [200, 500, 1000, 300][index as usize % 4])).collect();
    assert_gpu_is_deterministic(&config, &prompts, 4, |index| 20 + index % 50);
}

/// The attention has the size of GLM-5.2's, and the contexts exceed `index_topk`.
#[test]
#[ignore = "needs a GPU"]
fn mla_is_deterministic_on_saturated_gpu() {
    let config = create_glm_config(json!({
        "hidden_size": 1024, "num_attention_heads": 64, "kv_lora_rank": 512, "qk_nope_head_dim": 192, "v_head_dim": 256,
        "index_n_heads": 32, "index_topk": 2048, "n_routed_experts": 256, "num_experts_per_tok": 8,
        "max_position_embeddings": 16_384,
    }));
    let prompts = [2030, 300, 9000, 2500].map(|length| create_prompt(length as u64, length));
    assert_gpu_is_deterministic(&config, &prompts, 8, |index| 20 + index);
}
