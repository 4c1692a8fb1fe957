//! `add_request`, `step` and `abort_request`.

use std::collections::HashMap;
use std::sync::Arc;

use common::{ErrorKind, HasErrorKind, RngKey};
use cpu::Cpu;
use halfbyte_engine::{
    AdapterId, Completion, Datum, Error, FinishReason, GenerationRequest, SampledToken, SamplingParams,
};
use model::{AdapterMode, AdapterSource};
use ops::Device;

use crate::fixtures::{
    add_indices, compute_random_gradients, convert_to_data, create_prompt, create_request, get_sampled_logprobs,
};
use crate::policy::Policy;
use crate::support::{DeviceFactory, test_on_every_device};

test_on_every_device!(
    requests_finish_at_stop_token_or_length_limit,
    per_request_sampling_params_match_unbatched_results,
    staggered_requests_match_unbatched_results,
);

fn requests_finish_at_stop_token_or_length_limit<D: Device>(open_device: DeviceFactory<D>) {
    let mut policy = Policy::from_family(open_device(), "llama", 2);
    let mut generate_completion = |prompt: &[u32], stop_token_ids| {
        let mut request = create_request(policy.adapter, prompt, 9, RngKey::new(7));
        request.sampling_params = Arc::new(SamplingParams { stop_token_ids, ..SamplingParams::default() });
        policy.engine.generate(vec![request]).map(|mut completions| completions.remove(0))
    };
    let unstopped = generate_completion(&[5], vec![]).unwrap();
    assert_eq!(unstopped.tokens.len(), 9);
    assert_eq!(unstopped.finish_reason, FinishReason::Length);
    let stopped = generate_completion(&[5], vec![unstopped.tokens[3]]).unwrap();
    assert_eq!(stopped.tokens, unstopped.tokens[..4]);
    assert_eq!(stopped.finish_reason, FinishReason::Stop);
    assert_eq!(generate_completion(&[5; 510], vec![]).unwrap().tokens.len(), 2);
    for invalid_prompt in [&[][..], &[5; 512], &[99]] {
        assert_eq!(generate_completion(invalid_prompt, vec![]).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}

/// Returns a request whose settings all vary with `index`. Many of the prompts share a long prefix.
fn create_varied_request(adapter: AdapterId, index: usize) -> GenerationRequest {
    let prompt = [create_prompt(1, [0, 140, 270][index % 3]), create_prompt(index as u64 / 6, 1 + index % 2)].concat();
    let (temperature, top_p, top_k) = [(1.0, 1.0, 0), (0.0, 1.0, 0), (0.7, 0.9, 0), (1.0, 1.0, 5)][index % 4];
    let stop_token_ids = vec![index as u32 % 5];
    let top_logprob_count = if index % 8 < 3 { 3 } else { 0 };
    GenerationRequest {
        sampling_params: Arc::new(SamplingParams { temperature, top_p, top_k, stop_token_ids, top_logprob_count }),
        ..create_request(adapter, &prompt, 3 + 5 * (index % 7), RngKey::new(index as u64))
    }
}

fn per_request_sampling_params_match_unbatched_results<D: Device>(open_device: DeviceFactory<D>) {
    let mut policy = Policy::from_family(open_device(), "qwen3_moe", 4);
    let create_short_request = |index| GenerationRequest {
        prompt: create_prompt(1, 9).into(),
        ..create_varied_request(policy.adapter, index)
    };
    let requests: Vec<_> = (0..12).map(create_short_request).collect();
    let expected = policy.generate_unbatched(&requests);

    let mut step_count = 0;
    let completions = policy.engine.generate_with_progress(requests.clone(), |_| step_count += 1).unwrap();
    assert_eq!(completions, expected);
    // Requests with different parameters share their forward passes.
    assert_eq!(Some(step_count), expected.iter().map(|completion| completion.tokens.len()).max());
    // One training batch also mixes the temperatures.
    let logprobs = policy.compute_training_logprobs(&convert_to_data(&requests, &completions)).0;
    assert_eq!(logprobs, get_sampled_logprobs(&completions));
}

fn assert_top_logprobs_are_consistent(token: &SampledToken, sampling_params: &SamplingParams) {
    assert_eq!(token.top_logprobs.len(), sampling_params.top_logprob_count);
    assert!(token.top_logprobs.is_sorted_by(|(_, left), (_, right)| left >= right));
    if let Some(&(best_id, best_logprob)) = token.top_logprobs.first() {
        assert!(best_logprob >= token.logprob);
        assert!(sampling_params.temperature > 0.0 || best_id == token.id);
    }
}

/// Each step adds one request and aborts another. The requests use two adapters, one of which is removed while it has
/// requests in flight.
fn staggered_requests_match_unbatched_results<D: Device>(open_device: DeviceFactory<D>) {
    const REQUEST_COUNT: usize = 20;
    let uses_served_adapter = |index: usize| index % 5 < 2;
    for family in ["granitemoe", "glm_moe_dsa"] {
        let mut policy = Policy::from_family(open_device(), family, 4);
        let mut served_policy = Policy::from_family(open_device(), family, 3);
        let served_directory = served_policy.save_adapter();
        let generate_unbatched = |index: usize| {
            let policy = if uses_served_adapter(index) { &mut served_policy } else { &mut policy };
            policy.generate_unbatched(&[create_varied_request(policy.adapter, index)])
        };
        let expected: Vec<_> = (0..REQUEST_COUNT).flat_map(generate_unbatched).collect();

        let Policy { mut engine, adapter } = policy;
        for (kv_cache_tokens, max_batch_tokens) in [(4096, 512), (352, 50)] {
            engine.limits.kv_cache_tokens = Some(kv_cache_tokens);
            engine.limits.max_batch_tokens = max_batch_tokens;
            let source = AdapterSource::Directory(served_directory.path().to_owned());
            let served_adapter = engine.add_adapter(&source, AdapterMode::Inference).unwrap();
            let mut request_indices = HashMap::new();
            let mut completions = vec![Completion::default(); REQUEST_COUNT];
            for step_index in 0..5000 {
                if step_index < REQUEST_COUNT {
                    let aborted_id = engine.add_request(create_varied_request(adapter, step_index + 1)).unwrap();
                    let adapter = if uses_served_adapter(step_index) { served_adapter } else { adapter };
                    let request_id = engine.add_request(create_varied_request(adapter, step_index)).unwrap();
                    request_indices.insert(request_id, step_index);
                    engine.abort_request(aborted_id);
                } else if step_index == REQUEST_COUNT {
                    engine.remove_adapter(served_adapter).unwrap();
                } else if !engine.has_unfinished_requests() {
                    break;
                }
                for output in engine.step().unwrap() {
                    let index = request_indices[&output.request_id];
                    let sampling_params = create_varied_request(adapter, index).sampling_params;
                    output.tokens.iter().for_each(|token| assert_top_logprobs_are_consistent(token, &sampling_params));
                    completions[index].append_output(output).unwrap();
                }
            }
            assert!(!engine.has_unfinished_requests());
            assert_eq!(completions, expected);
        }
    }
}

#[test]
fn aborting_running_request_leaves_others_unchanged() {
    let mut policy = Policy::from_family(Cpu::new(), "llama", 4);
    let prompt = create_prompt(1, 40);
    let [aborted, surviving] = [0, 1].map(|seed| create_request(policy.adapter, &prompt, 12, RngKey::new(seed)));
    let expected = policy.generate_batch(std::slice::from_ref(&surviving));
    // The first request is aborted after it has computed part of the shared prompt, or after it has sampled tokens.
    for step_count in [1, 6] {
        let engine = &mut policy.engine;
        engine.release_kv_cache().unwrap();
        engine.limits.max_batch_tokens = 16;
        let aborted_id = engine.add_request(aborted.clone()).unwrap();
        let surviving_id = engine.add_request(surviving.clone()).unwrap();
        let mut outputs: Vec<_> = (0..step_count).flat_map(|_| engine.step().unwrap()).collect();
        outputs.retain(|output| output.request_id == surviving_id);
        engine.abort_request(aborted_id);
        while engine.has_unfinished_requests() {
            outputs.extend(engine.step().unwrap());
        }
        let mut completion = Completion::default();
        for output in outputs {
            assert_eq!(output.request_id, surviving_id);
            completion.append_output(output).unwrap();
        }
        assert_eq!(completion, expected[0]);
    }
}

#[test]
fn cancellation_stops_each_method_before_next_forward_pass() {
    let Policy { mut engine, adapter } = Policy::from_family(Cpu::new(), "llama", 8);
    let prompt = create_prompt(0, 9);
    let cancellation_token = engine.cancellation_token.clone();
    let mut step_count = 0;
    let cancel_after_step = |_| {
        step_count += 1;
        cancellation_token.cancel();
    };
    let requests = vec![create_request(adapter, &prompt, 50, RngKey::new(0))];
    assert!(matches!(engine.generate_with_progress(requests, cancel_after_step), Err(Error::Cancelled(_))));
    assert_eq!(step_count, 1);
    let data = add_indices([Datum::new(prompt, 1)]);
    assert!(matches!(engine.score(adapter, &data), Err(Error::Cancelled(_))));
    assert!(matches!(engine.forward_backward(adapter, &data, &mut compute_random_gradients), Err(Error::Cancelled(_))));
}
