//! The native half of `halfbyte.Engine`. Settings arrive as JSON, and tokens as lists.

use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};

use anyhow::{Context, Result, bail, ensure};
use common::RngKey;
use engine::{
    AdamWConfig, AdapterId, Completion, Datum, FinishReason, GenerationRequest, ModelFiles, SamplingParams, TokenScore,
    get_checkpoint_adapter_path, validate_tokens,
};
use halfbyte::AnyDevice;
use model::{AdapterMode, AdapterSource};
use pyo3::prelude::*;
use rayon::ThreadPool;
use serde::Deserialize;
use tokenizer::ChatTokenizer;
use train::data::RowEncoder;

use crate::engine_settings::EngineSettings;
use crate::error::{Error, convert_to_exception};
use crate::job::{JobContext, run_job};
use crate::loss::{LossArgument, ScoreColumns, split_score_columns};
use crate::memory::MemoryReleaseGuard;

const MAX_SAMPLES_PER_CALL: usize = 1 << 20;

enum AnyEngine {
    Cpu(Box<engine::Engine<cpu::Cpu>>),
    Cuda(Box<engine::Engine<cuda::Cuda>>),
}

/// Evaluates an expression that is generic over the engine's device.
macro_rules! dispatch_engine {
    ($any:expr, |$engine:ident| $expression:expr) => {
        match $any {
            AnyEngine::Cpu($engine) => $expression,
            AnyEngine::Cuda($engine) => $expression,
        }
    };
}

struct EngineState {
    engine: AnyEngine,
    policy: AdapterId,
    /// The calls of `sample` without a seed since the weights last changed. Together with the optimizer step count it
    /// keys their random numbers, so that a loop that loads a checkpoint continues as it would have.
    unseeded_call_count: u64,
}

struct EngineResources {
    settings: EngineSettings,
    files: ModelFiles,
    tokenizer: Option<ChatTokenizer>,
    state: Mutex<EngineState>,
    /// The last field is dropped last.
    _memory_guard: MemoryReleaseGuard,
}

#[pyclass(frozen)]
pub struct Engine {
    resources: Arc<EngineResources>,
    thread_pool: Arc<ThreadPool>,
    process_id: u32,
}

#[derive(Deserialize)]
struct SampleArguments {
    samples: usize,
    max_tokens: usize,
    temperature: f32,
    top_p: f32,
    top_k: usize,
    seed: Option<u64>,
    stop_tokens: Option<Vec<u32>>,
}

/// The tokens of a completion, their log-probabilities, its text, and whether it was truncated.
type CompletionTuple = (Vec<u32>, Vec<f32>, Option<String>, bool);
/// Token ids, and the positions to score.
type TargetedSequence = (Vec<u32>, Vec<usize>);

fn parse_arguments<T: serde::de::DeserializeOwned>(json: &str) -> Result<T> {
    Ok(common::parse_json(&serde_json::from_str(json)?)?)
}

impl EngineResources {
    fn create_encoder(&self, add_generation_prompt: bool) -> RowEncoder<'_> {
        RowEncoder {
            model_config: &self.files.config,
            tokenizer: self.tokenizer.as_ref(),
            is_chat: self.settings.chat,
            system_prompt: self.settings.system.as_deref(),
            add_generation_prompt,
        }
    }

    fn lock_state(&self) -> Result<MutexGuard<'_, EngineState>> {
        match self.state.try_lock() {
            Ok(state) => Ok(state),
            Err(TryLockError::Poisoned(_)) => Err(Error::new_err("an earlier call left the engine unusable").into()),
            Err(TryLockError::WouldBlock) => bail!("the engine cannot be used from within its own loss function"),
        }
    }

    /// Returns data whose loss inputs are their indices.
    fn create_data(&self, sequences: Vec<TargetedSequence>, temperature: f32) -> Result<Vec<Datum<usize>>> {
        let create_datum = |(index, (tokens, targets)): (usize, TargetedSequence)| {
            validate_tokens(&self.files.config, &tokens, 0).with_context(|| format!("sequence {index}"))?;
            Ok(Datum { tokens, targets, temperature, loss_inputs: index })
        };
        sequences.into_iter().enumerate().map(create_datum).collect()
    }
}

