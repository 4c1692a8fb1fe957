//! `halfbyte play`: plays games with a scripted policy, and prints the episodes as SFT examples.

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use common::RngKey;
use games::{Action, DEFAULT_MAX_TURNS, Game, GameSession, Mario, Nibble, ScriptedPolicy, TerminationReason};
use serde_json::json;
use tracing::info;

use crate::output_file::write_output_file;

/// The signature and the screen descriptor of a GIF, which all replays of a game share.
const GIF_HEADER_BYTES: usize = 13;

#[derive(Args)]
pub struct PlayArgs {
    /// The number of episodes
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    episodes: u32,
    /// The Nibble level of the first episode; each later episode uses the next level
    #[arg(long, default_value_t = 1000)]
    level: u32,
    /// A ROM of Super Mario Bros. that you own, to play world 1-1 instead of Nibble
    #[arg(long, value_name = "FILE", conflicts_with = "level")]
    rom: Option<PathBuf>,
    /// The number of earlier turns in each example, as in rl.env.history [default: one example per episode]
    #[arg(long, value_name = "TURNS")]
    history: Option<usize>,
    /// The probability of a random action in each turn
    #[arg(long = "slips", value_name = "PROBABILITY", value_parser = parse_probability)]
    #[arg(default_value_t = ScriptedPolicy::NOISY.random_action_probability)]
    random_action_probability: f64,
    /// The probability of ignoring enemies in each turn
    #[arg(long = "overlooks", value_name = "PROBABILITY", value_parser = parse_probability)]
    #[arg(default_value_t = ScriptedPolicy::NOISY.enemy_miss_probability)]
    enemy_miss_probability: f64,
    /// The random seed of the policy
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Also write the first episode as an animated GIF
    #[arg(long, value_name = "FILE.gif")]
    replay: Option<PathBuf>,
}

struct Transition {
    observation: String,
    action: Action,
}

fn parse_probability(text: &str) -> Result<f64> {
    let probability = text.parse()?;
    ensure!((0.0..=1.0).contains(&probability), "expected a probability from 0 to 1");
    Ok(probability)
}

impl PlayArgs {
    pub fn run_command(self) -> Result<()> {
        let mario = self.rom.as_deref().map(Mario::from_rom_file).transpose()?;
        let create_game = |episode_index: u32| -> Box<dyn Game> {
            match &mario {
                Some(mario) => Box::new(mario.clone()),
                None => Box::new(Nibble::new(u64::from(self.level) + u64::from(episode_index))),
            }
        };
        let mut output = BufWriter::new(io::stdout().lock());
        let mut success_count = 0;
        let mut total_distance = 0.0;
        for episode_index in 0..self.episodes {
            let mut session = GameSession::new(create_game(episode_index));
            let transitions = self.play_episode(&mut session, RngKey::new(self.seed).fold_in(episode_index.into()))?;
            if let Some(path) = self.replay.as_ref().filter(|_| episode_index == 0) {
                let actions = Vec::from_iter(transitions.iter().map(|transition| transition.action));
                let gif = games::render_replay(create_game(episode_index), &actions)?;
                write_output_file(path, &gif, |header| header.starts_with(&gif[..GIF_HEADER_BYTES]))?;
            }
            write_examples(&mut output, &transitions, self.history.unwrap_or(usize::MAX))?;
            success_count += u32::from(session.get_termination_reason() == Some(TerminationReason::Flag));
            total_distance += session.get_distance_fraction();
        }
        output.flush()?;
        let mean_distance = total_distance / f64::from(self.episodes);
        info!("{success_count} of {} games reached the flag; the mean distance is {mean_distance:.3}", self.episodes);
        Ok(())
    }

    fn play_episode(&self, session: &mut GameSession, rng_key: RngKey) -> Result<Vec<Transition>> {
        let policy = ScriptedPolicy {
            random_action_probability: self.random_action_probability,
            enemy_miss_probability: self.enemy_miss_probability,
        };
        let mut transitions = Vec::new();
        while session.get_termination_reason().is_none() && transitions.len() < DEFAULT_MAX_TURNS {
            let observation = session.get_observation();
            let action = policy.select_action(&observation, rng_key.fold_in(transitions.len() as u64));
            session.step(action)?;
            transitions.push(Transition { observation: observation.to_string(), action });
        }
        Ok(transitions)
    }
}

/// Writes examples in which each action is trained once, after the `history_length` turns that RL would show before it.
fn write_examples(output: &mut impl Write, transitions: &[Transition], history_length: usize) -> io::Result<()> {
    let window_size = history_length.saturating_add(1).min(transitions.len()).max(1);
    for (window_index, window) in transitions.windows(window_size).enumerate() {
        let mut messages = Vec::new();
        for (turn_index, Transition { observation, action }) in window.iter().enumerate() {
            let mut assistant_message = json!({"role": "assistant", "content": action.as_str()});
            if window_index > 0 && turn_index < history_length {
                assistant_message["weight"] = 0.into();
            }
            messages.extend([json!({"role": "user", "content": observation}), assistant_message]);
        }
        writeln!(output, "{}", json!({"messages": messages}))?;
    }
    Ok(())
}
