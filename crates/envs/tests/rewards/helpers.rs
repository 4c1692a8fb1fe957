use anyhow::Result;
use common::CancellationToken;
use halfbyte_envs::{Example, Reward, RewardBatch, RewardConfig, RewardResult, RewardSample};
use serde_json::{Value, json};

pub fn parse_config(toml: &str) -> Result<RewardConfig> {
    Ok(toml.parse::<toml::Value>()?.try_into()?)
}

pub fn create_reward(toml: &str) -> Result<Box<dyn Reward>> {
    Ok(parse_config(toml)?.create_reward()?)
}

/// Creates the example at `line_number` of the file `data.jsonl`.
pub fn create_example(line_number: usize, columns: Value) -> Example {
    let mut columns = columns.as_object().unwrap().clone();
    let prompt = columns.shift_remove("prompt").unwrap_or(json!("Say something."));
    Example {
        name: format!("data.jsonl, line {line_number}"),
        prompt,
        label: columns.get("label").cloned().into(),
        columns,
        ..Example::default()
    }
}

/// Scores one group of `completions` per example. A completion that ends with a comma is marked as truncated.
pub fn compute_cancellable_rewards(
    reward: &mut dyn Reward,
    examples: &[Example],
    completions: &[&str],
    cancellation_token: &CancellationToken,
) -> halfbyte_envs::Result<Vec<RewardResult>> {
    reward.validate_examples(&Vec::from_iter(examples))?;
    let mut samples = Vec::new();
    for (group_index, example) in examples.iter().enumerate() {
        samples.extend(completions.iter().map(|completion| RewardSample {
            example,
            group_index,
            prompt_ids: &[1, 2],
            prompt_text: "<user>p<assistant>",
            completion,
            completion_ids: &[7, 8, 9],
            is_truncated: completion.ends_with(','),
        }));
    }
    reward.compute_rewards(&RewardBatch {
        samples: &samples,
        global_step: 4,
        max_steps: 10,
        epoch: 0.5,
        cancellation_token,
    })
}

pub fn compute_rewards(toml: &str, examples: &[Example], completions: &[&str]) -> Result<Vec<RewardResult>> {
    Ok(compute_cancellable_rewards(&mut *create_reward(toml)?, examples, completions, &CancellationToken::new())?)
}

#[track_caller]
pub fn compute_totals(toml: &str, examples: &[Example], completions: &[&str]) -> Vec<f64> {
    get_totals(&compute_rewards(toml, examples, completions).unwrap())
}

pub fn get_totals(results: &[RewardResult]) -> Vec<f64> {
    results.iter().map(|result| result.total).collect()
}

/// Returns the metrics as a list, so that a comparison also checks their order.
pub fn list_metrics(result: &RewardResult) -> Vec<(&str, f64)> {
    result.metrics.iter().map(|(name, value)| (name.as_str(), *value)).collect()
}

#[track_caller]
pub fn assert_error_contains<T>(result: Result<T, impl Into<anyhow::Error>>, expected_substrings: &[&str]) {
    let message = format!("{:#}", result.err().expect("the result is an error").into());
    for substring in expected_substrings {
        assert!(message.contains(substring), "expected {substring:?} in: {message}");
    }
}
