//! The tile grid and frame rate that both games share.

/// The side length of a tile, in pixels.
pub const TILE_SIZE: i32 = 16;
/// The height of a level, in tiles. Row 0 is the top row.
pub const ROW_COUNT: i32 = 13;
pub const FRAMES_PER_SECOND: u32 = 60;
