//! The [`TrajectoryGenerator`] of episodes.

use std::sync::Arc;
use std::time::Instant;

use common::{CancellationToken, get_runtime};
use envs::{Environment, EnvironmentConfig};
use tokenizer::ChatTokenizer;

use super::driver::EpisodeDriver;
use super::episode::EpisodeSettings;
use crate::error::{Error, Result};
use crate::generator::{RolloutRequest, RolloutTiming, TrajectoryGenerator};
use crate::source::GenerationSource;
use crate::trajectory::{EncodedPrompt, Trajectory, TrajectoryGroup};

/// Runs one episode per trajectory. Each episode is a Tokio task, and each of its turns is a new generation request.
pub struct MultiTurnGenerator {
    settings: Arc<EpisodeSettings>,
}

impl MultiTurnGenerator {
    /// Creates a generator. `environment` must have validated the examples, and `config.max_context` must be at most
    /// the model's context.
    pub fn new(
        environment: Box<dyn Environment>,
        config: EnvironmentConfig,
        tokenizer: Arc<ChatTokenizer>,
        stop_token_ids: Vec<u32>,
        max_tokens_per_turn: usize,
    ) -> Self {
        let settings = EpisodeSettings { environment, config, tokenizer, stop_token_ids, max_tokens_per_turn };
        Self { settings: Arc::new(settings) }
    }
}

impl TrajectoryGenerator for MultiTurnGenerator {
    fn generate_groups(
        &mut self,
        source: &mut dyn GenerationSource,
        request: RolloutRequest,
        on_group: &mut dyn FnMut(TrajectoryGroup),
    ) -> Result<RolloutTiming> {
        let start = Instant::now();
        let generation = EpisodeDriver::new(&self.settings, source, request).run_episodes(on_group)?;
        Ok(RolloutTiming { generation, reward: start.elapsed() - generation })
    }

    fn get_first_context(&self, prompt: &EncodedPrompt) -> Result<Vec<u32>> {
        let get_first_observation = async {
            let output = self.settings.environment.reset(&prompt.example, 0, &CancellationToken::new()).await?;
            output.episode.close().await;
            Ok(output.observation)
        };
        let observation = get_runtime()
            .block_on(get_first_observation)
            .map_err(|error| Error::InExample { example_name: prompt.example.name.clone(), source: Box::new(error) })?;
        self.settings.create_renderer(&prompt.chat).encode_first_context(&observation)
    }

    fn render_replay(&self, prompt: &EncodedPrompt, trajectory: &Trajectory) -> Result<Option<Vec<u8>>> {
        let actions: Vec<&str> = trajectory.transitions.iter().map(|transition| transition.action.as_str()).collect();
        Ok(self.settings.environment.render_replay(&prompt.example, &actions)?)
    }
}
