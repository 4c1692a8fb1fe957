//! The syntax that names a Python function or class.

/// A function or class in a file or module.
#[derive(Clone, Copy, PartialEq)]
pub struct PythonTarget<'a> {
    /// A file path or a module name.
    pub location: &'a str,
    /// The dotted name of the object within `location`.
    pub attribute: &'a str,
}

impl<'a> PythonTarget<'a> {
    /// Parses `LOCATION:ATTRIBUTE`, or a dotted path, which is the syntax of Miles.
    pub fn from_text(text: &'a str) -> Option<Self> {
        let (location, attribute) = text.rsplit_once(':').or(text.rsplit_once('.').filter(|_| !is_file_path(text)))?;
        let target = Self { location: location.trim(), attribute: attribute.trim() };
        let is_name_character = |character: char| character.is_alphanumeric() || "_.".contains(character);
        (!target.attribute.is_empty() && target.attribute.chars().all(is_name_character)).then_some(target)
    }

    /// Formats the target as `LOCATION:ATTRIBUTE`, without the directory of a file.
    pub fn format_without_directory(self) -> String {
        format!("{}:{}", self.location.rsplit('/').next().unwrap_or(self.location), self.attribute)
    }
}

/// Returns whether `location` is a file path and not a module name.
pub fn is_file_path(location: &str) -> bool {
    location.contains('/') || location.to_lowercase().ends_with(".py")
}
