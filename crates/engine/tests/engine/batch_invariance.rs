//! A log-probability depends only on its prefix and the weights.

use std::sync::{Mutex, PoisonError};

use common::RngKey;
use halfbyte_engine::{AdamWConfig, EngineLimits, Error, SamplingParams};
use ops::Device;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestCaseResult, TestRunner};

use crate::fixtures::{
    compute_mean_error, convert_to_data, create_group_requests, create_prompt, get_logprobs, get_sampled_logprobs,
    run_with_threads, set_sampling_params,
};
use crate::policy::Policy;
use crate::support::{DeviceFactory, sample_token_ids, test_on_every_device};

test_on_every_device!(
    logprobs_are_batch_invariant,
    preemption_does_not_change_completions,
    group_split_across_micro_batches_has_zero_mismatch,
    optimizer_step_causes_mismatch,
);

#[derive(Clone, Debug)]
struct BatchingCase {
    prompt_lengths: Vec<usize>,
    shared_prefix_length: usize,
    group_size: usize,
    max_batch_tokens: usize,
    max_running_requests: usize,
    thread_count: usize,
    uses_top_p: bool,
}

prop_compose! {
    fn sample_length_near_tile_size()(
        tile_size in prop::sample::select(vec![2usize, 16, 32, 64, 128]),
        offset in 0..3usize,
    ) -> usize {
        tile_size + offset - 1
    }
}

prop_compose! {
    fn sample_batching_case()(
        prompt_lengths in prop::collection::vec(sample_length_near_tile_size(), 1..4),
        shared_prefix_length in 0..100usize,
        group_size in 1..4usize,
        max_batch_tokens in prop::sample::select(vec![1usize, 7, 33, 64, 100, 4096]),
        max_running_requests in 1..12usize,
        thread_count in 1..5usize,
        uses_top_p in any::<bool>(),
    ) -> BatchingCase {
        BatchingCase {
            prompt_lengths,
            shared_prefix_length,
            group_size,
            max_batch_tokens,
            max_running_requests,
            thread_count,
            uses_top_p,
        }
    }
}

fn check_batching_case<D: Device>(policy: &mut Policy<D>, case: BatchingCase) -> TestCaseResult {
    let create_case_prompt = |(index, &length): (usize, &usize)| {
        let shared_length = case.shared_prefix_length.min(length);
        let suffix = sample_token_ids(RngKey::new(1).fold_in(index as u64), length - shared_length);
        [create_prompt(0, shared_length), suffix].concat()
    };
    let prompts: Vec<_> = case.prompt_lengths.iter().enumerate().map(create_case_prompt).collect();
    let mut requests = create_group_requests(policy.adapter, &prompts, case.group_size, |index| 2 + index * 7 % 19);
    let mut sampling_params = SamplingParams { stop_token_ids: vec![0], ..SamplingParams::default() };
    if case.uses_top_p {
        sampling_params.temperature = 0.6;
        sampling_params.top_p = 0.8;
    }
    set_sampling_params(&mut requests, &sampling_params);

    policy.engine.limits = EngineLimits::for_device::<D>();
    let unbatched = policy.generate_unbatched(&requests);
    let expected = get_sampled_logprobs(&unbatched);
    let data = convert_to_data(&requests, &unbatched);
    prop_assert_eq!(&policy.compute_training_logprobs(&data).0, &expected);

    policy.engine.limits.max_batch_tokens = case.max_batch_tokens;
    policy.engine.limits.max_running_requests = case.max_running_requests;
    let batched = run_with_threads(case.thread_count, || policy.generate_batch(&requests));
    let scores = run_with_threads(case.thread_count, || policy.score_data(&data));
    prop_assert_eq!(batched, unbatched);
    prop_assert_eq!(scores.iter().map(|scores| get_logprobs(scores)).collect::<Vec<_>>(), expected);
    Ok(())
}

fn logprobs_are_batch_invariant<D: Device>(open_device: DeviceFactory<D>) {
    for (seed, (family, lora_rank)) in testkit::FAMILIES.into_iter().zip([4, 33, 128, 1, 7]).enumerate() {
        let policy = Mutex::new(Policy::from_family(open_device(), family, lora_rank));
        let config = Config {
            cases: 6,
            rng_seed: RngSeed::Fixed(seed as u64),
            failure_persistence: None,
            max_shrink_iters: 16,
            ..Config::default()
        };
        let check_case = |case| check_batching_case(&mut policy.lock().unwrap_or_else(PoisonError::into_inner), case);
        let result = TestRunner::new(config).run(&sample_batching_case(), check_case);
        result.unwrap_or_else(|failure| panic!("{family}: {failure}"));
    }
}

fn preemption_does_not_change_completions<D: Device>(open_device: DeviceFactory<D>) {
    let mut policy = Policy::from_family(open_device(), "qwen3_moe", 8);
    let requests = create_group_requests(policy.adapter, &[create_prompt(2, 40), create_prompt(3, 70)], 6, |_| 70);
    let expected = policy.generate_batch(&requests);
    assert_eq!(policy.engine.get_generation_stats().preemption_count, 0);

    policy.engine.limits.kv_cache_tokens = Some(256);
    assert_eq!(policy.generate_batch(&requests), expected);
    assert!(policy.engine.get_generation_stats().preemption_count > 0);

    policy.engine.limits.kv_cache_tokens = Some(128);
    assert!(matches!(policy.engine.generate(requests), Err(Error::KvCacheTooSmall { .. })));
    assert!(!policy.engine.has_unfinished_requests());
}

fn group_split_across_micro_batches_has_zero_mismatch<D: Device>(open_device: DeviceFactory<D>) {
    let mut policy = Policy::from_family(open_device(), "granitemoe", 8);
    let mut requests = create_group_requests(policy.adapter, &[create_prompt(4, 61)], 16, |_| 30);
    set_sampling_params(&mut requests, &SamplingParams { temperature: 0.6, top_p: 0.8, ..SamplingParams::default() });
    let completions = policy.generate_batch(&requests);
    policy.engine.limits.max_batch_tokens = 150;
    let (logprobs, output) = policy.compute_training_logprobs(&convert_to_data(&requests, &completions));
    assert!(output.micro_batch_count > 3);
    assert_eq!(logprobs, get_sampled_logprobs(&completions));
}

fn optimizer_step_causes_mismatch<D: Device>(open_device: DeviceFactory<D>) {
    let mut policy = Policy::from_family(open_device(), "granitemoe", 8);
    let requests = create_group_requests(policy.adapter, &[create_prompt(5, 20)], 4, |_| 10);
    let completions = policy.generate_batch(&requests);
    let data = convert_to_data(&requests, &completions);
    policy.accumulate_gradients(&data);
    policy.apply_gradients(AdamWConfig { lr: 1e-4, ..AdamWConfig::default() });
    let logprobs = policy.compute_training_logprobs(&data).0;
    let mismatch = compute_mean_error(&logprobs.concat(), &get_sampled_logprobs(&completions).concat());
    assert!(mismatch > 1e-4, "the mismatch is {mismatch}");
}
