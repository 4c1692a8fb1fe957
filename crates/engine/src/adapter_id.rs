//! The handle of a policy in the engine.

use serde::{Deserialize, Serialize};

/// Identifies an adapter on all ranks. Ids are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct AdapterId(pub(crate) u64);

impl AdapterId {
    /// The model's weights without an adapter. They train if the engine was created with a backward mode.
    pub const BASE: Self = Self(0);
}
