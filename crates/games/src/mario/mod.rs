//! World 1-1 of Super Mario Bros., emulated from a ROM that the user provides.

mod emulator;
mod ram;

pub use emulator::Mario;
pub use ram::MarioRam;
