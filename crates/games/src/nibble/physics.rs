//! Movement and collision detection.
//!
//! Positions and velocities are integers in subpixels (1/16 pixel), so the simulation is identical on every machine.

use std::sync::Arc;

use super::level::{GROUND_ROW, Level};
use crate::action::Buttons;
use crate::game::TerminationReason;
use crate::units::{FRAMES_PER_SECOND, ROW_COUNT, TILE_SIZE};

pub const SUBPIXELS_PER_PIXEL: i32 = 16;
pub const SUBPIXELS_PER_TILE: i32 = TILE_SIZE * SUBPIXELS_PER_PIXEL;
/// The side length of the bounding box of the player and of each enemy.
pub const BODY_SIZE: i32 = 12 * SUBPIXELS_PER_PIXEL;
pub const TIME_LIMIT_FRAMES: u32 = 22 * FRAMES_PER_SECOND;

const WALK_SPEED: i32 = 22;
const RUN_SPEED: i32 = 40;
const ACCELERATION: i32 = 2;
const JUMP_SPEED: i32 = 102;
const GRAVITY: i32 = 11;
/// The reduced gravity while the player ascends with A pressed.
const JUMP_GRAVITY: i32 = 5;
const ENEMY_SPEED: i32 = 8;
/// An enemy starts to move when the player comes within this distance.
const ENEMY_ACTIVATION_DISTANCE: i32 = 9 * SUBPIXELS_PER_TILE;
/// An enemy reverses direction at this distance from its spawn position.
const ENEMY_PATROL_DISTANCE: i32 = 4 * SUBPIXELS_PER_TILE;

/// The complete state of a game.
#[derive(Clone)]
pub struct World {
    pub level: Arc<Level>,
    /// The position of the player's left edge.
    pub player_x: i32,
    /// The position of the player's bottom edge. The y axis points down.
    pub player_bottom_y: i32,
    pub velocity_x: i32,
    velocity_y: i32,
    pub is_grounded: bool,
    was_jump_pressed: bool,
    pub enemies: Vec<Enemy>,
    pub frame_count: u32,
    pub termination_reason: Option<TerminationReason>,
}

#[derive(Clone, Copy)]
pub struct Enemy {
    spawn_x: i32,
    /// The total distance that the enemy has moved, in both directions.
    path_length: i32,
}

impl Enemy {
    /// Returns the position of the enemy's left edge.
    pub fn get_x(self) -> i32 {
        let phase = self.path_length % (2 * ENEMY_PATROL_DISTANCE);
        self.spawn_x - ENEMY_PATROL_DISTANCE + (phase - ENEMY_PATROL_DISTANCE).abs()
    }
}

impl World {
    pub fn new(level: Level) -> Self {
        let spawn_enemy = |x: &i32| Enemy { spawn_x: x * SUBPIXELS_PER_PIXEL, path_length: 0 };
        Self {
            enemies: level.enemy_spawn_positions.iter().map(spawn_enemy).collect(),
            level: Arc::new(level),
            player_x: 2 * SUBPIXELS_PER_TILE,
            player_bottom_y: GROUND_ROW * SUBPIXELS_PER_TILE,
            velocity_x: 0,
            velocity_y: 0,
            is_grounded: true,
            was_jump_pressed: false,
            frame_count: 0,
            termination_reason: None,
        }
    }

    pub fn simulate_frame(&mut self, buttons: Buttons) {
        self.move_horizontally(buttons);
        self.move_vertically(buttons);
        self.move_enemies();
        self.frame_count += 1;
        self.termination_reason = self.termination_reason.or(self.detect_termination());
    }

    fn move_horizontally(&mut self, buttons: Buttons) {
        let direction = i32::from(buttons.right) - i32::from(buttons.left);
        let target_velocity = direction * if buttons.b { RUN_SPEED } else { WALK_SPEED };
        self.velocity_x += (target_velocity - self.velocity_x).clamp(-ACCELERATION, ACCELERATION);
        for _ in 0..self.velocity_x.abs() {
            if self.collides_with_terrain(self.player_x + self.velocity_x.signum()) {
                self.velocity_x = 0;
                return;
            }
            self.player_x += self.velocity_x.signum();
        }
    }

    fn move_vertically(&mut self, buttons: Buttons) {
        if self.is_grounded && buttons.a && !self.was_jump_pressed {
            self.velocity_y = -JUMP_SPEED;
        }
        self.was_jump_pressed = buttons.a;
        self.velocity_y += if buttons.a && self.velocity_y < 0 { JUMP_GRAVITY } else { GRAVITY };
        self.player_bottom_y += self.velocity_y;
        self.is_grounded = self.collides_with_terrain(self.player_x);
        if self.is_grounded {
            self.player_bottom_y = (self.player_bottom_y - 1) / SUBPIXELS_PER_TILE * SUBPIXELS_PER_TILE;
            self.velocity_y = 0;
        }
    }

    fn move_enemies(&mut self) {
        for enemy in &mut self.enemies {
            if enemy.path_length > 0 || enemy.spawn_x - self.player_x < ENEMY_ACTIVATION_DISTANCE {
                enemy.path_length += ENEMY_SPEED;
            }
        }
    }

    fn detect_termination(&self) -> Option<TerminationReason> {
        if self.collides_with_enemy() {
            Some(TerminationReason::Enemy)
        } else if self.player_bottom_y - BODY_SIZE > ROW_COUNT * SUBPIXELS_PER_TILE {
            Some(TerminationReason::Pit)
        } else if self.player_x + BODY_SIZE >= self.level.flag_x * SUBPIXELS_PER_PIXEL {
            Some(TerminationReason::Flag)
        } else {
            (self.frame_count >= TIME_LIMIT_FRAMES).then_some(TerminationReason::Timeout)
        }
    }

    /// Returns whether the player would intersect the terrain at `player_x`. The terrain has no overhangs, so testing
    /// the two bottom corners is sufficient.
    fn collides_with_terrain(&self, player_x: i32) -> bool {
        let row = (self.player_bottom_y - 1).div_euclid(SUBPIXELS_PER_TILE);
        let corners = [player_x, player_x + BODY_SIZE - 1];
        corners.into_iter().any(|x| self.level.is_solid(x.div_euclid(SUBPIXELS_PER_TILE), row))
    }

    /// Returns whether the player intersects an enemy. Landing on an enemy is also a collision.
    fn collides_with_enemy(&self) -> bool {
        let enemy_top_y = GROUND_ROW * SUBPIXELS_PER_TILE - BODY_SIZE;
        self.player_bottom_y > enemy_top_y
            && self.enemies.iter().any(|enemy| (enemy.get_x() - self.player_x).abs() < BODY_SIZE)
    }
}
