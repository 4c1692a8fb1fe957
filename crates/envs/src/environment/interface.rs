//! The asynchronous interface of an environment. Each episode can run as a task on [`common::get_runtime`].

use common::CancellationToken;
use futures_util::future::BoxFuture;
use serde_json::{Map, Value};

use crate::error::Result;
use crate::example::Example;

/// A factory of episodes.
pub trait Environment: Send + Sync {
    /// Receives all training and evaluation examples before sampling starts, and rejects any that cannot start an
    /// episode.
    fn validate_examples(&mut self, examples: &[&Example]) -> Result<()>;

    /// Starts an episode of `example`. All episodes of a group receive the same `seed`. Once `cancellation_token` is
    /// cancelled, this call and the calls of the episode return promptly.
    fn reset<'a>(
        &'a self,
        example: &'a Example,
        seed: u32,
        cancellation_token: &'a CancellationToken,
    ) -> BoxFuture<'a, Result<ResetOutput>>;

    /// Like [`Self::reset`], but no other episode can cause a failure of this one.
    fn reset_isolated<'a>(
        &'a self,
        example: &'a Example,
        seed: u32,
        cancellation_token: &'a CancellationToken,
    ) -> BoxFuture<'a, Result<ResetOutput>> {
        self.reset(example, seed, cancellation_token)
    }

    /// Renders the episode that `actions` produce as an animated GIF, if the environment supports rendering. It blocks.
    fn render_replay(&self, _example: &Example, _actions: &[&str]) -> Result<Option<Vec<u8>>> {
        Ok(None)
    }
}

/// A running episode.
pub trait Episode: Send {
    /// Applies `action`, the text that the model generated.
    fn step<'a>(&'a mut self, action: &'a str) -> BoxFuture<'a, Result<StepOutput>>;

    /// Releases the resources of the episode, and waits until they are released. Dropping an episode does not wait, so
    /// only this method keeps the number of live instances within `concurrency`.
    fn close(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async {})
    }
}

/// The output of [`Environment::reset`].
pub struct ResetOutput {
    /// The new episode.
    pub episode: Box<dyn Episode>,
    /// The initial observation, which may be empty.
    pub observation: String,
}

/// The output of [`Episode::step`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StepOutput {
    /// The next observation.
    pub observation: String,
    /// The finite reward of this step. The reward of an episode is the sum over its steps.
    pub reward: f64,
    /// Whether the episode has terminated.
    pub is_done: bool,
    /// Whether the environment could not parse the action.
    pub is_invalid: bool,
    /// Diagnostic values. The last value of each key is logged: a number as a mean, and any other with the sample.
    pub info: Map<String, Value>,
}
