//! Episodes against a mock generation source and a mock environment.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use checkpoint::ModelRepository;
use common::{CancellationToken, ErrorKind, HasErrorKind, RngKey};
use engine::{Completion, FinishReason};
use envs::{Environment, EnvironmentConfig, Episode, Example, ResetOutput, StepOutput};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use halfbyte_rollout::{
    EncodedPrompt, FinishedRequest, GenerationSource, MultiTurnGenerator, Result, RolloutRequest, SampleRequest,
    SourceOutput, TrainingProgress, TrajectoryGenerator, TrajectoryGroup,
};
use tokenizer::ChatTokenizer;

const PROMPT_COUNT: usize = 3;
const SAMPLES_PER_PROMPT: usize = 4;
const TURN_COUNT: usize = 3;

/// Finishes one request per step, with a token that depends on the request's RNG key.
#[derive(Default)]
struct MockSource {
    requests: BTreeMap<usize, SampleRequest>,
    finishes_highest_id_first: bool,
    /// The step that fails with a cancellation, counted from 1.
    failing_step: Option<usize>,
    step_count: usize,
}

impl GenerationSource for MockSource {
    fn add_request(&mut self, request: SampleRequest) -> Result<()> {
        assert!(self.requests.insert(request.request_id, request).is_none(), "a request id is in flight twice");
        Ok(())
    }

    fn abort_request(&mut self, request_id: usize) {
        self.requests.remove(&request_id);
    }

    fn step(&mut self) -> Result<SourceOutput> {
        self.step_count += 1;
        if self.failing_step == Some(self.step_count) {
            return Err(common::Cancelled.into());
        }
        let next = if self.finishes_highest_id_first { self.requests.pop_last() } else { self.requests.pop_first() };
        let (request_id, request) = next.expect("a source is stepped only while it has requests");
        let tokens = vec![10 + request.rng_key.sample_below(50) as u32];
        let completion = Completion { tokens, logprobs: vec![-1.0], finish_reason: FinishReason::Length };
        Ok(SourceOutput { sampled_token_count: 1, finished_requests: vec![FinishedRequest { request_id, completion }] })
    }
}

/// Counts the episodes that have been reset and not closed.
#[derive(Default)]
struct EpisodeCounts {
    open_count: AtomicUsize,
    max_open_count: AtomicUsize,
}

/// An environment, and each of its episodes, whose observation repeats the last action.
struct EchoEnvironment(Arc<EpisodeCounts>);

impl Environment for EchoEnvironment {
    fn validate_examples(&mut self, _: &[&Example]) -> envs::Result<()> {
        Ok(())
    }

    fn reset<'a>(
        &'a self,
        _: &'a Example,
        _: u32,
        _: &'a CancellationToken,
    ) -> BoxFuture<'a, envs::Result<ResetOutput>> {
        self.0.max_open_count.fetch_max(self.0.open_count.fetch_add(1, Ordering::SeqCst) + 1, Ordering::SeqCst);
        async { Ok(ResetOutput { episode: Box::new(Self(Arc::clone(&self.0))), observation: "w5".into() }) }.boxed()
    }
}

impl Episode for EchoEnvironment {
    fn step<'a>(&'a mut self, action: &'a str) -> BoxFuture<'a, envs::Result<StepOutput>> {
        async move { Ok(StepOutput { observation: action.into(), reward: 1.0, ..StepOutput::default() }) }.boxed()
    }

    fn close(self: Box<Self>) -> BoxFuture<'static, ()> {
        async move { _ = self.0.open_count.fetch_sub(1, Ordering::SeqCst) }.boxed()
    }
}

/// Returns the groups in the order in which they finish.
fn run_rollout(
    source: &mut MockSource,
    concurrency: usize,
    counts: &Arc<EpisodeCounts>,
) -> Result<Vec<TrajectoryGroup>> {
    let model = testkit::create_model("llama");
    let repository = ModelRepository::open(model.path().to_str().unwrap()).unwrap();
    let tokenizer = Arc::new(ChatTokenizer::open(&repository, None).unwrap().unwrap());
    let config = EnvironmentConfig { max_turns: TURN_COUNT, concurrency, ..EnvironmentConfig::default() };
    let mut generator =
        MultiTurnGenerator::new(Box::new(EchoEnvironment(Arc::clone(counts))), config, tokenizer, vec![], 1);
    let prompt = Arc::new(EncodedPrompt::default());
    let cancellation_token = &CancellationToken::new();
    let request = RolloutRequest {
        prompts: &[&prompt; PROMPT_COUNT],
        first_group_index: 0,
        samples_per_prompt: SAMPLES_PER_PROMPT,
        sampling_params: &Arc::default(),
        rng_key: RngKey::new(0),
        progress: TrainingProgress { completed_step_count: 0, total_step_count: 1, epoch: 0.0, cancellation_token },
    };
    let mut groups = Vec::new();
    generator.generate_groups(source, request, &mut |group| groups.push(group))?;
    Ok(groups)
}

#[test]
fn trajectories_do_not_depend_on_concurrency_or_completion_order() {
    let collect_tokens = |concurrency, finishes_highest_id_first| {
        let counts = Arc::default();
        let mut source = MockSource { finishes_highest_id_first, ..MockSource::default() };
        let mut groups = run_rollout(&mut source, concurrency, &counts).unwrap();
        assert!(counts.max_open_count.load(Ordering::SeqCst) <= concurrency);
        assert_eq!(counts.open_count.load(Ordering::SeqCst), 0);
        groups.sort_by_key(|group| group.index);
        assert_eq!(groups.len(), PROMPT_COUNT);
        for group in &groups {
            assert_eq!(group.get_rewards(), [TURN_COUNT as f64; SAMPLES_PER_PROMPT]);
        }
        groups.iter().flat_map(|group| group.to_data(1.0)).flatten().map(|datum| datum.tokens).collect::<Vec<_>>()
    };
    let expected = collect_tokens(1, false);
    assert_eq!(expected.len(), PROMPT_COUNT * SAMPLES_PER_PROMPT);
    assert_eq!(collect_tokens(5, true), expected);
    assert_eq!(collect_tokens(64, true), expected);
}

#[test]
fn source_error_aborts_all_requests_and_closes_all_episodes() {
    let counts = Arc::default();
    let mut source = MockSource { failing_step: Some(4), ..MockSource::default() };
    assert_eq!(run_rollout(&mut source, 8, &counts).unwrap_err().kind(), ErrorKind::Cancelled);
    assert_eq!(source.requests.len(), 0);
    assert_eq!(counts.open_count.load(Ordering::SeqCst), 0);
}
