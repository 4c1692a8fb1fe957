//! Converts the state of either game to an observation.

use crate::observation::{ObjectKind, Observation, VisibleObject};
use crate::units::{ROW_COUNT, TILE_SIZE};

/// Objects at this distance in tiles, or further, are not observed.
const VIEW_DISTANCE: i32 = 7;
/// The lowest speed that is observed as `fast`, in 1/16 pixel per frame.
const MIN_FAST_SPEED: i32 = 30;

/// The player's surroundings. Horizontal positions are level coordinates in pixels.
pub struct Scene<'a> {
    /// The position of the player's right edge.
    pub player_right_x: i32,
    /// The row of the tiles on which the player stands.
    pub floor_row: i32,
    /// The player's horizontal velocity, in 1/16 pixel per frame.
    pub velocity_x: i32,
    /// The first column for which `is_solid` is not valid.
    pub end_column: i32,
    /// Returns whether the tile at `(column, row)` is solid.
    pub is_solid: &'a dyn Fn(i32, i32) -> bool,
    /// The position of each enemy's left edge.
    pub enemy_positions: Vec<i32>,
    pub flag_x: i32,
}

impl Scene<'_> {
    pub fn to_observation(&self) -> Observation {
        // The column of the player's right edge is included, because that edge can overhang a pit.
        let first_column = (self.player_right_x - 1).div_euclid(TILE_SIZE);
        let terrain = (first_column..self.end_column.min(first_column + VIEW_DISTANCE + 2))
            .filter_map(|column| Some((column * TILE_SIZE, self.detect_terrain_object(column, first_column)?)));
        let enemies = self.enemy_positions.iter().filter(|&&x| x > self.player_right_x - TILE_SIZE);
        let enemies = enemies.map(|&x| (x, ObjectKind::Enemy));
        let mut positioned_objects: Vec<_> = terrain.chain(enemies).chain([(self.flag_x, ObjectKind::Flag)]).collect();
        positioned_objects.sort_by_key(|(x, _)| *x);
        let objects = positioned_objects
            .into_iter()
            .map(|(x, kind)| VisibleObject { kind, distance: (x - self.player_right_x).max(0) / TILE_SIZE })
            .filter(|object| object.distance < VIEW_DISTANCE);
        Observation { is_fast: self.velocity_x >= MIN_FAST_SPEED, objects: objects.collect() }
    }

    /// Returns the pit or wall that starts at `column`. A pit under `first_column` counts as starting there.
    fn detect_terrain_object(&self, column: i32, first_column: i32) -> Option<ObjectKind> {
        if self.is_pit(column) && (column == first_column || !self.is_pit(column - 1)) {
            let width = (column..self.end_column).take_while(|&column| self.is_pit(column)).count() as i32;
            return Some(ObjectKind::Pit { width });
        }
        let height = self.get_wall_height(column);
        (height > self.get_wall_height(column - 1)).then_some(ObjectKind::Wall { height })
    }

    fn is_pit(&self, column: i32) -> bool {
        !(self.floor_row - 1..ROW_COUNT).any(|row| (self.is_solid)(column, row))
    }

    fn get_wall_height(&self, column: i32) -> i32 {
        (0..self.floor_row).rev().take_while(|&row| (self.is_solid)(column, row)).count() as i32
    }
}
