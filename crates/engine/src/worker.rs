//! One rank's shard of the model and of everything that runs on it. Every rank, the driver included, does its work in
//! [`Worker::execute_command`], so one rank and many take the same path.

use checkpoint::TensorReader;
use common::{HasErrorKind, format_error_chain};
use distributed::{RankContext, RpcChannel};
use model::{CheckpointWeights, LoraAdapter, Model, Parameter, ParameterPart};
use ops::Device;

use crate::adapter_id::AdapterId;
use crate::adapter_registry::{AdapterEntry, AdapterRegistry};
use crate::command::{WorkerCommand, WorkerFailure, WorkerReply};
use crate::config::EngineConfig;
use crate::error::Result;
use crate::model_files::ModelFiles;
use crate::model_runner::ModelRunner;
use crate::training::logits::MicroBatchState;
use crate::training::{checkpoint_files, optimizer};

pub struct Worker<D: Device> {
    // Fields are dropped in this order, so tensors and graphs go before the device in `model`.
    runner: ModelRunner<D>,
    micro_batch: Option<MicroBatchState<D>>,
    pub adapters: AdapterRegistry<D>,
    pub model: Model<D>,
}

impl<D: Device> Worker<D> {
    pub fn new(model: Model<D>) -> Self {
        Self { runner: ModelRunner::default(), micro_batch: None, adapters: AdapterRegistry::new(&model), model }
    }

    pub fn get_parameters_mut(&mut self, id: AdapterId) -> Result<(&D, Vec<&mut Parameter<D>>)> {
        Ok(self.adapters.get_mut(id)?.get_parameters_mut(&mut self.model))
    }

    pub fn execute_command(&mut self, command: WorkerCommand) -> Result<WorkerReply> {
        match command {
            WorkerCommand::Idle => {}
            WorkerCommand::GetAvailableBytes | WorkerCommand::Shutdown => {
                return Ok(WorkerReply::AvailableBytes(self.model.device().available_bytes()?));
            }

            WorkerCommand::AddAdapter { id, source, mode } => {
                self.adapters.insert(id, AdapterEntry::from_lora(LoraAdapter::load(&self.model, &source, mode)?));
            }
            WorkerCommand::SnapshotWeights(id) => self.adapters.insert(id, AdapterEntry::from_snapshot(&self.model)?),
            WorkerCommand::RemoveAdapter(id) => {
                self.runner.remove_adapter(id);
                self.adapters.remove(id);
            }
            WorkerCommand::ReplaceAdapter { id, replacement } => {
                self.runner.remove_adapter(id);
                let entry = self.adapters.remove(replacement).expect("the driver has added the replacement");
                self.adapters.insert(id, entry);
            }

            WorkerCommand::ResizeKvCache(resize) => self.runner.resize_kv_cache(&self.model, resize)?,
            WorkerCommand::ReleaseKvCache => self.runner = ModelRunner::default(),
            WorkerCommand::ExecuteModel(input) => {
                let entry = self.adapters.get_mut(input.adapter)?;
                let tokens = entry
                    .run_with_weights(&mut self.model, |model, lora| self.runner.execute_model(model, lora, &input));
                return Ok(WorkerReply::Tokens(tokens?));
            }

            WorkerCommand::Forward(input) => {
                let entry = self.adapters.get_mut(input.adapter)?;
                let state = entry
                    .run_with_weights(&mut self.model, |model, lora| MicroBatchState::from_forward(model, lora, input));
                self.micro_batch = Some(state?);
            }
            WorkerCommand::ComputeLogprobs(targets) => {
                let state = self.micro_batch.as_mut().expect(NO_FORWARD_PASS);
                let entry = self.adapters.get_mut(state.get_adapter())?;
                let scores =
                    entry.run_with_weights(&mut self.model, |model, _| state.compute_logprobs(model, &targets));
                return Ok(WorkerReply::Scores(scores?));
            }
            WorkerCommand::BackpropagateLogits(gradients) => {
                self.micro_batch.as_mut().expect(NO_FORWARD_PASS).backpropagate_logits(&self.model, &gradients)?;
            }
            WorkerCommand::DiscardLogits => self.micro_batch.as_mut().expect(NO_FORWARD_PASS).discard_logits(),
            WorkerCommand::BackpropagateLayers => {
                let state = self.micro_batch.take().expect(NO_FORWARD_PASS);
                let entry = self.adapters.get_mut(state.get_adapter())?;
                state.backpropagate_layers(&self.model, &mut entry.lora)?;
            }
            WorkerCommand::DiscardMicroBatch => self.micro_batch = None,

            WorkerCommand::AllocateOptimizerState(id) => {
                let (device, parameters) = self.get_parameters_mut(id)?;
                optimizer::allocate_state(device, parameters)?;
            }
            WorkerCommand::ZeroGradients(id) => {
                let (device, parameters) = self.get_parameters_mut(id)?;
                optimizer::zero_gradients(device, parameters)?;
            }
            WorkerCommand::ReduceGradients(id) => {
                let (device, parameters) = self.get_parameters_mut(id)?;
                return Ok(WorkerReply::SquaredNorm(optimizer::reduce_gradients(device, parameters)?));
            }
            WorkerCommand::ApplyUpdate(id, update) => {
                let (device, parameters) = self.get_parameters_mut(id)?;
                optimizer::apply_update(device, parameters, update)?;
                self.adapters.get_mut(id)?.copy_master_to_model_weights(&mut self.model)?;
            }

            WorkerCommand::GatherParameter { id, index, part } => {
                let (device, parameters) = self.get_parameters_mut(id)?;
                return Ok(WorkerReply::Values(parameters[index].gather(device, part)?));
            }
            WorkerCommand::ValidateParameters { id, path } => {
                checkpoint_files::validate_part(&path, self.get_parameters_mut(id)?.1)?;
            }
            WorkerCommand::RestoreParameters { id, path, part } => {
                let (device, parameters) = self.get_parameters_mut(id)?;
                checkpoint_files::restore_part(device, &path, part, parameters)?;
                if part == ParameterPart::Values {
                    self.adapters.get_mut(id)?.copy_master_to_model_weights(&mut self.model)?;
                }
            }
        }
        Ok(WorkerReply::Done)
    }
}

