//! The loop that owns the engine. Between steps it executes the commands of the request handlers.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::mem;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use common::{BoxError, format_error_chain};
use engine::{GenerationRequest, GroupId, RequestId, RequestOutput, SampledToken};
use ops::Device;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;
use tracing::{error, info};

use crate::api_error::{ApiError, Result};
use crate::engine_client::{EngineCommand, EngineMessage, SampleUpdate, SubmittedCommand};
use crate::error::ServerError;
use crate::loaded_adapters::LoadedAdapters;
use crate::loaded_model::LoadedModel;
use crate::model_registry::{PolicyVersion, SharedRegistry};
use crate::options::{BYTES_PER_MIB, ServerOptions};

/// The interval between incremental updates, per unfinished sample. An update costs the HTTP threads about a sixth of
/// this, so a single stream gets every token immediately, and hundreds of streams cannot saturate those threads.
const UPDATE_INTERVAL_PER_SAMPLE: Duration = Duration::from_micros(100);

/// The memory of a token in a [`crate::sample_output::SampleOutput`], with its text and offset.
const BYTES_PER_TOKEN: usize = size_of::<SampledToken>() + 16;

/// Identifies a sample by its command and its index within that command.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct SampleId {
    command_id: u64,
    sample_index: usize,
}

/// A sample that is running or waiting in the engine.
struct ActiveSample {
    id: SampleId,
    /// The first token is sent without waiting for the update interval.
    has_sent_update: bool,
    unsent_tokens: Vec<SampledToken>,
}

/// A generation command that has active samples.
struct ActiveGeneration {
    update_sender: UnboundedSender<SampleUpdate>,
    is_incremental: bool,
    active_count: usize,
    /// The memory that its handler needs for the tokens so far.
    output_bytes: usize,
    /// At most one permit per active sample.
    queue_permit: OwnedSemaphorePermit,
}

pub struct EngineLoop<D: Device> {
    model: LoadedModel<D>,
    max_adapters: usize,
    max_output_mib: usize,
    kv_cache_tokens: Option<usize>,
    registry: SharedRegistry,
    receiver: Receiver<EngineMessage>,
    /// The commands that have been received but not started.
    pending_commands: VecDeque<SubmittedCommand>,
    /// By command id.
    active_generations: BTreeMap<u64, ActiveGeneration>,
    active_samples: HashMap<RequestId, ActiveSample>,
    /// The inverse of `active_samples`.
    request_ids: BTreeMap<SampleId, RequestId>,
    last_update_time: Instant,
}

impl<D: Device> EngineLoop<D> {
    /// Sizes the KV cache of `model`, and describes the model in `registry`.
    pub fn new(
        model: LoadedModel<D>,
        options: &ServerOptions,
        registry: SharedRegistry,
        receiver: Receiver<EngineMessage>,
    ) -> Result<Self, ServerError> {
        let mut engine_loop = Self {
            model,
            max_adapters: options.max_adapters,
            max_output_mib: options.max_output_mib,
            kv_cache_tokens: options.kv_cache_tokens,
            registry,
            receiver,
            pending_commands: VecDeque::new(),
            active_generations: BTreeMap::new(),
            active_samples: HashMap::new(),
            request_ids: BTreeMap::new(),
            last_update_time: Instant::now(),
        };
        engine_loop.activate_model()?;
        Ok(engine_loop)
    }

    /// Runs until [`EngineMessage::Shutdown`] or a failure of the engine. `open_device` creates the device for each replacement of the weights.
    pub fn run_loop(mut self, open_device: impl Fn() -> Result<D, BoxError>) -> Result<(), ServerError> {
        while self.receive_messages() {
            while let Some(command) = self.pop_ready_command() {
                self.execute_command(command, &open_device)?;
            }
            let outputs = self.model.engine.step()?;
            self.dispatch_outputs(outputs);
        }
        Ok(())
    }

