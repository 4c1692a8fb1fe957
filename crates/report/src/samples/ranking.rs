//! Selects the samples with the highest and lowest rewards from rollout files.

use std::cmp::Ordering;
use std::io;
use std::path::Path;

use common::FileError;
use serde::Deserialize;

use crate::error::Result;
use crate::jsonl::{JsonLine, parse_json_lines};

/// The number of best samples, and of worst samples, that a ranking retains.
const TOP_SAMPLE_COUNT: usize = 4;

/// A stored sample of which only the reward has been parsed.
#[derive(Clone)]
pub struct RankedSample {
    pub reward: f64,
    pub step: u64,
    pub json_line: Vec<u8>,
}

/// The best and worst samples of a range of steps. Neither list is empty.
#[derive(Clone)]
pub struct SampleRanking {
    pub first_step: u64,
    pub last_step: u64,
    /// The number of samples that were ranked.
    pub sample_count: usize,
    /// Sorted by descending reward.
    pub best: Vec<RankedSample>,
    /// Sorted by ascending reward.
    pub worst: Vec<RankedSample>,
}

/// The fields of a stored sample that determine its rank.
#[derive(Deserialize)]
struct RankingFields {
    reward: f64,
    #[serde(rename = "group")]
    group_index: Option<u64>,
}

impl SampleRanking {
    /// Ranks the samples of `step` in the file at `path`. Returns `None` if the file is empty or missing.
    pub fn from_file(step: u64, path: &Path) -> Result<Option<Self>> {
        let content = match std::fs::read(path) {
            // A run that is resuming deletes files concurrently.
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            result => result.map_err(|error| FileError::from_io(path, error))?,
        };
        let lines = parse_json_lines(path, &content)?;
        Ok((!lines.is_empty()).then(|| Self {
            first_step: step,
            last_step: step,
            sample_count: lines.len(),
            best: select_top_samples(&lines, step, |left, right| right.total_cmp(left)),
            worst: select_top_samples(&lines, step, f64::total_cmp),
        }))
    }

    /// Merges the ranking of later steps into this one. Ties are resolved in favor of `later`.
    pub fn merge_with(self, mut later: Self) -> Self {
        later.best.extend(self.best);
        later.worst.extend(self.worst);
        later.best.sort_by(|left, right| right.reward.total_cmp(&left.reward));
        later.worst.sort_by(|left, right| left.reward.total_cmp(&right.reward));
        later.best.truncate(TOP_SAMPLE_COUNT);
        later.worst.truncate(TOP_SAMPLE_COUNT);
        Self { first_step: self.first_step, sample_count: self.sample_count + later.sample_count, ..later }
    }
}

/// Returns the first samples in the order of `compare_rewards`, at most one per group, so that a single prompt does not
/// fill the list.
fn select_top_samples(
    lines: &[JsonLine<RankingFields>],
    step: u64,
    compare_rewards: fn(&f64, &f64) -> Ordering,
) -> Vec<RankedSample> {
    let compare_lines = |left: &&JsonLine<RankingFields>, right: &&JsonLine<RankingFields>| {
        compare_rewards(&left.value.reward, &right.value.reward)
    };
    let groups = lines
        .chunk_by(|left, right| left.value.group_index.is_some() && left.value.group_index == right.value.group_index);
    let mut candidates = Vec::from_iter(groups.filter_map(|group| group.iter().min_by(compare_lines)));
    candidates.sort_by(compare_lines);
    candidates.truncate(TOP_SAMPLE_COUNT);
    candidates
        .iter()
        .map(|line| RankedSample { reward: line.value.reward, step, json_line: line.bytes.to_vec() })
        .collect()
}