const NO_FORWARD_PASS: &str = "the driver has run the forward pass";

/// Loads this rank's shard of the model that `config` describes.
pub fn load_model<D: Device>(device: D, config: &EngineConfig) -> Result<Model<D>> {
    let files = ModelFiles::open(&config.model)?;
    let weights = CheckpointWeights::new(TensorReader::from_repository(&files.repository)?);
    let mut model = Model::load(device, config.parallel_config, files.config, &weights, config.metadata.clone())?;
    if model.rank().is_driver() {
        model.set_base_fingerprint(model::compute_fingerprint(&files.repository, model.config(), weights.reader())?);
    }
    if let Some(backward_mode) = config.backward_mode {
        model.unfreeze_weights(&weights, backward_mode)?;
    }
    Ok(model)
}

/// Runs a rank other than 0: loads its shard of the model that the driver's `Engine::new` names, and executes the
/// driver's commands until that engine is dropped.
pub fn run_worker<D: Device>(RankContext { device, mut rpc }: RankContext<D>) -> Result<()> {
    let config = rpc.receive_message(0)?;
    let model = load_model(device, &config).inspect_err(|error| rpc.report_failure(&format_error_chain(error)))?;
    run_worker_loop(model, rpc)
}

/// Like [`run_worker`], for a shard that is already loaded. Its driver calls `Engine::from_model`.
pub fn run_worker_loop<D: Device>(model: Model<D>, mut rpc: RpcChannel) -> Result<()> {
    let mut worker = Worker::new(model);
    loop {
        let command: WorkerCommand = rpc.receive_message(0)?;
        let is_failure_fatal = command.is_failure_fatal();
        let is_shutdown = matches!(command, WorkerCommand::Shutdown);
        let reply = match worker.execute_command(command) {
            Err(error) if is_failure_fatal => {
                rpc.report_failure(&format_error_chain(&error));
                return Err(error);
            }
            result => result.map_err(|error| WorkerFailure { kind: error.kind(), message: format_error_chain(&error) }),
        };
        rpc.send_message(0, &reply)?;
        if is_shutdown {
            rpc.report_success();
            return Ok(());
        }
    }
}
