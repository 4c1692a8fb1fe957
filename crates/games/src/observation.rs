//! The observation space and its text format.

use std::fmt;

/// What a policy observes. It is formatted as text such as `fast pit1x3 enemy6`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Observation {
    /// Whether the player moves right at approximately running speed.
    pub is_fast: bool,
    /// The visible objects, by ascending distance.
    pub objects: Vec<VisibleObject>,
}

/// An object in front of the player.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VisibleObject {
    /// The type and size of the object.
    pub kind: ObjectKind,
    /// The number of complete tiles between the player and the object.
    pub distance: i32,
}

/// The type of an object. Sizes are in tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names are self-explanatory")]
pub enum ObjectKind {
    Pit { width: i32 },
    Wall { height: i32 },
    Enemy,
    Flag,
}

impl fmt::Display for Observation {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(if self.is_fast { "fast" } else { "slow" })?;
        if self.objects.is_empty() {
            return formatter.write_str(" clear");
        }
        // A space before a digit would be a separate token.
        self.objects.iter().try_for_each(|VisibleObject { kind, distance }| match kind {
            ObjectKind::Pit { width } => write!(formatter, " pit{distance}x{width}"),
            ObjectKind::Wall { height } => write!(formatter, " wall{distance}x{height}"),
            ObjectKind::Enemy => write!(formatter, " enemy{distance}"),
            ObjectKind::Flag => write!(formatter, " flag{distance}"),
        })
    }
}
