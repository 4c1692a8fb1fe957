//! Side-scrolling games with text observations. Each [`Game`] runs in a [`GameSession`], which defines the turns and
//! the reward, so both games have the same observation and action spaces.

mod action;
mod error;
mod game;
mod mario;
mod nibble;
mod observation;
mod replay;
mod scene;
mod scripted_policy;
mod session;
mod units;

pub use action::{Action, Buttons};
pub use error::{Error, Result, RomError};
pub use game::{Frame, Game, GameStatus, TerminationReason};
pub use mario::{Mario, MarioRam};
pub use nibble::Nibble;
pub use observation::{ObjectKind, Observation, VisibleObject};
pub use replay::render_replay;
pub use scripted_policy::ScriptedPolicy;
pub use session::{DEFAULT_MAX_TURNS, GameSession};
