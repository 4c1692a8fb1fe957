//! Renders an episode as an animated GIF.

use gif::{Encoder, Repeat};

use crate::action::Action;
use crate::error::Result;
use crate::game::{Frame, Game};
use crate::session::GameSession;
use crate::units::FRAMES_PER_SECOND;

/// The number of game frames per GIF frame.
const FRAME_STRIDE: u32 = 3;
const FRAME_DELAY_CENTISECONDS: u16 = (100 * FRAME_STRIDE / FRAMES_PER_SECOND) as u16;
const FINAL_FRAME_DELAY_CENTISECONDS: u16 = 150;
/// The palette quantizer only runs on frames with more than 256 colors, which neither game renders.
const QUANTIZER_SPEED: i32 = 30;

/// Applies `actions` to `game`, which must be in its initial state, and returns a GIF that plays in real time.
pub fn render_replay(game: Box<dyn Game>, actions: &[Action]) -> Result<Vec<u8>> {
    let mut session = GameSession::new(game);
    let Frame { width, height, .. } = session.render_frame();
    let mut encoder = Encoder::new(Vec::new(), width, height, &[])?;
    encoder.set_repeat(Repeat::Infinite)?;
    let mut append_frame = |session: &mut GameSession, delay| {
        let frame = gif::Frame::from_rgba_speed(width, height, &mut session.render_frame().rgba, QUANTIZER_SPEED);
        Ok(encoder.write_frame(&gif::Frame { delay, ..frame })?)
    };
    for &action in actions {
        session.step_with_callback(action, |session| match session.frame_count() % FRAME_STRIDE {
            0 => append_frame(session, FRAME_DELAY_CENTISECONDS),
            _ => Ok(()),
        })?;
    }
    append_frame(&mut session, FINAL_FRAME_DELAY_CENTISECONDS)?;
    Ok(encoder.into_inner()?)
}
