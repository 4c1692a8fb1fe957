//! Builds the template data of a run's sample panels.

use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use common::FileError;
use rayon::prelude::*;
use serde::Serialize;

use super::display::DisplayedSample;
use super::ranking::SampleRanking;
use crate::error::Result;
use crate::rollouts::{ROLLOUTS_DIRECTORY_NAME, RolloutFileName};
use crate::run::{Run, list_directory};

/// The rollouts from which a panel selects its samples.
#[derive(Clone, Copy, PartialEq)]
pub enum SampleSet {
    LatestEval,
    LatestTraining,
    FirstTraining,
    AllTraining,
}

impl SampleSet {
    /// All sets, in display order.
    pub const ALL: [Self; 4] = [Self::LatestEval, Self::LatestTraining, Self::FirstTraining, Self::AllTraining];

    pub fn get_title(self) -> &'static str {
        match self {
            Self::LatestEval => "Evaluation, latest step",
            Self::LatestTraining => "Training, latest step",
            Self::FirstTraining => "Training, first step",
            Self::AllTraining => "Training, all steps",
        }
    }
}

/// The best and worst samples of one set in one run.
#[derive(Serialize)]
pub struct SamplePanel {
    #[serde(skip)]
    pub sample_set: SampleSet,
    run_index: usize,
    first_step: u64,
    last_step: u64,
    sample_count: usize,
    has_constant_reward: bool,
    best: Vec<DisplayedSample>,
    worst: Vec<DisplayedSample>,
    /// A GIF of the step's best episode.
    replay_base64: Option<String>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SampleFile {
    step: u64,
    path: PathBuf,
}

/// Returns a panel for each set of which `run` has samples.
pub fn build_sample_panels(run: &Run, run_index: usize) -> Result<Vec<SamplePanel>> {
    let latest_eval_file = list_sample_files(run, true)?.pop();
    let eval_ranking = rank_files(latest_eval_file.as_slice())?.pop();
    let training_rankings = rank_files(&list_sample_files(run, false)?)?;
    let mut rankings =
        vec![(SampleSet::LatestEval, eval_ranking), (SampleSet::LatestTraining, training_rankings.last().cloned())];
    if training_rankings.len() > 1 {
        rankings.push((SampleSet::FirstTraining, training_rankings.first().cloned()));
        rankings.push((SampleSet::AllTraining, training_rankings.into_iter().reduce(SampleRanking::merge_with)));
    }
    let panels =
        rankings.into_iter().filter_map(|(set, ranking)| Some(SamplePanel::new(run, run_index, set, ranking?)));
    Ok(panels.collect())
}

/// Lists the sample files by ascending step. Files after the last logged step belong to unfinished steps.
fn list_sample_files(run: &Run, is_eval: bool) -> Result<Vec<SampleFile>> {
    let directory = run.directory.join(ROLLOUTS_DIRECTORY_NAME);
    if !directory.is_dir() {
        return Ok(Vec::new());
    }
    let to_sample_file = |path: PathBuf| {
        let name = RolloutFileName::from_file_name(path.file_name()?.to_str()?)?;
        let step = name.step;
        (name.is_eval == is_eval && name.extension == "jsonl" && step <= run.last_step)
            .then_some(SampleFile { step, path })
    };
    let paths = list_directory(&directory).map_err(|error| FileError::from_io(&directory, error))?;
    let mut files = Vec::from_iter(paths.into_iter().filter_map(to_sample_file));
    files.sort();
    Ok(files)
}

fn rank_files(files: &[SampleFile]) -> Result<Vec<SampleRanking>> {
    files.par_iter().filter_map(|file| SampleRanking::from_file(file.step, &file.path).transpose()).collect()
}

impl SamplePanel {
    fn new(run: &Run, run_index: usize, sample_set: SampleSet, mut ranking: SampleRanking) -> Self {
        let max_reward = ranking.best[0].reward;
        let min_reward = ranking.worst[0].reward;
        let has_constant_reward = max_reward == min_reward;
        // Every worst sample has a strictly lower reward than every best sample, so no sample is in both lists.
        ranking.best.retain(|sample| sample.reward > min_reward || has_constant_reward);
        let min_best_reward = ranking.best.last().map_or(max_reward, |sample| sample.reward);
        ranking.worst.retain(|sample| sample.reward < min_best_reward);
        Self {
            sample_set,
            run_index,
            first_step: ranking.first_step,
            last_step: ranking.last_step,
            sample_count: ranking.sample_count,
            has_constant_reward,
            best: ranking.best.iter().map(DisplayedSample::new).collect(),
            worst: ranking.worst.iter().map(DisplayedSample::new).collect(),
            replay_base64: read_replay(run, sample_set, ranking.last_step).map(|gif| BASE64_STANDARD.encode(gif)),
        }
    }
}

/// Reads the replay of a single-step set. Only game environments write replays.
fn read_replay(run: &Run, sample_set: SampleSet, step: u64) -> Option<Vec<u8>> {
    if sample_set == SampleSet::AllTraining {
        return None;
    }
    let file_name = RolloutFileName { step, is_eval: sample_set == SampleSet::LatestEval, extension: "gif" };
    std::fs::read(file_name.to_path(&run.directory)).ok()
}
