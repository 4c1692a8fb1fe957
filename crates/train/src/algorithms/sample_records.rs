//! The selection of trajectories that a run stores in `rollouts/`.

use rollout::{Trajectory, TrajectoryGenerator, TrajectoryGroup, Transition};
use serde_json::{Value, json};
use tokenizer::ChatTokenizer;

use crate::error::Result;

/// A trajectory and its position in a rollout.
#[derive(Clone, Copy)]
struct RankedSample<'a> {
    group: &'a TrajectoryGroup,
    sample_index: usize,
    trajectory: &'a Trajectory,
}

/// Returns all trajectories by descending reward. Ties keep their order.
fn rank_by_reward(groups: &[TrajectoryGroup]) -> Vec<RankedSample<'_>> {
    let mut samples = Vec::new();
    for group in groups {
        let trajectories = group.trajectories.iter().enumerate();
        samples.extend(trajectories.map(|(sample_index, trajectory)| RankedSample { group, sample_index, trajectory }));
    }
    samples.sort_by(|left, right| right.trajectory.reward.total.total_cmp(&left.trajectory.reward.total));
    samples
}

/// Returns the JSON lines of at most `max_count` trajectories: the best, the worst, and others evenly spaced in rank.
pub(super) fn create_sample_records(
    groups: &[TrajectoryGroup],
    tokenizer: &ChatTokenizer,
    step: usize,
    max_count: usize,
) -> Result<Vec<Value>> {
    let ranked = rank_by_reward(groups);
    let count = max_count.min(ranked.len());
    let mut selected: Vec<_> =
        (0..count).map(|index| ranked[index * (ranked.len() - 1) / (count - 1).max(1)]).collect();
    selected.sort_by_key(|sample| (sample.group.index, sample.sample_index));
    selected.into_iter().map(|sample| create_sample_record(sample, tokenizer, step)).collect()
}

fn create_sample_record(sample: RankedSample, tokenizer: &ChatTokenizer, step: usize) -> Result<Value> {
    let RankedSample { group, trajectory, .. } = sample;
    let mut record = json!({
        "step": step,
        "group": group.index,
        "row": group.prompt.example.name,
        "prompt": tokenizer.decode_tokens(&group.prompt.tokens, false)?,
        "completion": trajectory.text,
        "label": group.prompt.example.label,
        "reward": trajectory.reward.total,
        "parts": trajectory.reward.metrics,
        "notes": trajectory.reward.metadata,
        "finish": if trajectory.is_truncated() { "length" } else { "stop" },
        "tokens": trajectory.completion.tokens.len(),
    });
    if !trajectory.transitions.is_empty() {
        let convert_transition = |Transition { observation, action, reward, is_invalid }: &Transition| json!({"observation": observation, "action": action, "reward": reward, "invalid": is_invalid});
        record["turns"] = trajectory.transitions.iter().map(convert_transition).collect();
    }
    Ok(record)
}

/// Renders the first trajectory with the highest reward as a GIF, if `generator` supports replays.
pub(super) fn render_best_replay(
    groups: &[TrajectoryGroup],
    generator: &dyn TrajectoryGenerator,
) -> Result<Option<Vec<u8>>> {
    match rank_by_reward(groups).first() {
        Some(best) => Ok(generator.render_replay(&best.group.prompt, best.trajectory)?),
        None => Ok(None),
    }
}
