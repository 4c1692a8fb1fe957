//! Extracts and compares mathematical answers. Numbers are exact rationals, and are compared without a tolerance.

use std::sync::LazyLock;

use num_rational::BigRational;
use regex::{Captures, Regex};

use crate::error::ExampleError;

/// Longer numbers are rejected, because parsing takes quadratic time.
const MAX_NUMBER_LENGTH: usize = 1000;

fn compile_pattern(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is valid")
}

static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    let decimal = r"(?:[0-9]{1,3}(?:,[0-9]{3})+(?-u:\b)|[0-9]+)(?:\.[0-9]+)?|(?-u:\B)\.[0-9]+";
    // A sign directly after a letter or a digit is a hyphen or a subtraction.
    compile_pattern(&format!(
        r"(?x) (?<sign>(?-u:\B)-\\?\$?)?
        (?: (?:(?<integer>[0-9]+)\ ?)? \\frac\{{(?<numerator>-?(?:{decimal}))\}}\{{(?<denominator>-?(?:{decimal}))\}}
          | (?<digits>{decimal}) (?: [eE](?<exponent>[+-]?[0-9]{{1,3}})(?-u:\b) | /(?<divisor>{decimal}) )? )"
    ))
});

/// Rewrites variant notations of signs, separators and fractions to the forms that [`NUMBER`] matches.
fn normalize_notation(text: &str) -> String {
    static SHORT_FRACTION: LazyLock<Regex> = LazyLock::new(|| compile_pattern(r"\\frac ?([0-9]) ?([0-9])"));
    let replacements =
        [("\u{2212}", "-"), ("{,}", ","), (r",\!", ","), (r"\dfrac", r"\frac"), (r"\tfrac", r"\frac"), (r"\,", "")];
    let text = replacements.iter().fold(text.to_owned(), |text, (from, to)| text.replace(from, to));
    SHORT_FRACTION.replace_all(&text, r"\frac{$1}{$2}").into_owned()
}

fn compute_power_of_ten(exponent: i32) -> BigRational {
    BigRational::from_integer(10.into()).pow(exponent)
}

fn parse_decimal(text: &str) -> Option<BigRational> {
    let fraction_digit_count = text.split_once('.').map_or(0, |(_, fraction)| fraction.len());
    let digits = BigRational::from_integer(text.replace([',', '.'], "").parse().ok()?);
    Some(compute_power_of_ten(-(fraction_digit_count as i32)) * digits)
}

/// Evaluates a match of [`NUMBER`]. Returns `None` for a division by zero.
fn evaluate_number(captures: &Captures) -> Option<BigRational> {
    if captures[0].len() > MAX_NUMBER_LENGTH {
        return None;
    }
    let parse_group = |names: &[&str], default| {
        parse_decimal(names.iter().find_map(|name| captures.name(name)).map_or(default, |group| group.as_str()))
    };
    let exponent = captures.name("exponent").map_or(Some(0), |exponent| exponent.as_str().parse().ok())?;
    let numerator = parse_group(&["numerator", "digits"], "0")? * compute_power_of_ten(exponent);
    let denominator = parse_group(&["denominator", "divisor"], "1").filter(|value| *value != BigRational::default())?;
    let magnitude = parse_group(&["integer"], "0")? + numerator / denominator;
    Some(if captures.name("sign").is_some() { -magnitude } else { magnitude })
}

/// Returns the number in `text` if it contains exactly one.
fn extract_single_number(text: &str) -> Option<BigRational> {
    let text = normalize_notation(text);
    let mut matches = NUMBER.captures_iter(&text);
    let single_match = matches.next().filter(|_| matches.next().is_none())?;
    // With one of these symbols, the number is only an operand of the answer.
    let is_operand = [r"\sqrt", r"\pi", "π", "√"].iter().any(|symbol| text.contains(symbol));
    evaluate_number(&single_match).filter(|_| !is_operand)
}

