//! The names of the built-in rewards.

#[derive(Clone, Copy, PartialEq)]
pub enum BuiltinReward {
    ExactMatch,
    Number,
    Boxed,
    Regex,
    Json,
    ValidJson,
}

impl BuiltinReward {
    pub const ALL: [Self; 6] = [Self::ExactMatch, Self::Number, Self::Boxed, Self::Regex, Self::Json, Self::ValidJson];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::ExactMatch => "exact-match",
            Self::Number => "number",
            Self::Boxed => "boxed",
            Self::Regex => "regex",
            Self::Json => "json",
            Self::ValidJson => "valid-json",
        }
    }

    /// Parses `name` case-insensitively, with `_` or a space in place of `-`.
    pub fn from_name(name: &str) -> Option<Self> {
        let name = name.to_lowercase().replace(['_', ' '], "-");
        Self::ALL.into_iter().find(|builtin| builtin.as_str() == name).or((name == "exact").then_some(Self::ExactMatch))
    }
}
