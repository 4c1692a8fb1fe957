//! Selects a level by rejection sampling, and implements [`Game`].

use common::RngKey;

use super::level::Level;
use super::physics::{BODY_SIZE, SUBPIXELS_PER_PIXEL, SUBPIXELS_PER_TILE, World};
use super::renderer::render_world;
use crate::action::{Action, Buttons};
use crate::error::Result;
use crate::game::{Frame, Game, GameStatus, TerminationReason};
use crate::observation::Observation;
use crate::scene::Scene;
use crate::scripted_policy::ScriptedPolicy;
use crate::session::GameSession;
use crate::units::TILE_SIZE;

/// The built-in game.
#[derive(Clone)]
pub struct Nibble {
    world: World,
}

impl Nibble {
    /// Generates the level with seed `level`. It has four pits, two walls and three enemies.
    /// [`ScriptedPolicy::EXPERT`] reaches its flag, and no constant policy does.
    pub fn new(level: u64) -> Self {
        let generate_candidate = |attempt| Self { world: World::new(Level::new(RngKey::new(level).fold_in(attempt))) };
        let is_acceptable = |game: &Self| {
            game.is_solved_by(|observation| ScriptedPolicy::EXPERT.select_action(observation, RngKey::new(0)))
                && !Action::ALL.into_iter().any(|action| game.is_solved_by(|_| action))
        };
        (0..).map(generate_candidate).find(is_acceptable).expect("the sequence of candidates is infinite")
    }

    fn is_solved_by(&self, policy: impl Fn(&Observation) -> Action) -> bool {
        let mut session = GameSession::new(Box::new(self.clone()));
        while session.get_termination_reason().is_none() {
            session.step(policy(&session.get_observation())).expect("Nibble::advance_frame is infallible");
        }
        session.get_termination_reason() == Some(TerminationReason::Flag)
    }
}

impl Game for Nibble {
    fn advance_frame(&mut self, buttons: Buttons) -> Result<()> {
        self.world.simulate_frame(buttons);
        Ok(())
    }

    fn get_status(&self) -> GameStatus {
        let world = &self.world;
        GameStatus {
            x: world.player_x / SUBPIXELS_PER_PIXEL,
            flag_x: world.level.flag_x - BODY_SIZE / SUBPIXELS_PER_PIXEL,
            is_grounded: world.is_grounded,
            termination_reason: world.termination_reason,
        }
    }

    fn get_observation(&self) -> Observation {
        let world = &self.world;
        let scene = Scene {
            player_right_x: (world.player_x + BODY_SIZE) / SUBPIXELS_PER_PIXEL,
            floor_row: world.player_bottom_y / SUBPIXELS_PER_TILE,
            velocity_x: world.velocity_x,
            end_column: world.level.flag_x / TILE_SIZE,
            is_solid: &|column, row| world.level.is_solid(column, row),
            enemy_positions: world.enemies.iter().map(|enemy| enemy.get_x() / SUBPIXELS_PER_PIXEL).collect(),
            flag_x: world.level.flag_x,
        };
        scene.to_observation()
    }

    fn render_frame(&mut self) -> Frame {
        render_world(&self.world)
    }
}
