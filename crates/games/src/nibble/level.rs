//! Procedural level generation.

use common::RngKey;

use crate::units::{ROW_COUNT, TILE_SIZE};

/// The top row of the ground.
pub const GROUND_ROW: i32 = 11;
const WALL_WIDTH: usize = 2;
/// The number of columns after the flag, which is enough to fill the screen.
const TRAILING_COLUMN_COUNT: usize = 16;

#[derive(Clone, Copy)]
enum Hazard {
    Pit { width: usize },
    Wall,
    Enemy,
}

const HAZARDS: [Hazard; 9] = [
    Hazard::Pit { width: 2 },
    Hazard::Pit { width: 3 },
    Hazard::Pit { width: 3 },
    Hazard::Pit { width: 3 },
    Hazard::Wall,
    Hazard::Wall,
    Hazard::Enemy,
    Hazard::Enemy,
    Hazard::Enemy,
];

pub struct Level {
    /// The highest solid row of each column, or [`ROW_COUNT`] for a pit.
    surface_rows: Vec<i32>,
    /// The initial position of each enemy, in pixels.
    pub enemy_spawn_positions: Vec<i32>,
    /// The position of the flag, in pixels.
    pub flag_x: i32,
}

impl Level {
    pub fn new(rng_key: RngKey) -> Self {
        let mut hazards = HAZARDS;
        for index in 1..hazards.len() {
            let swap_index = rng_key.fold_in_name("order").fold_in(index as u64).sample_below(index as u64 + 1);
            hazards.swap(index, swap_index as usize);
        }
        let mut surface_rows = Vec::new();
        let mut enemy_spawn_positions = Vec::new();
        for (index, hazard) in hazards.into_iter().enumerate() {
            let sample_below =
                |name, bound| rng_key.fold_in(index as u64).fold_in_name(name).sample_below(bound) as usize;
            surface_rows.extend(vec![GROUND_ROW; 10 + sample_below("approach", 4)]);
            match hazard {
                Hazard::Pit { width } => surface_rows.extend(vec![ROW_COUNT; width]),
                Hazard::Wall => surface_rows.extend([GROUND_ROW - 2 - sample_below("height", 2) as i32; WALL_WIDTH]),
                Hazard::Enemy => {
                    surface_rows.extend([GROUND_ROW; 2]);
                    enemy_spawn_positions.push(surface_rows.len() as i32 * TILE_SIZE);
                }
            }
        }
        surface_rows.extend([GROUND_ROW; 10]);
        let flag_x = surface_rows.len() as i32 * TILE_SIZE;
        surface_rows.extend([GROUND_ROW; TRAILING_COLUMN_COUNT]);
        Self { surface_rows, enemy_spawn_positions, flag_x }
    }

    /// Returns the highest solid row of `column`. Columns outside the level are walls of unbounded height.
    pub fn get_surface_row(&self, column: i32) -> i32 {
        usize::try_from(column).ok().and_then(|column| self.surface_rows.get(column)).copied().unwrap_or(i32::MIN)
    }

    pub fn is_solid(&self, column: i32, row: i32) -> bool {
        let surface_row = self.get_surface_row(column);
        surface_row < ROW_COUNT && row >= surface_row
    }
}