    /// Prepares `self.model` for sampling, and replaces the previous model and its adapters in the registry.
    fn activate_model(&mut self) -> Result<(), ServerError> {
        let max_sequence_length = self.model.configure_kv_cache(self.kv_cache_tokens)?;
        let mut registry = self.registry.lock_write();
        registry.max_sequence_length = max_sequence_length;
        registry.fingerprint = self.model.fingerprint.clone();
        registry.default_version = self.model.default_policy.version.clone();
        registry.adapters.clear();
        Ok(())
    }

    /// Handles all messages that have arrived, and returns whether to continue. If there is no work, it blocks until
    /// the first one.
    fn receive_messages(&mut self) -> bool {
        let is_idle = self.active_samples.is_empty() && self.pending_commands.is_empty();
        let mut first_message = if is_idle { self.receiver.recv().ok() } else { None };
        if is_idle && first_message.is_none() {
            return false;
        }
        while let Some(message) = first_message.take().or_else(|| self.receiver.try_recv().ok()) {
            match message {
                EngineMessage::Submit(command) => self.pending_commands.push_back(command),
                EngineMessage::Abort { command_id, sample_index } => {
                    self.pending_commands.retain(|command| command.command_id != command_id);
                    self.abort_samples(command_id, sample_index);
                }
                EngineMessage::Shutdown { .. } => {
                    self.active_generations.clear();
                    self.pending_commands.clear();
                    return false;
                }
            }
        }
        true
    }

    /// A weight update, and therefore every later command, waits until the active samples have finished.
    fn pop_ready_command(&mut self) -> Option<SubmittedCommand> {
        let is_idle = self.active_samples.is_empty();
        self.pending_commands
            .pop_front_if(|submitted| is_idle || !matches!(submitted.command, EngineCommand::ReplaceWeights { .. }))
    }

    /// Executes `submitted` and sends its result. It returns an error only if the server cannot continue.
    fn execute_command(
        &mut self,
        submitted: SubmittedCommand,
        open_device: impl Fn() -> Result<D, BoxError>,
    ) -> Result<(), ServerError> {
        let SubmittedCommand { command_id, command, result_sender, update_sender } = submitted;
        let result = match command {
            EngineCommand::Generate { adapter_name, requests, is_incremental, queue_permit } => {
                let generation =
                    ActiveGeneration { update_sender, is_incremental, active_count: 0, output_bytes: 0, queue_permit };
                self.add_requests(command_id, adapter_name.as_deref(), requests, generation).inspect_err(|_| {
                    self.abort_samples(command_id, None);
                    self.active_generations.remove(&command_id);
                })
            }
            EngineCommand::LoadAdapter { name, files } => self.get_adapters().load_adapter(name, files),
            EngineCommand::UnloadAdapter { name } => self.get_adapters().unload_adapter(&name),
            EngineCommand::ReplaceWeights { weight_version, files } => {
                match self.model.load_replacement(open_device, weight_version, &files) {
                    Ok(model) => Ok(self.replace_model(model)?),
                    Err(error) => Err(error.into()),
                }
            }
        };
        if let Err(error) = &result
            && error.get_status().is_server_error()
        {
            error!("{}", format_error_chain(error));
        }
        _ = result_sender.send(result);
        Ok(())
    }

    fn add_requests(
        &mut self,
        command_id: u64,
        adapter_name: Option<&str>,
        requests: Vec<GenerationRequest>,
        generation: ActiveGeneration,
    ) -> Result<PolicyVersion> {
        let policy = match adapter_name {
            Some(name) => self.registry.lock_write().use_adapter(name)?,
            None => self.model.default_policy.clone(),
        };
        let generation = self.active_generations.entry(command_id).or_insert(generation);
        for (sample_index, request) in requests.into_iter().enumerate() {
            let request = GenerationRequest { adapter: policy.adapter_id, ..request };
            let request_id = self.model.engine.add_request_to_group(request, GroupId(command_id))?;
            let id = SampleId { command_id, sample_index };
            self.request_ids.insert(id, request_id);
            self.active_samples
                .insert(request_id, ActiveSample { id, has_sent_update: false, unsent_tokens: Vec::new() });
            generation.active_count += 1;
        }
        Ok(policy.version)
    }

