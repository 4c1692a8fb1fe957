use halfbyte_games::{Action, Game, GameSession, Observation};

pub struct FinishedEpisode {
    pub session: GameSession,
    pub actions: Vec<Action>,
}

/// Runs `game` until it terminates. `policy` receives the observation and the turn index.
pub fn run_episode(game: impl Game + 'static, policy: impl Fn(&Observation, u64) -> Action) -> FinishedEpisode {
    let mut session = GameSession::new(Box::new(game));
    let mut actions = Vec::new();
    while session.get_termination_reason().is_none() {
        let action = policy(&session.get_observation(), actions.len() as u64);
        session.step(action).unwrap();
        actions.push(action);
    }
    FinishedEpisode { session, actions }
}

/// Returns the RGBA pixels of each frame of `gif`.
pub fn decode_gif_frames(gif: &[u8]) -> Vec<Vec<u8>> {
    let mut options = gif::DecodeOptions::new();
    options.set_color_output(gif::ColorOutput::RGBA);
    options.read_info(gif).unwrap().into_iter().map(|frame| frame.unwrap().buffer.into_owned()).collect()
}
