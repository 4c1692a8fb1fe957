//! Losses: from the scores of a `Datum`'s targets to the gradients with respect to those scores.

mod cross_entropy;
mod kl;
mod policy;
mod policy_statistics;
mod reduction;

pub use cross_entropy::CrossEntropyLoss;
pub use kl::KlEstimator;
pub use policy::{PolicyLoss, PolicyLossInputs, PolicyLossTerms, PolicySurrogate};
pub use policy_statistics::PolicyStatistics;
pub use reduction::LossReduction;
