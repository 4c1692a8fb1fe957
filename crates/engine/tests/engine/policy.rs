//! An engine with the adapter under test.

use std::path::Path;

use checkpoint::peft::AdapterLayout;
use distributed::RpcChannel;
use halfbyte_engine::{
    AdamWConfig, AdapterId, Completion, Engine, GenerationRequest, TokenGradient, TokenScore, TrainingOutput,
};
use model::{Activations, AdapterMode, AdapterSource, ForwardMode, Model, ModelBatch};
use ops::{Batch, Device};
use tempfile::TempDir;

use crate::fixtures::{
    IndexedDatum, LoadOptions, compute_random_gradients, create_adapter_source, create_group_data, get_logprobs,
};

/// The `lora_rank` that selects the model's weights instead of an adapter.
pub const NO_LORA: usize = 0;

pub struct Policy<D: Device> {
    pub engine: Engine<D>,
    pub adapter: AdapterId,
}

impl<D: Device> Policy<D> {
    /// Adds the adapter of [`create_adapter_source`] for training, unless `lora_rank` is [`NO_LORA`].
    pub fn from_engine(mut engine: Engine<D>, lora_rank: usize) -> Self {
        let adapter = match lora_rank {
            NO_LORA => AdapterId::BASE,
            _ => engine.add_adapter(&create_adapter_source(lora_rank), AdapterMode::Training).unwrap(),
        };
        Self { engine, adapter }
    }

    pub fn from_model(model: Model<D>, lora_rank: usize) -> Self {
        Self::from_engine(Engine::from_model(model, RpcChannel::simulated(1)), lora_rank)
    }

    pub fn from_directory(device: D, directory: &Path, options: &LoadOptions, lora_rank: usize) -> Self {
        Self::from_model(options.load_model(device, directory), lora_rank)
    }

    /// Loads the tiny model of `family` with NVFP4 experts.
    pub fn from_family(device: D, family: &str, lora_rank: usize) -> Self {
        Self::from_directory(device, testkit::create_model(family).path(), &LoadOptions::new_w4a16(), lora_rank)
    }

    /// Loads the PEFT adapter in `directory` for training, and makes it the adapter under test.
    pub fn switch_adapter(&mut self, directory: &Path) {
        let source = AdapterSource::Directory(directory.to_owned());
        self.adapter = self.engine.add_adapter(&source, AdapterMode::Training).unwrap();
    }

    pub fn save_adapter(&mut self) -> TempDir {
        let directory = TempDir::new().unwrap();
        self.engine.save_adapter(self.adapter, directory.path(), AdapterLayout::Peft).unwrap();
        directory
    }

    pub fn save_checkpoint(&mut self) -> TempDir {
        let directory = TempDir::new().unwrap();
        self.engine.save_checkpoint(self.adapter, directory.path()).unwrap();
        directory
    }

    pub fn load_checkpoint(&mut self, directory: &Path) -> halfbyte_engine::Result<()> {
        self.engine.load_checkpoint(self.adapter, directory)
    }

    /// Runs `requests` together, starting with an empty prefix cache.
    pub fn generate_batch(&mut self, requests: &[GenerationRequest]) -> Vec<Completion> {
        self.engine.release_kv_cache().unwrap();
        self.engine.generate(requests.to_vec()).unwrap()
    }

    /// Runs each of `requests` separately, with an empty prefix cache.
    pub fn generate_unbatched(&mut self, requests: &[GenerationRequest]) -> Vec<Completion> {
        requests.chunks(1).flat_map(|request| self.generate_batch(request)).collect()
    }

    pub fn score_data(&mut self, data: &[IndexedDatum]) -> Vec<Vec<TokenScore>> {
        self.engine.score(self.adapter, data).unwrap()
    }

    /// Returns the log-probabilities of all targets of `data`, concatenated.
    pub fn compute_logprobs(&mut self, data: &[IndexedDatum]) -> Vec<f32> {
        get_logprobs(&self.score_data(data).concat())
    }

    /// Returns the log-probabilities that the forward pass of `forward_backward` computes. The gradients are 0.
    pub fn compute_training_logprobs(&mut self, data: &[IndexedDatum]) -> (Vec<Vec<f32>>, TrainingOutput) {
        let mut logprobs = vec![vec![]; data.len()];
        let mut loss = |datum: &IndexedDatum, scores: &[TokenScore]| {
            logprobs[datum.loss_inputs] = get_logprobs(scores);
            vec![TokenGradient::default(); scores.len()]
        };
        let output = self.engine.forward_backward(self.adapter, data, &mut loss).unwrap();
        (logprobs, output)
    }

    /// Accumulates the gradients of [`compute_random_gradients`].
    pub fn accumulate_gradients(&mut self, data: &[IndexedDatum]) -> TrainingOutput {
        self.engine.forward_backward(self.adapter, data, &mut compute_random_gradients).unwrap()
    }

    /// Like [`Self::accumulate_gradients`], and asserts that the train-inference mismatch is 0.
    pub fn accumulate_gradients_on_policy(&mut self, data: &[IndexedDatum], completions: &[Completion]) {
        let mut loss = |datum: &IndexedDatum, scores: &[TokenScore]| {
            assert_eq!(get_logprobs(scores), completions[datum.loss_inputs].logprobs);
            compute_random_gradients(datum, scores)
        };
        self.engine.forward_backward(self.adapter, data, &mut loss).unwrap();
    }

    pub fn apply_gradients(&mut self, config: AdamWConfig) -> f64 {
        self.engine.optim_step(self.adapter, &config).unwrap()
    }

    /// Takes one optimizer step on [`create_group_data`].
    pub fn train_step(&mut self) {
        self.accumulate_gradients(&create_group_data());
        self.apply_gradients(AdamWConfig { lr: 1e-3, ..AdamWConfig::default() });
    }

    pub fn download_parameters(&mut self) -> Vec<Vec<f32>> {
        let (device, parameters) = self.engine.get_parameters_mut(self.adapter).unwrap();
        parameters.iter().map(|parameter| device.download(&parameter.values).unwrap()).collect()
    }

    pub fn download_gradients(&mut self) -> Vec<Vec<f32>> {
        let (device, parameters) = self.engine.get_parameters_mut(self.adapter).unwrap();
        let states = parameters.iter().map(|parameter| parameter.state.as_ref().unwrap());
        states.map(|state| device.download(&state.gradient).unwrap()).collect()
    }

    /// Returns the accumulated gradient of each parameter, and zeroes it.
    pub fn take_gradients(&mut self) -> Vec<Vec<f32>> {
        let gradients = self.download_gradients();
        self.engine.zero_gradients(self.adapter).unwrap();
        gradients
    }

    /// Runs a training forward pass on the sequence `tokens`, and returns the activations of all layers.
    pub fn compute_activations(&self, tokens: &[u32]) -> Activations<D> {
        let model = self.engine.model();
        let mut batch = Batch::default();
        batch.push_tree_node(tokens, None);
        let model_batch = ModelBatch {
            metadata: &model.upload_batch(&batch, 0).unwrap(),
            page_table: &model.device().upload(&batch.build_page_table(), 1).unwrap(),
            dp_token_counts: &[tokens.len()],
        };
        let mode = ForwardMode::Train { saved_layer_count: model.config().layers.len() };
        model.forward(self.engine.get_adapter(self.adapter).unwrap(), model_batch, mode).unwrap().activations
    }
}
