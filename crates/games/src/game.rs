//! The frame-level interface of a game.

use crate::action::Buttons;
use crate::error::Result;
use crate::observation::Observation;

/// A deterministic simulation of one level: equal input sequences give equal states.
pub trait Game: Send {
    /// Simulates one frame with `buttons` pressed.
    fn advance_frame(&mut self, buttons: Buttons) -> Result<()>;

    /// Returns the player's position and whether the game has terminated.
    fn get_status(&self) -> GameStatus;

    /// Returns the part of the state that a policy observes.
    fn get_observation(&self) -> Observation;

    /// Renders the current frame.
    fn render_frame(&mut self) -> Frame;
}

/// The state from which turn boundaries and rewards are computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GameStatus {
    /// The player's horizontal position in the level, in pixels.
    pub x: i32,
    /// The value of `x` at which the player reaches the flag.
    pub flag_x: i32,
    /// Whether the player stands on a solid tile.
    pub is_grounded: bool,
    /// Why the game terminated, or `None` while it is running.
    pub termination_reason: Option<TerminationReason>,
}

/// The event that terminated a game.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TerminationReason {
    /// The player reached the flag.
    Flag,
    /// The player fell into a pit.
    Pit,
    /// The player collided with an enemy.
    Enemy,
    /// The level timer expired.
    Timeout,
}

impl TerminationReason {
    /// Returns the value that is stored under an episode's `ending` key.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Flag => "flag",
            Self::Pit => "pit",
            Self::Enemy => "enemy",
            Self::Timeout => "clock",
        }
    }
}

/// A rendered frame.
pub struct Frame {
    /// The width in pixels.
    pub width: u16,
    /// The height in pixels.
    pub height: u16,
    /// The pixels in row-major order, four bytes each.
    pub rgba: Vec<u8>,
}
