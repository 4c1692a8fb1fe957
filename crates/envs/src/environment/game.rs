//! A side-scrolling game as an environment.

use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex};

use common::CancellationToken;
use futures_util::future::BoxFuture;
use games::{Action, Game, GameSession, Mario, Nibble, TerminationReason};
use serde_json::{Map, Value};
use tokio::sync::Semaphore;

use super::interface::{Environment, Episode, ResetOutput, StepOutput};
use crate::error::{Error, ExampleError, Result};
use crate::example::Example;
use crate::runtime::{get_core_count, run_blocking};

pub struct GameEnvironment {
    /// The emulator at the start of the level, or `None` for Nibble.
    initial_mario: Option<Arc<Mutex<Mario>>>,
    /// Whether observations omit all objects.
    is_blind: bool,
}

/// What is needed to create a game in its initial state.
enum GameSource {
    Nibble { level: u64 },
    Mario(Arc<Mutex<Mario>>),
}

struct GameEpisode {
    /// The session is shared with the blocking task of the step in flight.
    session: Arc<Mutex<GameSession>>,
    is_emulated: bool,
    is_blind: bool,
}

impl GameEnvironment {
    /// Creates Super Mario Bros. if there is a `rom_path`, and Nibble otherwise.
    pub fn new(rom_path: Option<&Path>, is_blind: bool) -> Result<Self> {
        let mario = rom_path.map(Mario::from_rom_file).transpose()?;
        Ok(Self { initial_mario: mario.map(|mario| Arc::new(Mutex::new(mario))), is_blind })
    }

    fn get_game_source(&self, example: &Example) -> Result<GameSource> {
        if let Some(mario) = &self.initial_mario {
            return Ok(GameSource::Mario(mario.clone()));
        }
        match parse_level(example) {
            Ok(level) => Ok(GameSource::Nibble { level }),
            Err(source) => Err(Error::InvalidExample { example_name: example.name.clone(), source }),
        }
    }
}

impl GameSource {
    fn create_game(self) -> Box<dyn Game> {
        match self {
            Self::Nibble { level } => Box::new(Nibble::new(level)),
            Self::Mario(mario) => Box::new(mario.lock().expect("the mutex is not poisoned").clone()),
        }
    }
}

impl Environment for GameEnvironment {
    fn validate_examples(&mut self, examples: &[&Example]) -> Result<()> {
        examples.iter().try_for_each(|example| self.get_game_source(example).map(drop))
    }

    fn reset<'a>(
        &'a self,
        example: &'a Example,
        _seed: u32,
        _cancellation_token: &'a CancellationToken,
    ) -> BoxFuture<'a, Result<ResetOutput>> {
        Box::pin(async move {
            let source = self.get_game_source(example)?;
            let session = run_cpu_bound(move || GameSession::new(source.create_game())).await;
            let observation = format_observation(&session, self.is_blind);
            let episode = GameEpisode {
                session: Arc::new(Mutex::new(session)),
                is_emulated: self.initial_mario.is_some(),
                is_blind: self.is_blind,
            };
            Ok(ResetOutput { episode: Box::new(episode), observation })
        })
    }

    fn render_replay(&self, example: &Example, actions: &[&str]) -> Result<Option<Vec<u8>>> {
        let parse_action = |completion: &&str| Action::parse_completion(completion).unwrap_or(FALLBACK_ACTION);
        let actions: Vec<_> = actions.iter().map(parse_action).collect();
        Ok(Some(games::render_replay(self.get_game_source(example)?.create_game(), &actions)?))
    }
}

impl Episode for GameEpisode {
    fn step<'a>(&'a mut self, action: &'a str) -> BoxFuture<'a, Result<StepOutput>> {
        let action = Action::parse_completion(action);
        let session = self.session.clone();
        let is_blind = self.is_blind;
        let run_turn = move || simulate_turn(&mut session.lock().expect("the mutex is not poisoned"), action, is_blind);
        // A turn of Nibble takes microseconds, which is less than a switch to another thread.
        Box::pin(async move { if self.is_emulated { run_cpu_bound(run_turn).await } else { run_turn() } })
    }
}

/// The action of a completion that names none.
const FALLBACK_ACTION: Action = Action::Wait;

fn simulate_turn(session: &mut GameSession, action: Option<Action>, is_blind: bool) -> Result<StepOutput> {
    let previous_reward = session.get_total_reward();
    session.step(action.unwrap_or(FALLBACK_ACTION))?;
    let termination_reason = session.get_termination_reason();
    let info: [(&str, Value); _] = [
        ("distance", session.get_distance_fraction().into()),
        ("flag", (termination_reason == Some(TerminationReason::Flag)).into()),
        ("seconds", session.get_elapsed_seconds().into()),
        ("ending", termination_reason.map(TerminationReason::as_str).into()),
    ];
    Ok(StepOutput {
        observation: format_observation(session, is_blind),
        reward: session.get_total_reward() - previous_reward,
        is_done: termination_reason.is_some(),
        is_invalid: action.is_none(),
        info: Map::from_iter(info.map(|(key, value)| (key.to_owned(), value))),
    })
}

fn format_observation(session: &GameSession, is_blind: bool) -> String {
    let mut observation = session.get_observation();
    if is_blind {
        observation.objects.clear();
    }
    observation.to_string()
}

fn parse_level(example: &Example) -> Result<u64, ExampleError> {
    let column = example.columns.iter().find(|(name, _)| name.trim().eq_ignore_ascii_case("level"));
    let (_, value) = column.ok_or(ExampleError::MissingLevel)?;
    // CSV cells are strings, and a data frame may have converted an integer column to floats.
    let text = value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_owned());
    text.strip_suffix(".0").unwrap_or(&text).parse().map_err(|_| ExampleError::InvalidLevel { value: value.clone() })
}

/// Runs `work` on the blocking thread pool, with at most one task per core. Without that limit, the pool would grow to
/// one thread per episode.
async fn run_cpu_bound<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    static CORE_PERMITS: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(get_core_count()));
    let _permit = CORE_PERMITS.acquire().await.expect("the semaphore is never closed");
    run_blocking(work).await
}
