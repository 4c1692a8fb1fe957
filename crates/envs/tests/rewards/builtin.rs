//! The built-in rewards.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use crate::helpers::{assert_error_contains, compute_totals, create_example, create_reward};

#[track_caller]
fn assert_rewards(toml: &str, label: Value, correct: &[&str], incorrect: &[&str]) {
    let examples = [create_example(1, json!({"label": label}))];
    for (completions, expected) in [(correct, 1.0), (incorrect, 0.0)] {
        for (completion, total) in completions.iter().zip(compute_totals(toml, &examples, completions)) {
            assert_eq!(total, expected, "{completion:?} against {label}");
        }
    }
}

#[test]
fn exact_match_ignores_only_surrounding_whitespace_and_reasoning() {
    assert_rewards(
        "'exact-match'",
        json!("a b"),
        &[" a b\n", "<think>c</think>\na b"],
        &["a  b", "A b", "a b.", "<think>a b"],
    );
    assert_rewards("'Exact_Match'", json!([7, "seven"]), &["7", "seven"], &["07"]);
}

#[test]
fn number_extracts_marked_or_last_number() {
    let correct = [
        "3 + 4, so 1234.",
        "$1,234.00",
        r"\boxed{1{,}234} in 2 steps",
        r"\boxed{\$1234 \text{ dollars}}",
        "5 then\n#### 1,234",
        "#### Step 1\nIt is 1234",
        "1.234e3",
        "2468/2",
        "pages 12-1234",
    ];
    let incorrect =
        ["1234, not 5", "-1234", "12345", "1234.01", "", r"\boxed{1 or 1234}", r"\boxed{1234\pi}", "1234/0"];
    assert_rewards("'number'", json!("It is 2 * 617.\n#### 1,234"), &correct, &incorrect);
    assert_rewards(
        "'number'",
        json!(-0.5),
        &["x = -1/2", "\u{2212}.5", r"-\dfrac12", r"\frac{-1}{2}", "-$0.50"],
        &["0.5", "3-0.5"],
    );
    assert_rewards("'number'", json!(1.5), &[r"1\frac{1}{2}"], &["<think>1.5"]);
    assert_rewards(
        "'number'",
        json!("12345678901234567890123"),
        &["12345678901234567890123"],
        &["12345678901234567890124"],
    );
}

#[test]
fn boxed_compares_last_box() {
    let correct = [r"\boxed{1} no, \boxed{ \dfrac{\sqrt3}{2} }.", r"$\boxed {\frac{\sqrt{3}}{2}}$"];
    let incorrect = [r"\frac{\sqrt{3}}{2}", r"\boxed{\frac{\sqrt{3}}{2}", r"\boxed{\frac{\sqrt{2}}{3}}", r"\boxed{}"];
    assert_rewards("'boxed'", json!(r"So $\boxed{\frac{\sqrt{3}}{2}}$."), &correct, &incorrect);
    assert_rewards(
        "'boxed'",
        json!(5.5),
        &[r"\boxed{\frac{11}{2}}", r"\boxed{5.50^\circ}"],
        &[r"\boxed{1 1/2}", r"\boxed{5.5x}"],
    );
    assert_rewards("'boxed'", json!(r"\{1,2\}"), &[r"\boxed{\left\{1, 2\right\}}"], &[r"\boxed{12}"]);
    assert_rewards("'boxed'", json!("1200"), &[r"\boxed{1,200}"], &[r"\boxed{1, 200}"]);
}

#[test]
fn regex_matches_format_or_captures_answer() {
    assert_rewards(r"{ use = 'regex', pattern = '^\d+$' }", Value::Null, &["12\n"], &["12a"]);
    let capture_config = "{ use = 'regex', pattern = '<a>(?P<answer>.*?)</a>' }";
    assert_rewards(capture_config, json!("x"), &["<a>y</a><a> x </a>"], &["<a>x</a><a>y</a>", "x"]);
}

#[test]
fn json_compares_parsed_values() {
    let correct = [r#"{"b": [1.0], "a": null}"#, "Here:\n```JSON\n{\"a\": null, \"b\": [1]}\n```\nDone."];
    let incorrect = [r#"{"b": [1]}"#, r#"{"a": null, "b": ["1"]}"#, r#"{"a": null, "b": [1]"#];
    assert_rewards("'json'", json!({"a": null, "b": [1]}), &correct, &incorrect);
    assert_rewards("'json'", json!(r#"{"a": null, "b": [1]}"#), &correct, &incorrect);
    assert_rewards("'valid-json'", Value::Null, &["{}", "```\n[1]\n```"], &["1", "{a: 1}", "", "{}```"]);
}

#[test]
fn unsatisfiable_label_is_rejected_before_sampling() {
    let cases = [
        ("exact-match", json!({"answer": "a"}), "there is no `label`; the example has `answer`"),
        ("exact-match", json!({"label": 1.50}), "write it as a string"),
        ("boxed", json!({"label": " "}), "the label is empty"),
        ("number", json!({"label": "3 or 4"}), "does not contain exactly one number"),
        ("json", json!({"label": "{a"}), "is not JSON"),
    ];
    for (name, columns, expected) in cases {
        let result = create_reward(&format!("'{name}'")).unwrap().validate_examples(&[&create_example(3, columns)]);
        assert_error_contains(result, &[name, "data.jsonl, line 3", expected]);
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn boxed_number_is_extracted_after_any_prefix(prefix in r"(\\boxed|\\frac|[-{}\\#.,/e0-9é `])*", number: i64) {
        let text = format!(r"{prefix}\boxed{{{number}}}");
        for (label, expected) in [(number, 2.0), (number ^ 1, 0.0)] {
            let examples = [create_example(1, json!({"label": label}))];
            prop_assert_eq!(compute_totals("['number', 'boxed', 'json']", &examples, &[&text, &prefix])[0], expected);
        }
    }
}
