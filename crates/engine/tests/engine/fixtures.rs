//! Models, adapters, requests and training data.

use std::collections::BTreeMap;
use std::path::Path;

use checkpoint::peft::{AdapterMetadata, LoraRankConfig};
use checkpoint::{ModelRepository, StoredTensor, TensorReader};
use common::RngKey;
use distributed::ParallelConfig;
use halfbyte_engine::{AdapterId, Completion, Datum, GenerationRequest, SamplingParams, TokenGradient, TokenScore};
use model::{AdapterSource, BackwardMode, CheckpointWeights, LoraTargets, Model, ModelConfig};
use nvfp4::Recipe;
use ops::Device;

use crate::support::sample_token_ids;

pub const MOE_FAMILIES: [&str; 3] = ["granitemoe", "qwen3_moe", "glm_moe_dsa"];

/// A datum whose loss input is its index.
pub type IndexedDatum = Datum<usize>;

/// How a test loads a model. The default is frozen bf16 weights on a single rank.
#[derive(Clone)]
pub struct LoadOptions {
    pub metadata: AdapterMetadata,
    pub parallel_config: ParallelConfig,
    pub backward_mode: Option<BackwardMode>,
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self { metadata: AdapterMetadata::default(), parallel_config: ParallelConfig::SINGLE_RANK, backward_mode: None }
    }
}

impl LoadOptions {
    /// Quantizes the experts' weights with `recipe`.
    pub fn from_recipe(recipe: Option<Recipe>) -> Self {
        Self { metadata: AdapterMetadata { recipe, ..AdapterMetadata::default() }, ..Self::default() }
    }

    /// Quantizes the experts' weights with the default recipe.
    pub fn new_w4a16() -> Self {
        Self::from_recipe(Some(Recipe::default()))
    }

    /// Quantizes the experts' weights and activations with `recipe`.
    pub fn new_w4a4(recipe: Recipe) -> Self {
        let mut options = Self::from_recipe(Some(recipe));
        options.metadata.activation_recipe = Some(recipe);
        options
    }

    pub fn with_parallel_config(self, parallel_config: ParallelConfig) -> Self {
        Self { parallel_config, ..self }
    }

    /// Selects full-weight training.
    pub fn with_backward_mode(self, backward_mode: BackwardMode) -> Self {
        Self { backward_mode: Some(backward_mode), ..self }
    }

    pub fn load_model<D: Device>(&self, device: D, directory: &Path) -> Model<D> {
        let repository = ModelRepository::open(directory.to_str().unwrap()).unwrap();
        let config = ModelConfig::read(&repository).unwrap();
        let weights = CheckpointWeights::new(TensorReader::from_repository(&repository).unwrap());
        let metadata = AdapterMetadata { base_model: repository.name().into(), ..self.metadata.clone() };
        let mut model = Model::load(device, self.parallel_config, config, &weights, metadata).unwrap();
        if let Some(backward_mode) = self.backward_mode {
            model.unfreeze_weights(&weights, backward_mode).unwrap();
        }
        model
    }
}

/// Describes an adapter whose A and B are non-zero and differ between experts.
///
/// So that the tests cover all LoRA targets, attention is targeted unless `lora_rank` is a multiple of 8, and the
/// experts share their outer matrices if `lora_rank` is odd.
pub fn create_adapter_source(lora_rank: usize) -> AdapterSource {
    AdapterSource::Random {
        targets: LoraTargets { mlp: true, attention: !lora_rank.is_multiple_of(8), shared_outer: lora_rank % 2 == 1 },
        rank_config: LoraRankConfig { rank: lora_rank, alpha: 2.0 * lora_rank as f64 },
        key: RngKey::new(1),
        b_bound: 0.05,
    }
}

pub fn create_prompt(seed: u64, token_count: usize) -> Vec<u32> {
    sample_token_ids(RngKey::new(seed), token_count)
}

/// Creates a request with the default sampling parameters.
pub fn create_request(adapter: AdapterId, prompt: &[u32], max_tokens: usize, rng_key: RngKey) -> GenerationRequest {
    GenerationRequest { adapter, prompt: prompt.into(), max_tokens, sampling_params: Default::default(), rng_key }
}

