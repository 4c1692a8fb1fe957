//! The built-in game.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use common::RngKey;
use halfbyte_games::{
    Action, Buttons, Game, GameSession, Nibble, ObjectKind, Observation, ScriptedPolicy, TerminationReason,
    render_replay,
};

use crate::helpers::{FinishedEpisode, decode_gif_frames, run_episode};

/// The example run trains on level 0, and evaluates on the others.
const LEVELS: RangeInclusive<u64> = 0..=10;

fn measure_win_rate(level: u64, episode_count: u64, policy: impl Fn(&Observation, RngKey) -> Action) -> f64 {
    let game = Nibble::new(level);
    let is_win = |seed: &u64| {
        let episode =
            run_episode(game.clone(), |observation, turn| policy(observation, RngKey::new(*seed).fold_in(turn)));
        episode.session.get_termination_reason() == Some(TerminationReason::Flag)
    };
    (0..episode_count).filter(is_win).count() as f64 / episode_count as f64
}

fn run_expert_episode(level: u64) -> FinishedEpisode {
    run_episode(Nibble::new(level), |observation, _| ScriptedPolicy::EXPERT.select_action(observation, RngKey::new(0)))
}

#[test]
fn levels_are_distinct_and_have_nine_hazards_of_three_kinds() {
    let mut hazard_sequences = HashSet::new();
    for level in LEVELS {
        let mut session = GameSession::new(Box::new(Nibble::new(level)));
        let mut hazards = Vec::new();
        for action in run_expert_episode(level).actions {
            if action == Action::Jump {
                hazards.extend(session.get_observation().objects.first().map(|object| object.kind));
            }
            session.step(action).unwrap();
        }
        let count_hazards = |predicate: fn(&ObjectKind) -> bool| hazards.iter().filter(|kind| predicate(kind)).count();
        assert_eq!(count_hazards(|kind| matches!(kind, ObjectKind::Pit { .. })), 4, "level {level}");
        assert_eq!(count_hazards(|kind| matches!(kind, ObjectKind::Wall { .. })), 2, "level {level}");
        assert_eq!(count_hazards(|kind| *kind == ObjectKind::Enemy), 3, "level {level}");
        assert_eq!(session.get_termination_reason(), Some(TerminationReason::Flag));
        assert_eq!(session.get_distance_fraction(), 1.0);
        assert_eq!(session.get_total_reward(), 1.0 - 0.005 * session.get_elapsed_seconds() + 0.5);
        assert!(hazard_sequences.insert(format!("{hazards:?}")));
    }
}

/// A breadth-first search over all actions, which identifies a state by its position and observation.
#[test]
fn training_level_requires_at_least_twenty_turns() {
    let game = Nibble::new(0);
    let mut frontier = vec![Vec::new()];
    let mut visited_states = HashSet::new();
    for _ in 1..20 {
        let successors = frontier.iter().flat_map(|path| Action::ALL.map(|action| [&path[..], &[action]].concat()));
        let reaches_new_state = |path: &Vec<Action>| {
            let mut session = GameSession::new(Box::new(game.clone()));
            path.iter().for_each(|&action| session.step(action).unwrap());
            assert_ne!(session.get_termination_reason(), Some(TerminationReason::Flag), "{path:?}");
            session.get_termination_reason().is_none()
                && visited_states
                    .insert((session.get_distance_fraction().to_bits(), session.get_observation().to_string()))
        };
        frontier = successors.filter(reaches_new_state).collect();
    }
    assert!(!frontier.is_empty());
}

#[test]
fn constant_and_random_policies_rarely_win() {
    let sample_action =
        |actions: &[Action], rng_key: RngKey| actions[rng_key.sample_below(actions.len() as u64) as usize];
    for level in LEVELS {
        for action in Action::ALL {
            assert_eq!(measure_win_rate(level, 1, |_, _| action), 0.0, "level {level}, {action:?}");
        }
        assert!(
            measure_win_rate(level, 300, |_, rng_key| sample_action(&Action::ALL, rng_key)) <= 0.05,
            "level {level}"
        );
    }
    // On the training level, this also holds for every open-loop mixture of the three running actions.
    for run_count in 0..=8 {
        for jump_count in 0..=8 - run_count {
            let hop_count = 8 - run_count - jump_count;
            let mixture =
                [vec![Action::Run; run_count], vec![Action::Jump; jump_count], vec![Action::Hop; hop_count]].concat();
            let win_rate = measure_win_rate(0, 1000, |_, rng_key| sample_action(&mixture, rng_key));
            assert!(win_rate <= 0.05, "{mixture:?}: {win_rate}");
        }
    }
}

#[test]
fn noisy_policy_has_low_but_nonzero_win_rate() {
    let win_rate =
        measure_win_rate(0, 400, |observation, rng_key| ScriptedPolicy::NOISY.select_action(observation, rng_key));
    assert!((0.02..0.25).contains(&win_rate), "{win_rate}");
}

#[test]
fn every_termination_reason_is_reachable() {
    let run_constant_policy = |level, action| {
        run_episode(Nibble::new(level), |_, _| action).session.get_termination_reason().unwrap().as_str()
    };
    assert_eq!(run_constant_policy(0, Action::Wait), "clock");
    let reasons = HashSet::from_iter(LEVELS.map(|level| run_constant_policy(level, Action::Run)));
    assert_eq!(reasons, HashSet::from(["pit", "enemy", "clock"]));
}

#[test]
fn player_accelerates_and_decelerates() {
    let mut game = Nibble::new(0);
    let mut positions = Vec::new();
    for frame_index in 0..50 {
        game.advance_frame(Buttons { right: frame_index < 24, b: true, ..Buttons::default() }).unwrap();
        positions.push(game.get_status().x);
    }
    let get_displacement = |frame_index: usize| positions[frame_index + 4] - positions[frame_index];
    assert!(get_displacement(0) < get_displacement(8), "{positions:?}");
    assert!(get_displacement(8) < get_displacement(19), "{positions:?}");
    assert!(get_displacement(28) > 0, "{positions:?}");
    assert_eq!(get_displacement(45), 0, "{positions:?}");
}

#[test]
fn longer_button_press_extends_jump() {
    let count_airborne_frames = |press_frame_count: usize| {
        let mut game = Nibble::new(0);
        let advance_and_test_landing = |frame_index: &usize| {
            game.advance_frame(Buttons { a: *frame_index < press_frame_count, ..Buttons::default() }).unwrap();
            game.get_status().is_grounded
        };
        (0..).find(advance_and_test_landing).unwrap()
    };
    assert!([1, 6, 12, 20].map(count_airborne_frames).is_sorted_by(|left, right| left < right));
}

#[test]
fn replay_contains_every_third_frame() {
    let FinishedEpisode { session, actions } = run_expert_episode(0);
    let frames = decode_gif_frames(&render_replay(Box::new(Nibble::new(0)), &actions).unwrap());
    assert_eq!(frames.len(), (session.get_elapsed_seconds() * 60.0).round() as usize / 3 + 1);
    let mut game = Nibble::new(0);
    (0..3).for_each(|_| game.advance_frame(Buttons { right: true, b: true, ..Buttons::default() }).unwrap());
    // `assert_eq!` would print 200 KB per frame.
    assert!(frames[0] == game.render_frame().rgba);
    assert!(frames[0] != frames[20]);
}
