//! The messages between request handlers and the engine loop, and the handlers' end of the channel.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::Sender;

use engine::{FinishReason, GenerationRequest, SampledToken};
use tempfile::TempDir;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use crate::api_error::{ApiError, Result};
use crate::model_registry::PolicyVersion;

/// The files of an adapter or a model.
pub struct WeightFiles {
    pub directory: PathBuf,
    pub checksum: String,
    /// Deletes the directory of an upload when it is dropped.
    pub _temporary_directory: Option<TempDir>,
}

/// An operation of the engine loop, which starts commands in the order of their submission.
pub enum EngineCommand {
    /// Without `is_incremental`, the tokens of a sample are sent only when it finishes.
    Generate {
        adapter_name: Option<String>,
        requests: Vec<GenerationRequest>,
        is_incremental: bool,
        /// Released when the samples finish, whether or not the client has read them.
        queue_permit: OwnedSemaphorePermit,
    },
    LoadAdapter {
        name: String,
        files: WeightFiles,
    },
    UnloadAdapter {
        name: String,
    },
    ReplaceWeights {
        weight_version: String,
        files: WeightFiles,
    },
}

/// A command with the channels for its results.
pub struct SubmittedCommand {
    pub command_id: u64,
    pub command: EngineCommand,
    /// Receives the version of the policy that the command uses or changes, or the error that rejects the command.
    pub result_sender: oneshot::Sender<Result<PolicyVersion>>,
    pub update_sender: UnboundedSender<SampleUpdate>,
}

pub enum EngineMessage {
    Submit(SubmittedCommand),
    /// Aborts one sample of a command, or without `sample_index` the entire command.
    Abort {
        command_id: u64,
        sample_index: Option<usize>,
    },
    /// Ends the engine loop, which fails all unfinished commands.
    Shutdown {
        _stopped_sender: oneshot::Sender<()>,
    },
}

/// The new tokens of one sample of [`EngineCommand::Generate`].
pub struct SampleUpdate {
    pub sample_index: usize,
    pub tokens: Vec<SampledToken>,
    /// Set together with the last token.
    pub finish_reason: Option<FinishReason>,
    pub error: Option<Box<ApiError>>,
}

/// Sends commands to the engine loop.
pub struct EngineClient {
    sender: Sender<EngineMessage>,
    next_command_id: AtomicU64,
}

impl EngineClient {
    pub fn new(sender: Sender<EngineMessage>) -> Self {
        Self { sender, next_command_id: AtomicU64::new(0) }
    }

    /// Submits `command`, and waits until the engine loop has started a generation or completed any other command.
    pub async fn submit_command(&self, command: EngineCommand) -> Result<(CommandHandle, PolicyVersion)> {
        let command_id = self.next_command_id.fetch_add(1, Ordering::Relaxed);
        let (result_sender, result_receiver) = oneshot::channel();
        let (update_sender, update_receiver) = unbounded_channel();
        // The handle exists before the wait, so that a disconnect also aborts a command that is still queued.
        let handle = CommandHandle { command_id, update_receiver, sender: self.sender.clone() };
        _ = self.sender.send(EngineMessage::Submit(SubmittedCommand {
            command_id,
            command,
            result_sender,
            update_sender,
        }));
        let policy_version = result_receiver.await.map_err(|_| ApiError::EngineStopped)??;
        Ok((handle, policy_version))
    }
}

/// A submitted command. Dropping the handle aborts the command.
pub struct CommandHandle {
    pub command_id: u64,
    update_receiver: UnboundedReceiver<SampleUpdate>,
    sender: Sender<EngineMessage>,
}

impl CommandHandle {
    /// Waits for at least one update, and returns all that have arrived.
    pub async fn receive_updates(&mut self) -> Result<Vec<SampleUpdate>> {
        let mut updates = Vec::new();
        match self.update_receiver.recv_many(&mut updates, usize::MAX).await {
            0 => Err(ApiError::EngineStopped),
            _ => Ok(updates),
        }
    }

    pub fn abort_sample(&self, sample_index: usize) {
        _ = self.sender.send(EngineMessage::Abort { command_id: self.command_id, sample_index: Some(sample_index) });
    }
}

impl Drop for CommandHandle {
    fn drop(&mut self) {
        // The channel closes when the engine loop has nothing left of the command.
        if !self.update_receiver.is_closed() {
            _ = self.sender.send(EngineMessage::Abort { command_id: self.command_id, sample_index: None });
        }
    }
}
