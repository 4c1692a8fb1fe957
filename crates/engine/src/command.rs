//! The commands that the driver gives every rank, itself included, and their replies.

use std::path::PathBuf;
use std::sync::Arc;

use common::ErrorKind;
use model::{AdapterMode, AdapterSource, ParameterPart};
use ops::{AdamWUpdate, TokenGradient, TokenScore};
use serde::{Deserialize, Serialize};

use crate::adapter_id::AdapterId;
use crate::model_runner::{KvCacheResize, ModelInput};
use crate::request::SampledToken;
use crate::training::logits::ForwardInput;
use crate::training::micro_batch::LogprobTarget;

#[derive(Clone, Serialize, Deserialize)]
pub enum WorkerCommand {
    /// Does nothing, on a rank that has no part in what the others do.
    Idle,
    /// Waits for the device, and replies with its free memory.
    GetAvailableBytes,
    /// Waits for the device, and ends the worker.
    Shutdown,

    AddAdapter {
        id: AdapterId,
        source: AdapterSource,
        mode: AdapterMode,
    },
    SnapshotWeights(AdapterId),
    RemoveAdapter(AdapterId),
    /// Replaces the adapter `id` by `replacement`, which loses its own id.
    ReplaceAdapter {
        id: AdapterId,
        replacement: AdapterId,
    },

    ResizeKvCache(KvCacheResize),
    ReleaseKvCache,
    ExecuteModel(Arc<ModelInput>),

    Forward(ForwardInput),
    ComputeLogprobs(Vec<LogprobTarget>),
    BackpropagateLogits(Vec<TokenGradient>),
    DiscardLogits,
    BackpropagateLayers,
    DiscardMicroBatch,

    AllocateOptimizerState(AdapterId),
    ZeroGradients(AdapterId),
    ReduceGradients(AdapterId),
    ApplyUpdate(AdapterId, AdamWUpdate),

    /// Gives the driver the unsharded values of the parameter at `index` among those that train with the adapter `id`.
    GatherParameter {
        id: AdapterId,
        index: usize,
        part: ParameterPart,
    },
    ValidateParameters {
        id: AdapterId,
        path: PathBuf,
    },
    RestoreParameters {
        id: AdapterId,
        path: PathBuf,
        part: ParameterPart,
    },
}

impl WorkerCommand {
    /// Returns whether a failure on one rank ends the job: the others would wait for it in a collective operation, or
    /// would have different weights.
    pub fn is_failure_fatal(&self) -> bool {
        matches!(
            self,
            Self::ExecuteModel(_)
                | Self::Forward(_)
                | Self::BackpropagateLayers
                | Self::ReduceGradients(_)
                | Self::ApplyUpdate(..)
                | Self::GatherParameter { .. }
                | Self::RestoreParameters { part: ParameterPart::Values, .. }
        )
    }

    /// Returns a reply of the right shape from a rank that does not exist, when one rank of many is benchmarked.
    pub fn simulate_reply(&self, vocab_size: usize) -> WorkerReply {
        match self {
            Self::ExecuteModel(input) => {
                let random_bits = input.samples.iter().map(|sample| sample.sampling_row.random_bits);
                let create_token =
                    |bits| SampledToken { id: (bits % vocab_size as u64) as u32, logprob: 0.0, top_logprobs: vec![] };
                WorkerReply::Tokens(random_bits.map(create_token).collect())
            }
            Self::ComputeLogprobs(targets) => WorkerReply::Scores(vec![TokenScore::default(); targets.len()]),
            _ => WorkerReply::Done,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub enum WorkerReply {
    Done,
    AvailableBytes(usize),
    Tokens(Vec<SampledToken>),
    Scores(Vec<TokenScore>),
    SquaredNorm(f64),
    Values(Vec<f32>),
}

/// A worker's error, as the driver receives it.
#[derive(Serialize, Deserialize)]
pub struct WorkerFailure {
    pub kind: ErrorKind,
    pub message: String,
}