    /// Aborts the sample at `sample_index`, or without one all samples of the command.
    fn abort_samples(&mut self, command_id: u64, sample_index: Option<usize>) {
        let first_id = SampleId { command_id, sample_index: sample_index.unwrap_or(0) };
        let last_id = SampleId { command_id, sample_index: sample_index.unwrap_or(usize::MAX) };
        while let Some((_, &request_id)) = self.request_ids.range(first_id..=last_id).next() {
            self.model.engine.abort_request(request_id);
            self.remove_sample(request_id);
        }
    }

    /// Forgets a sample that has left the engine, and releases its queue permit.
    fn remove_sample(&mut self, request_id: RequestId) {
        let ActiveSample { id, .. } = self.active_samples.remove(&request_id).expect("the sample is active");
        self.request_ids.remove(&id);
        let generation = self.active_generations.get_mut(&id.command_id).expect("the generation is active");
        generation.active_count -= 1;
        let excess_count = generation.queue_permit.num_permits().saturating_sub(generation.active_count);
        drop(generation.queue_permit.split(excess_count));
        if generation.active_count == 0 {
            self.active_generations.remove(&id.command_id);
        }
    }

    /// Buffers the tokens of one engine step, and sends those of the samples whose update is due.
    fn dispatch_outputs(&mut self, outputs: Vec<RequestOutput>) {
        let update_interval = UPDATE_INTERVAL_PER_SAMPLE * self.active_samples.len() as u32;
        let is_update_due = self.last_update_time.elapsed() >= update_interval;
        if is_update_due {
            self.last_update_time = Instant::now();
        }
        // The lock is held while updates are sent, so that a client never reads counters older than its response.
        let shared_registry = self.registry.clone();
        let mut registry = shared_registry.lock_write();
        for output in outputs {
            registry.sampled_token_count += output.tokens.len();
            self.dispatch_output(output, is_update_due);
        }
        registry.unfinished_sample_count = self.active_samples.len();
    }

    fn dispatch_output(&mut self, output: RequestOutput, is_update_due: bool) {
        let RequestOutput { request_id, tokens, finish_reason, error } = output;
        // An earlier output of this step may have aborted the sample.
        let Some(sample) = self.active_samples.get_mut(&request_id) else { return };
        let SampleId { command_id, sample_index } = sample.id;
        let generation = self.active_generations.get_mut(&command_id).expect("the generation is active");
        generation.output_bytes +=
            tokens.iter().map(|token| BYTES_PER_TOKEN + size_of_val(&token.top_logprobs[..])).sum::<usize>();
        if generation.output_bytes > self.max_output_mib * BYTES_PER_MIB {
            let error = Some(ApiError::OutputTooLarge { max_mib: self.max_output_mib }.into());
            _ = generation.update_sender.send(SampleUpdate {
                sample_index,
                tokens: Vec::new(),
                finish_reason: None,
                error,
            });
            return self.abort_samples(command_id, None);
        }
        sample.unsent_tokens.extend(tokens);
        let is_finished = finish_reason.is_some() || error.is_some();
        let is_sendable = generation.is_incremental && !sample.unsent_tokens.is_empty();
        if is_finished || is_sendable && (is_update_due || !sample.has_sent_update) {
            sample.has_sent_update = true;
            let tokens = mem::take(&mut sample.unsent_tokens);
            let error = error.map(|error| Box::new(error.into()));
            let update_sender = generation.update_sender.clone();
            // The permit is released first, so that the client's next request finds it.
            if is_finished {
                self.remove_sample(request_id);
            }
            _ = update_sender.send(SampleUpdate { sample_index, tokens, finish_reason, error });
        }
    }

    fn get_adapters(&mut self) -> LoadedAdapters<'_, D> {
        LoadedAdapters { model: &mut self.model, registry: &self.registry, max_count: self.max_adapters }
    }

    fn replace_model(&mut self, model: LoadedModel<D>) -> Result<PolicyVersion, ServerError> {
        // The previous weights and their KV cache are freed before the new KV cache is sized.
        self.model = model;
        self.activate_model()?;
        let version = self.model.default_policy.version.clone();
        info!(weight_version = version.weight_version, "replaced the weights");
        Ok(version)
    }
}
