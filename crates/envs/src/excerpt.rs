//! Quoting user data in error messages.

const MAX_EXCERPT_CHARACTERS: usize = 200;

/// Returns the first 200 characters of `text`, quoted and with control characters escaped.
pub fn format_excerpt(text: &str) -> String {
    match text.char_indices().nth(MAX_EXCERPT_CHARACTERS) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
