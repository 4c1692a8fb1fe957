//! The state of the engine after an RL update, and the throughput that a step reports.

use cpu::Cpu;
use distributed::RankContext;
use engine::{AdamWConfig, Completion, Engine, ModelFiles, Precision};
use rollout::TrajectoryGroup;
use train::config::{LoraConfig, RlConfig};
use train::{PolicyUpdate, add_initial_policy, update_policy};

use crate::assertions::get_number;
use crate::project::Project;

#[test]
fn failed_minibatch_restores_the_cancellation_token() {
    let model_directory = testkit::create_model("llama");
    let files = ModelFiles::open(model_directory.path().to_str().unwrap()).unwrap();
    let metadata = files.resolve_metadata(&Precision::default(), None).unwrap();
    let engine_config = files.create_engine_config(1, metadata, None).unwrap();
    let mut engine = Engine::new(RankContext::single(Cpu::new()), &engine_config).unwrap();
    let policy = add_initial_policy(&mut engine, &LoraConfig::default(), None, 0).unwrap();
    let create_group = |index, token| {
        let completion = Completion { tokens: vec![token], logprobs: vec![-1.0], ..Completion::default() };
        TrajectoryGroup::from_completions(index, [5, 6].into(), vec![completion; 2], &[0.0, 1.0])
    };
    let update = PolicyUpdate {
        policy,
        reference: None,
        staleness: None,
        config: &RlConfig { minibatch_count: 2, ..RlConfig::default() },
        adamw_config: &AdamWConfig::default(),
    };
    let cancellation_token = engine.cancellation_token.clone();
    update_policy(&mut engine, &[create_group(0, 7), create_group(1, u32::MAX)], update).unwrap_err();
    assert_eq!(engine.get_optimizer_step_count(policy).unwrap(), 1);
    cancellation_token.cancel();
    assert!(engine.cancellation_token.is_cancelled());
}

#[test]
fn sampling_throughput_is_per_device() {
    let project = Project::with_divisible_model("cpu", "llama");
    project.run_on_ranks(4, "train run.toml steps=1 data.eval=[]");
    let step = project.read_metrics("out").remove(0);
    let generation_seconds =
        get_number(&step, "rollout/tokens") / get_number(&step, "perf/tokens_per_gpu_per_sec") / 4.0;
    // Without the division, this would be a quarter of the generation time, which is most of the rollout time.
    let fraction =
        generation_seconds / (get_number(&step, "perf/rollout_time") - get_number(&step, "perf/reward_time"));
    assert!(fraction > 0.25 && fraction <= 1.0, "{step}");
}
