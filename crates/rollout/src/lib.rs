//! Trajectories from single-turn and multi-turn rollouts, on the local engine or on rollout servers.
//!
//! A [`TrajectoryGenerator`] turns prompts into rewarded [`TrajectoryGroup`]s, with completions from any
//! [`GenerationSource`]. Every completion is determined by its RNG key, so no result depends on timing.

mod error;
mod generator;
mod local_source;
mod multi_turn;
mod remote;
mod single_turn;
mod source;
mod trajectory;

pub use error::{Error, Result, ServerError};
pub use generator::{RolloutRequest, RolloutTiming, TrainingProgress, TrajectoryGenerator};
pub use local_source::LocalSource;
pub use multi_turn::{EpisodeRenderer, MultiTurnGenerator, validate_first_context};
pub use remote::{PolicyVersion, RemoteSource, RolloutPrefetcher, ServerPool, ServerPoolConfig, parse_server_urls};
pub use single_turn::{GroupRequest, SingleTurnGenerator, generate_completion_groups};
pub use source::{FinishedRequest, GenerationSource, SampleRequest, SourceOutput};
pub use trajectory::{EncodedPrompt, Trajectory, TrajectoryGroup, Transition};
