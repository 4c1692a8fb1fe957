//! Parsing `rl.reward`, and weighted sums.

use halfbyte_envs::RewardConfig;
use serde_json::json;

use crate::helpers::{assert_error_contains, compute_rewards, create_example, list_metrics, parse_config};

#[test]
fn weighted_sum_reports_each_term_under_unique_name() {
    let toml =
        "['number', { use = 'regex', pattern = '!', weight = -0.25 }, { use = 'regex', pattern = '3', weight = 0 }]";
    let results = compute_rewards(toml, &[create_example(1, json!({"label": 3}))], &["3!"]).unwrap();
    assert_eq!(results[0].total, 0.75);
    assert_eq!(list_metrics(&results[0]), [("number", 1.0), ("regex", 1.0), ("regex-2", 1.0)]);
}

#[test]
fn config_round_trips_through_toml_and_json() {
    let toml = "['json', { use = 'a.py:f', weight = 2, signature = 'miles-group', kwargs = { b = [1] } }]";
    let config = parse_config(toml).unwrap();
    assert_eq!(toml::Value::try_from(&config).unwrap().try_into::<RewardConfig>().unwrap(), config);
    assert_eq!(serde_json::from_value::<RewardConfig>(json!(config)).unwrap(), config);
    let stored_format = json!([
        {"use": "json"},
        {"use": "a.py:f", "weight": 2.0, "signature": "miles-group", "kwargs": {"b": [1]}},
    ]);
    assert_eq!(json!(config), stored_format);
}

#[test]
fn resolve_paths_changes_only_python_files() {
    let mut reward = "['a.py:f', { use = 'b/c.py:g' }, 'a.b:f', 'number', 'http://a.invalid/b.py:f']".parse().unwrap();
    RewardConfig::resolve_paths(&mut reward, &|path| format!("/x/{path}"));
    let expected = "['/x/a.py:f', { use = '/x/b/c.py:g' }, 'a.b:f', 'number', 'http://a.invalid/b.py:f']";
    assert_eq!(reward, expected.parse().unwrap());
}

#[test]
fn resume_identity_ignores_limits_but_not_function_or_weight() {
    let get_identity = |toml| parse_config(toml).unwrap().to_resume_identity();
    assert_eq!(
        get_identity("'/a/r.py:f'"),
        get_identity("[{ use = '/b/r.py:f', timeout = 5, workers = 1, weight = 1 }]")
    );
    assert_eq!(get_identity("'a.b:f'"), get_identity("{ use = 'a.b.f', if_none = 0 }"));
    assert_ne!(get_identity("'r.py:f'"), get_identity("'r.py:g'"));
    assert_ne!(get_identity("'r.py:f'"), get_identity("{ use = 'r.py:f', weight = 2 }"));
}

#[test]
fn invalid_config_is_rejected_with_reason() {
    let cases = [
        ("'exakt'", "exact-match, number, boxed"),
        ("'rewards.py'", "name a function"),
        ("'{ use = a.py:f }'", "need quotes"),
        ("[]", "no term"),
        ("3", "3 is not a reward"),
        ("['number', 3]", "is not a reward"),
        ("'regex'", "requires `pattern`"),
        ("{ use = 'regex', pattern = '(?!a)' }", "look-around"),
        ("{ use = 'number', timeout = 1 }", "`timeout` does not apply"),
        ("{ use = 'number', wieght = 1 }", "`wieght`"),
        ("{ use = 'number', weight = nan }", "finite"),
        ("{ use = 'a.py:f', timeout = 0 }", "`timeout` must be"),
        ("{ use = 'a.py:f', timeout = inf }", "`timeout` must be"),
        ("{ use = 'a.py:f', workers = 0 }", "`workers` must be"),
        ("'https://me:secret@a.invalid'", "token_env"),
    ];
    for (toml, expected) in cases {
        assert_error_contains(parse_config(toml), &[expected]);
    }
}
