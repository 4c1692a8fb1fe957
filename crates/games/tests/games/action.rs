//! Parsing actions from completions.

use common::RngKey;
use halfbyte_games::Action;

#[test]
fn parse_completion_uses_last_word() {
    for (completion, expected) in [
        ("jump", Some(Action::Jump)),
        (" **Run**.\n", Some(Action::Run)),
        ("<think>run or jump?</think>I will HOP", Some(Action::Hop)),
        ("jumps", None),
        ("run away", None),
        ("", None),
    ] {
        assert_eq!(Action::parse_completion(completion), expected, "{completion:?}");
    }
}

#[test]
fn parse_completion_ignores_arbitrary_prefix() {
    for seed in 0..2000 {
        let rng_key = RngKey::new(seed);
        let sample_character = |index| char::from_u32(rng_key.fold_in(index).sample_below(1 << (7 + seed % 14)) as u32);
        let noise: String = (0..seed % 20).filter_map(sample_character).collect();
        let action = Action::ALL[seed as usize % Action::ALL.len()];
        assert_eq!(Action::parse_completion(&format!("{noise} {}.", action.as_str())), Some(action), "{noise:?}");
        assert_eq!(Action::parse_completion(&format!("{} {noise}é", action.as_str())), None, "{noise:?}");
    }
}