/// Creates `group_size` requests for each of `prompts`. Request `i` samples up to `get_max_tokens(i)` tokens.
pub fn create_group_requests(
    adapter: AdapterId,
    prompts: &[Vec<u32>],
    group_size: usize,
    get_max_tokens: impl Fn(usize) -> usize,
) -> Vec<GenerationRequest> {
    let create_member = |index: usize| {
        create_request(adapter, &prompts[index / group_size], get_max_tokens(index), RngKey::new(index as u64))
    };
    (0..prompts.len() * group_size).map(create_member).collect()
}

pub fn set_sampling_params(requests: &mut [GenerationRequest], sampling_params: &SamplingParams) {
    requests.iter_mut().for_each(|request| request.sampling_params = sampling_params.clone().into());
}

pub fn add_indices(data: impl IntoIterator<Item = Datum>) -> Vec<IndexedDatum> {
    data.into_iter().enumerate().map(|(index, datum)| datum.with_loss_inputs(index)).collect()
}

/// Returns one datum per request, whose targets are the tokens of its completion.
pub fn convert_to_data(requests: &[GenerationRequest], completions: &[Completion]) -> Vec<IndexedDatum> {
    add_indices(requests.iter().zip(completions).map(|(request, completion)| {
        Datum::new([&request.prompt[..], &completion.tokens].concat(), request.prompt.len())
            .with_temperature(request.sampling_params.temperature)
    }))
}

/// Returns two groups whose prompts share a prefix. One sequence occurs twice.
pub fn create_group_data() -> Vec<IndexedDatum> {
    add_indices((0..7).map(|index: u64| {
        let completion = create_prompt(10 + index % 6, 5 + 11 * (index % 6) as usize);
        Datum::new([create_prompt(0, 30), create_prompt(1 + index % 2, 41), completion].concat(), 71)
    }))
}

pub fn create_group_data_with_temperature(temperature: f32) -> Vec<IndexedDatum> {
    create_group_data().into_iter().map(|datum| datum.with_temperature(temperature)).collect()
}

/// A linear loss whose gradients differ by datum and position.
pub fn compute_random_gradients(datum: &IndexedDatum, scores: &[TokenScore]) -> Vec<TokenGradient> {
    let gradients = RngKey::new(datum.loss_inputs as u64).sample_uniform(scores.len(), 1.0);
    gradients.into_iter().map(|gradient| TokenGradient { logprob: gradient, entropy: gradient / 4.0 }).collect()
}

/// Returns a loss whose gradient with respect to every log-probability is `logprob`.
pub fn create_constant_loss(logprob: f32) -> impl FnMut(&IndexedDatum, &[TokenScore]) -> Vec<TokenGradient> {
    move |_, scores| vec![TokenGradient { logprob, entropy: 0.0 }; scores.len()]
}

pub fn get_logprobs(scores: &[TokenScore]) -> Vec<f32> {
    scores.iter().map(|score| score.logprob).collect()
}

pub fn get_sampled_logprobs(completions: &[Completion]) -> Vec<Vec<f32>> {
    completions.iter().map(|completion| completion.logprobs.clone()).collect()
}

pub fn compute_mean_error(actual: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(actual.len(), expected.len());
    actual.iter().zip(expected).map(|(actual, expected)| (actual - expected).abs()).sum::<f32>() / actual.len() as f32
}

pub fn run_with_threads<T: Send>(thread_count: usize, work: impl FnOnce() -> T + Send) -> T {
    rayon::ThreadPoolBuilder::new().num_threads(thread_count).build().unwrap().install(work)
}

#[derive(PartialEq)]
pub struct StoredValues {
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

pub fn read_tensors(path: &Path) -> BTreeMap<String, StoredValues> {
    let reader = TensorReader::open(path).unwrap();
    let read_tensor = |StoredTensor { spec, .. }: StoredTensor| {
        let values = reader.read_tensor(&spec.name, &spec.shape).unwrap();
        (spec.name, StoredValues { shape: spec.shape, values })
    };
    reader.iter_stored_tensors().map(read_tensor).collect()
}

/// Reads all files below `directory`, by file name.
pub fn read_files(directory: &Path) -> BTreeMap<String, Vec<u8>> {
    let mut files = BTreeMap::new();
    for path in std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            files.extend(read_files(&path));
        } else {
            files.insert(path.file_name().unwrap().to_string_lossy().into_owned(), std::fs::read(path).unwrap());
        }
    }
    files
}