impl Engine {
    fn run_method<T: Send + 'static>(
        &self,
        py: Python,
        work: impl FnOnce(&EngineResources, &mut EngineState, &JobContext) -> Result<T> + Send + 'static,
    ) -> PyResult<T> {
        if self.process_id != std::process::id() {
            return Err(Error::new_err("an engine cannot be used in a forked process, which lacks its threads"));
        }
        let resources = self.resources.clone();
        run_job(py, self.thread_pool.clone(), move |context| {
            context.needs_graceful_stop.store(true, Ordering::Relaxed);
            let state = &mut *resources.lock_state()?;
            dispatch_engine!(&mut state.engine, |engine| engine.cancellation_token =
                context.cancellation_token.clone());
            work(&resources, state, context)
        })
    }
}

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python, settings: String) -> PyResult<Self> {
        let thread_pool = Arc::new(halfbyte::create_thread_pool().map_err(convert_to_exception)?);
        let resources = run_job(py, thread_pool.clone(), move |_| {
            let settings = EngineSettings::from_json(&settings)?;
            let files =
                ModelFiles::open(&settings.model)?.with_other_base_model_allowed(settings.allow_other_base_model);
            files.validate_adapter(settings.adapter.as_deref())?;
            let tokenizer = ChatTokenizer::from_files(settings.get_tokenizer_files(&files), settings.date)?;
            let (engine, policy) = match AnyDevice::open(settings.device)? {
                AnyDevice::Cpu(device) => settings
                    .create_engine(device, &files)
                    .map(|(engine, policy)| (AnyEngine::Cpu(engine.into()), policy))?,
                AnyDevice::Cuda(device) => settings
                    .create_engine(device, &files)
                    .map(|(engine, policy)| (AnyEngine::Cuda(engine.into()), policy))?,
            };
            let state = Mutex::new(EngineState { engine, policy, unseeded_call_count: 0 });
            Ok(EngineResources { settings, files, tokenizer, state, _memory_guard: MemoryReleaseGuard })
        })?;
        Ok(Self { resources: resources.into(), thread_pool, process_id: std::process::id() })
    }

    fn encode(&self, py: Python, row: &str, add_generation_prompt: bool) -> PyResult<Vec<u32>> {
        let encode_row =
            || Ok(self.resources.create_encoder(add_generation_prompt).encode_row(&parse_arguments(row)?)?);
        py.detach(encode_row).map_err(convert_to_exception)
    }

    fn decode(&self, tokens: Vec<u32>) -> PyResult<String> {
        let decode_tokens = || {
            let vocab_size = self.resources.files.config.vocab_size;
            if let Some(&token_id) = tokens.iter().find(|&&token| token as usize >= vocab_size) {
                bail!(engine::Error::TokenOutOfRange { token_id, vocab_size });
            }
            Ok(self.resources.create_encoder(false).require_tokenizer()?.decode_tokens(&tokens, false)?)
        };
        decode_tokens().map_err(convert_to_exception)
    }

    fn get_stop_token_ids(&self) -> Vec<u32> {
        self.resources.create_encoder(true).get_stop_token_ids()
    }

    fn sample(&self, py: Python, prompts: Vec<Vec<u32>>, arguments: String) -> PyResult<Vec<CompletionTuple>> {
        self.run_method(py, move |resources, state, _| {
            let SampleArguments { samples, max_tokens, temperature, top_p, top_k, seed, stop_tokens } =
                parse_arguments(&arguments)?;
            ensure!(
                samples > 0 && samples.saturating_mul(prompts.len()) <= MAX_SAMPLES_PER_CALL,
                "`samples` must be at least 1, and a call generates at most {MAX_SAMPLES_PER_CALL} samples in all"
            );
            let stop_token_ids = stop_tokens.unwrap_or_else(|| resources.create_encoder(true).get_stop_token_ids());
            let sampling_params =
                Arc::new(SamplingParams { temperature, top_p, top_k, stop_token_ids, top_logprob_count: 0 });
            let step_count = dispatch_engine!(&state.engine, |engine| engine.get_optimizer_step_count(state.policy)?);
            let engine_key = RngKey::new(resources.settings.seed).fold_in_name("sample");
            let key = seed.map_or(engine_key.fold_in(step_count).fold_in(state.unseeded_call_count), RngKey::new);
            let mut requests = Vec::new();
            for (index, prompt) in prompts.into_iter().enumerate() {
                validate_tokens(&resources.files.config, &prompt, 1).with_context(|| format!("prompt {index}"))?;
                let prompt = Arc::<[u32]>::from(prompt);
                requests.extend((0..samples).map(|sample_index| GenerationRequest {
                    adapter: state.policy,
                    prompt: prompt.clone(),
                    max_tokens,
                    sampling_params: sampling_params.clone(),
                    rng_key: key.fold_in(index as u64).fold_in_sample(sample_index, 0),
                }));
            }
            let prompts: Vec<Arc<[u32]>> = requests.iter().map(|request| request.prompt.clone()).collect();
            let completions = dispatch_engine!(&mut state.engine, |engine| {
                let completions = engine.generate(requests);
                // Other libraries in this process may need the memory between calls.
                let released = engine.release_kv_cache();
                completions.and_then(|completions| released.map(|()| completions))?
            });
            state.unseeded_call_count += u64::from(seed.is_none());
            let convert_to_tuple = |(Completion { tokens, logprobs, finish_reason }, prompt): (_, Arc<[u32]>)| {
                let is_truncated = finish_reason == FinishReason::Length;
                let text_tokens = &tokens[..tokens.len() - usize::from(!is_truncated)];
                let text = resources
                    .tokenizer
                    .as_ref()
                    .map(|tokenizer| tokenizer.decode_continuation(&prompt, text_tokens, true));
                Ok((tokens, logprobs, text.transpose()?, is_truncated))
            };
            completions.into_iter().zip(prompts).map(convert_to_tuple).collect()
        })
    }

    fn score(&self, py: Python, sequences: Vec<TargetedSequence>, temperature: f32) -> PyResult<Vec<ScoreColumns>> {
        self.run_method(py, move |resources, state, _| {
            let data = resources.create_data(sequences, temperature)?;
            let scores = dispatch_engine!(&mut state.engine, |engine| engine.score(state.policy, &data)?);
            Ok(scores.iter().map(|scores| split_score_columns(scores)).collect())
        })
    }

    /// A call that fails zeroes the gradients, so that a partial gradient is never applied.
    fn forward_backward(
        &self,
        py: Python,
        sequences: Vec<TargetedSequence>,
        temperature: f32,
        loss: LossArgument,
    ) -> PyResult<Vec<ScoreColumns>> {
        self.run_method(py, move |resources, state, context| {
            let mut all_scores = vec![ScoreColumns::default(); sequences.len()];
            dispatch_engine!(&mut state.engine, |engine| {
                let result = resources.create_data(sequences, temperature).and_then(|data| {
                    let mut compute_gradients = loss.into_gradient_function(&data, context)?;
                    let mut loss = |datum: &Datum<usize>, scores: &[TokenScore]| {
                        all_scores[datum.loss_inputs] = split_score_columns(scores);
                        compute_gradients(datum.loss_inputs, scores)
                    };
                    Ok(engine.forward_backward(state.policy, &data, &mut loss)?)
                });
                if result.is_err() || context.cancellation_token.is_cancelled() {
                    engine.zero_gradients(state.policy)?;
                }
                result.map(|_| all_scores)
            })
        })
    }

    fn optim_step(&self, py: Python, arguments: String) -> PyResult<f64> {
        self.run_method(py, move |_, state, _| {
            let config: AdamWConfig = parse_arguments(&arguments)?;
            let gradient_norm =
                dispatch_engine!(&mut state.engine, |engine| engine.optim_step(state.policy, &config)?);
            state.unseeded_call_count = 0;
            Ok(gradient_norm)
        })
    }

    fn get_optimizer_step_count(&self, py: Python) -> PyResult<u64> {
        self.run_method(py, |_, state, _| {
            Ok(dispatch_engine!(&state.engine, |engine| engine.get_optimizer_step_count(state.policy))?)
        })
    }

    fn save(&self, py: Python, directory: PathBuf) -> PyResult<()> {
        self.run_method(py, move |_, state, _| {
            Ok(dispatch_engine!(&mut state.engine, |engine| engine.save_checkpoint(state.policy, &directory))?)
        })
    }

    fn load(&self, py: Python, directory: PathBuf) -> PyResult<()> {
        self.run_method(py, move |EngineResources { files, settings, .. }, state, _| {
            let adapter_path = get_checkpoint_adapter_path(&directory);
            dispatch_engine!(&mut state.engine, |engine| {
                files.validate_loaded_base_model(&adapter_path, engine.model().metadata())?;
                ensure!(
                    files.is_adapter_compatible(&settings.precision, &adapter_path, engine.model().metadata())?,
                    "{} was trained with other number formats than this engine's; pass it to `Engine` as `adapter` first",
                    adapter_path.display()
                );
                if state.policy == AdapterId::BASE && !engine.model().is_trainable() && adapter_path.exists() {
                    // An engine without an adapter gets one to load into.
                    let policy = engine.add_adapter(&AdapterSource::Directory(adapter_path), AdapterMode::Inference)?;
                    engine.load_checkpoint(policy, &directory).inspect_err(|_| _ = engine.remove_adapter(policy))?;
                    state.policy = policy;
                } else {
                    engine.load_checkpoint(state.policy, &directory)?;
                }
            });
            state.unseeded_call_count = 0;
            Ok(())
        })
    }
}
