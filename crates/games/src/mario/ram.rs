//! Decodes the game state from the console's RAM. The addresses come from public RAM maps.

use crate::game::{GameStatus, TerminationReason};
use crate::observation::Observation;
use crate::scene::Scene;
use crate::units::{ROW_COUNT, TILE_SIZE};

/// The addresses of the two bytes of a horizontal position.
#[derive(Clone, Copy)]
struct PositionAddress {
    page: usize,
    pixel: usize,
}

const PLAYER_STATE_ADDRESS: usize = 0x000E;
const ENEMY_ACTIVE_ADDRESS: usize = 0x000F;
const ENEMY_TYPE_ADDRESS: usize = 0x0016;
/// The value is 0 on the ground, and 3 on the flagpole or a vine.
const FLOAT_STATE_ADDRESS: usize = 0x001D;
const VELOCITY_X_ADDRESS: usize = 0x0057;
/// An array of positions: the player has index 0, and the enemy slots follow.
const OBJECT_X_ADDRESS: PositionAddress = PositionAddress { page: 0x006D, pixel: 0x0086 };
/// The value is 0 above the screen, 1 on the screen, and greater below it.
const PLAYER_Y_PAGE_ADDRESS: usize = 0x00B5;
const PLAYER_Y_ADDRESS: usize = 0x03B8;
const TERRAIN_ADDRESS: usize = 0x0500;
const SCREEN_LEFT_ADDRESS: PositionAddress = PositionAddress { page: 0x071A, pixel: 0x071C };
const LEVEL_TIMER_ADDRESS: usize = 0x07F8;

const ENEMY_SLOT_COUNT: usize = 5;
const DYING_STATES: [u8; 2] = [0x0B, 0x06];
const FLAGPOLE_TYPE: u8 = 0x31;
/// This enemy type and all greater ones are lifts, flags and other objects that are harmless in this level.
const FIRST_HARMLESS_TYPE: u8 = 0x24;
/// The tile codes of empty space, the flagpole, hidden blocks and coins.
const PASSABLE_TILES: [u8; 6] = [0x00, 0x24, 0x25, 0x5F, 0x60, 0xC2];
const COLUMNS_PER_PAGE: i32 = 16;
const FLAG_X: i32 = 3161;

/// The console's 2 KB of work RAM.
#[derive(Clone, Copy)]
pub struct MarioRam<'a>(pub &'a [u8; 2048]);

impl MarioRam<'_> {
    /// Returns the remaining time that the game displays.
    pub fn get_level_timer(self) -> u32 {
        self.0[LEVEL_TIMER_ADDRESS..][..3].iter().fold(0, |number, &digit| 10 * number + u32::from(digit))
    }

    /// Returns the player's position and whether the game has terminated.
    pub fn get_status(self) -> GameStatus {
        GameStatus {
            x: self.read_position(OBJECT_X_ADDRESS, 0),
            flag_x: FLAG_X,
            is_grounded: self.0[FLOAT_STATE_ADDRESS] == 0,
            termination_reason: self.get_termination_reason(),
        }
    }

    /// Returns the part of the state that a policy observes.
    pub fn get_observation(self) -> Observation {
        let is_harmful = |slot: &usize| {
            self.0[ENEMY_ACTIVE_ADDRESS + slot] != 0 && self.0[ENEMY_TYPE_ADDRESS + slot] < FIRST_HARMLESS_TYPE
        };
        let enemy_slots = (0..ENEMY_SLOT_COUNT).filter(is_harmful);
        let scene = Scene {
            player_right_x: self.read_position(OBJECT_X_ADDRESS, 0) + TILE_SIZE,
            // The y coordinate is the top of a two-tile bounding box, and the terrain starts two tiles below the top
            // of the screen, so the two offsets cancel.
            floor_row: (i32::from(self.0[PLAYER_Y_ADDRESS]) / TILE_SIZE).min(ROW_COUNT),
            velocity_x: (self.0[VELOCITY_X_ADDRESS] as i8).into(),
            // The terrain is a ring buffer, whose entries are stale beyond the right edge of the screen.
            end_column: self.read_position(SCREEN_LEFT_ADDRESS, 0) / TILE_SIZE + COLUMNS_PER_PAGE,
            is_solid: &|column, row| self.is_solid(column, row),
            enemy_positions: enemy_slots.map(|slot| self.read_position(OBJECT_X_ADDRESS, slot + 1)).collect(),
            flag_x: FLAG_X + TILE_SIZE,
        };
        scene.to_observation()
    }

    fn get_termination_reason(self) -> Option<TerminationReason> {
        let enemy_types = &self.0[ENEMY_TYPE_ADDRESS..=ENEMY_TYPE_ADDRESS + ENEMY_SLOT_COUNT];
        if self.0[FLOAT_STATE_ADDRESS] == 3 && enemy_types.contains(&FLAGPOLE_TYPE) {
            Some(TerminationReason::Flag)
        } else if self.0[PLAYER_Y_PAGE_ADDRESS] > 1 {
            Some(TerminationReason::Pit)
        } else if self.get_level_timer() == 0 {
            Some(TerminationReason::Timeout)
        } else {
            DYING_STATES.contains(&self.0[PLAYER_STATE_ADDRESS]).then_some(TerminationReason::Enemy)
        }
    }

    fn read_position(self, address: PositionAddress, index: usize) -> i32 {
        256 * i32::from(self.0[address.page + index]) + i32::from(self.0[address.pixel + index])
    }

    fn is_solid(self, column: i32, row: i32) -> bool {
        let column = column.rem_euclid(2 * COLUMNS_PER_PAGE);
        let tile_index = (column / COLUMNS_PER_PAGE * ROW_COUNT + row) * COLUMNS_PER_PAGE + column % COLUMNS_PER_PAGE;
        (0..ROW_COUNT).contains(&row) && !PASSABLE_TILES.contains(&self.0[TERRAIN_ADDRESS + tile_index as usize])
    }
}
