//! Nibble, the built-in game: a 4-bit character crosses a circuit board with pits, walls and enemies.

mod game;
mod level;
mod physics;
mod renderer;

pub use game::Nibble;