/// Returns the content of the last `\boxed{}`, or `None` if its brace is never closed.
pub fn extract_last_boxed(text: &str) -> Option<&str> {
    static BOX_START: LazyLock<Regex> = LazyLock::new(|| compile_pattern(r"\\(?:boxed|fbox)\s*\{"));
    let content = &text[BOX_START.find_iter(text).last()?.end()..];
    let mut depth = 1;
    let mut is_escaped = false;
    let end = content.bytes().position(|byte| {
        if !is_escaped {
            depth += i32::from(byte == b'{') - i32::from(byte == b'}');
        }
        is_escaped = byte == b'\\' && !is_escaped;
        depth == 0
    })?;
    Some(&content[..end])
}

/// Returns the line after GSM8K's `####` marker, unless more lines follow, which makes it a Markdown heading.
fn extract_gsm8k_answer(text: &str) -> Option<&str> {
    text.rsplit_once("####").map(|(_, suffix)| suffix.trim()).filter(|suffix| !suffix.contains('\n'))
}

fn extract_marked_answer(text: &str) -> Option<&str> {
    extract_last_boxed(text).or_else(|| extract_gsm8k_answer(text))
}

/// Returns the number in the last `\boxed{}` or after `####`; without either, the last number in `text`.
pub fn extract_final_number(text: &str) -> Option<BigRational> {
    match extract_marked_answer(text) {
        Some(answer) => extract_single_number(answer),
        None => evaluate_number(&NUMBER.captures_iter(&normalize_notation(text)).last()?),
    }
}

/// Returns the final answer in `label`, which may be a complete worked solution.
pub fn extract_label_answer(label: &str) -> &str {
    extract_marked_answer(label).unwrap_or(label)
}

pub fn parse_label_number(label: &str) -> Result<BigRational, ExampleError> {
    extract_single_number(extract_label_answer(label))
        .ok_or_else(|| ExampleError::NonNumericLabel { label: label.to_owned() })
}

/// Removes the LaTeX commands and characters that only affect formatting.
fn strip_formatting(latex: &str) -> String {
    static FONT_COMMAND: LazyLock<Regex> =
        LazyLock::new(|| compile_pattern(r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*)\}"));
    static FORMATTING: LazyLock<Regex> = LazyLock::new(|| {
        compile_pattern(
            r"\\(?:left|right|displaystyle|quad)(?-u:\b)|\^\{\\circ\}|\^\\circ|°|\\[!;: ]|\\?[$%]|\s|\.\s*$",
        )
    });
    static REDUNDANT_BRACES: LazyLock<Regex> = LazyLock::new(|| compile_pattern(r"(\^|_|\\sqrt)\{([[:alnum:]])\}"));
    let latex = normalize_notation(latex);
    let latex = FONT_COMMAND.replace_all(&latex, "$1");
    REDUNDANT_BRACES.replace_all(&FORMATTING.replace_all(&latex, ""), "$1$2").into_owned()
}

/// Returns the value of `latex` if it consists of one number and nothing else.
fn parse_latex_number(latex: &str) -> Option<BigRational> {
    // Removing whitespace must not turn "1 1/2" into "11/2", or "1, 200" into the number 1,200.
    static SPACE_BETWEEN_DIGITS: LazyLock<Regex> = LazyLock::new(|| compile_pattern(r"([0-9],?)\s+([0-9])"));
    let latex = strip_formatting(&SPACE_BETWEEN_DIGITS.replace_all(latex, "$1;$2"));
    evaluate_number(&NUMBER.captures(&latex).filter(|captures| captures[0].len() == latex.len())?)
}

/// Returns whether two answers are the same number or the same LaTeX. It performs no symbolic simplification.
pub fn are_answers_equal(left: &str, right: &str) -> bool {
    match (parse_latex_number(left), parse_latex_number(right)) {
        (None, None) => strip_formatting(left) == strip_formatting(right),
        (left_number, right_number) => left_number == right_number,
    }
}
