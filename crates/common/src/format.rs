//! Formatting values for messages.

/// Formats a size in decimal units with one decimal digit, such as `65.5 GB`.
pub fn format_bytes(byte_count: usize) -> String {
    bytesize::ByteSize(byte_count as u64).display().si().to_string()
}

/// Escapes control characters other than newline and tab, so that a terminal does not interpret data as commands.
pub fn escape_control_characters(text: &str) -> String {
    let needs_escape = |character: char| character.is_control() && character != '\n' && character != '\t';
    let escape = |character: char| match needs_escape(character) {
        true => character.escape_debug().to_string(),
        false => character.to_string(),
    };
    text.chars().map(escape).collect()
}
