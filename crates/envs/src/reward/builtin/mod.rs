//! The rewards that require no user code. Each returns 1 or 0.

mod matcher;
mod math;
mod name;

pub use matcher::AnswerMatcher;
pub use name::BuiltinReward;
