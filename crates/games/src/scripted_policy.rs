//! A rule-based policy that generates SFT data.

use common::RngKey;

use crate::action::Action;
use crate::observation::{ObjectKind, Observation};

/// A policy that runs, and jumps when a hazard is near. It receives the same observations as a model.
#[derive(Clone, Copy, Debug)]
pub struct ScriptedPolicy {
    /// The probability, per turn, of a uniformly random action.
    pub random_action_probability: f64,
    /// The probability, per turn, of ignoring enemies. Above 0.5, the greedy action of a model that imitates this
    /// policy is wrong, so RL has to do more than sharpen the distribution.
    pub enemy_miss_probability: f64,
}

impl ScriptedPolicy {
    /// The noise-free policy.
    pub const EXPERT: Self = Self { random_action_probability: 0.0, enemy_miss_probability: 0.0 };
    /// A policy that rarely reaches the flag.
    pub const NOISY: Self = Self { random_action_probability: 0.1, enemy_miss_probability: 0.6 };

    /// Selects the action for `observation`. `rng_key` determines the noise.
    pub fn select_action(self, observation: &Observation, rng_key: RngKey) -> Action {
        let sample_bernoulli =
            |name, probability: f64| f64::from(rng_key.fold_in_name(name).sample_symmetric()) < 2.0 * probability - 1.0;
        if sample_bernoulli("slip", self.random_action_probability) {
            return Action::ALL[rng_key.fold_in_name("action").sample_below(Action::ALL.len() as u64) as usize];
        }
        let must_jump = observation.objects.iter().any(|object| match object.kind {
            ObjectKind::Pit { .. } => object.distance <= 1,
            ObjectKind::Wall { .. } => object.distance <= 2,
            ObjectKind::Enemy => object.distance <= 3 && !sample_bernoulli("overlook", self.enemy_miss_probability),
            ObjectKind::Flag => false,
        });
        if must_jump { Action::Jump } else { Action::Run }
    }
}
