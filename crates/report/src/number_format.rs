//! Formats numbers for display.

/// Rounds `value` to `significant_digits`, but keeps all digits of an integer part that is written in full.
pub fn format_number(value: f64, significant_digits: usize) -> String {
    let rounded: f64 = format!("{value:.*e}", significant_digits - 1).parse().expect("a formatted float parses");
    match rounded.abs() {
        0.0 => "0".into(),
        magnitude if !(1e-3..1e7).contains(&magnitude) => format!("{rounded:e}"),
        magnitude if magnitude >= 10f64.powi(significant_digits as i32) => format!("{value:.0}"),
        _ => rounded.to_string(),
    }
}
