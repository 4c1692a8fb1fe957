//! Groups the frames of a game into turns, and computes the reward.

use crate::action::Action;
use crate::error::Result;
use crate::game::{Frame, Game, TerminationReason};
use crate::observation::Observation;
use crate::units::FRAMES_PER_SECOND;

/// The default number of turns after which an episode is truncated.
pub const DEFAULT_MAX_TURNS: usize = 200;

/// The reward for reaching the flag, in addition to the reward of 1 for the full distance.
const FLAG_BONUS: f64 = 0.5;
const PENALTY_PER_SECOND: f64 = 0.005;
/// After this number of frames, a turn ends as soon as the player is grounded.
const MIN_FRAMES_PER_TURN: u32 = 16;
/// After this number of frames, a turn ends even if the player is airborne.
const MAX_FRAMES_PER_TURN: u32 = 180;

/// One episode of a game.
pub struct GameSession {
    game: Box<dyn Game>,
    start_x: i32,
    frame_count: u32,
}

impl GameSession {
    /// Starts an episode. `game` must be in its initial state.
    pub fn new(game: Box<dyn Game>) -> Self {
        Self { start_x: game.get_status().x, game, frame_count: 0 }
    }

    /// Returns the current observation.
    pub fn get_observation(&self) -> Observation {
        self.game.get_observation()
    }

    /// Returns why the game terminated, or `None` while it is running.
    pub fn get_termination_reason(&self) -> Option<TerminationReason> {
        self.game.get_status().termination_reason
    }

    /// Returns the player's position as a fraction of the distance from the start to the flag.
    pub fn get_distance_fraction(&self) -> f64 {
        let status = self.game.get_status();
        let fraction = f64::from(status.x - self.start_x) / f64::from(status.flag_x - self.start_x);
        if status.termination_reason == Some(TerminationReason::Flag) { 1.0 } else { fraction.min(1.0) }
    }

    /// Returns the simulated time since the start of the episode.
    pub fn get_elapsed_seconds(&self) -> f64 {
        f64::from(self.frame_count) / f64::from(FRAMES_PER_SECOND)
    }

    /// Returns the cumulative reward: the distance fraction, minus the time penalty, plus the flag bonus.
    pub fn get_total_reward(&self) -> f64 {
        let bonus = if self.get_termination_reason() == Some(TerminationReason::Flag) { FLAG_BONUS } else { 0.0 };
        self.get_distance_fraction() - PENALTY_PER_SECOND * self.get_elapsed_seconds() + bonus
    }

    /// Simulates one turn of `action`. A terminated game does not change.
    pub fn step(&mut self, action: Action) -> Result<()> {
        self.step_with_callback(action, |_| Ok(()))
    }

    /// Like [`Self::step`], but calls `on_frame` after each frame.
    pub(crate) fn step_with_callback(
        &mut self,
        action: Action,
        mut on_frame: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        for frame_index in 0..MAX_FRAMES_PER_TURN {
            let status = self.game.get_status();
            if status.termination_reason.is_some() || frame_index >= MIN_FRAMES_PER_TURN && status.is_grounded {
                break;
            }
            self.game.advance_frame(action.get_buttons(frame_index))?;
            self.frame_count += 1;
            on_frame(self)?;
        }
        Ok(())
    }

    pub(crate) fn frame_count(&self) -> u32 {
        self.frame_count
    }

    pub(crate) fn render_frame(&mut self) -> Frame {
        self.game.render_frame()
    }
}
