//! Generation and training on several ranks.

use std::collections::{BTreeMap, BTreeSet};

use common::{RngKey, format_error_chain};
use cpu::Cpu;
use distributed::{ParallelConfig, RpcChannel};
use halfbyte_engine::{
    AdamWConfig, AdapterId, Datum, Engine, Error, MemoryPlanRequest, TokenGradient, TokenScore, Workload,
    run_worker_loop,
};
use model::{AdapterMode, AdapterSource, ShapeOnlyWeights};
use ops::Device;
use tempfile::TempDir;

use crate::episodes::{EpisodeOptions, run_episodes};
use crate::fixtures::{
    IndexedDatum, LoadOptions, MOE_FAMILIES, StoredValues, add_indices, compute_mean_error, compute_random_gradients,
    convert_to_data, create_constant_loss, create_group_data, create_group_requests, create_prompt, create_request,
    get_logprobs, read_tensors,
};
use crate::policy::{NO_LORA, Policy};
use crate::ranks::{HYBRID, PARALLEL_CONFIGS, TP2_EP4, create_parallel_config, run_with_policy};
use crate::support::compute_relative_error;

fn create_divisible_model(family: &str, is_smooth: bool) -> TempDir {
    testkit::create_model_from_config(&testkit::create_divisible_config(family, is_smooth))
}

fn read_first_moments(policy: &mut Policy<Cpu>) -> BTreeMap<String, StoredValues> {
    read_tensors(&policy.save_checkpoint().path().join("first_moment.safetensors"))
}

struct StepResults {
    logprobs: Vec<f32>,
    gradient_norm: f64,
    /// The unsharded gradient of each tensor.
    gradients: BTreeMap<String, StoredValues>,
}

fn run_training_step(mut policy: Policy<Cpu>) -> StepResults {
    let data = create_group_data();
    let mut logprobs = vec![vec![]; data.len()];
    let mut loss = |datum: &IndexedDatum, scores: &[TokenScore]| {
        logprobs[datum.loss_inputs] = get_logprobs(scores);
        compute_random_gradients(datum, scores)
    };
    policy.engine.forward_backward(policy.adapter, &data, &mut loss).unwrap();
    // With beta1 = 0 and no clipping, the first moment is the gradient.
    let gradient_norm =
        policy.apply_gradients(AdamWConfig { betas: [0.0, 0.9], max_grad_norm: 1e9, ..AdamWConfig::default() });
    StepResults { logprobs: logprobs.concat(), gradient_norm, gradients: read_first_moments(&mut policy) }
}

fn compute_norm(values: &[f32]) -> f64 {
    values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}

/// The tolerances allow for rounding: on a single rank, another instruction set changes a tensor's gradient by up to
/// 1.6%, and another parallel configuration rounds every sum differently. A shard that is counted twice or omitted
/// would also change the norm of the gradient, which has a tighter tolerance.
fn assert_matches_single_rank(family: &str, lora_rank: usize, parallel_configs: &[ParallelConfig]) {
    let directory = create_divisible_model(family, true);
    let expected = run_with_policy(directory.path(), ParallelConfig::SINGLE_RANK, lora_rank, run_training_step);
    for &parallel_config in parallel_configs {
        let case = format!("{family}, LoRA rank {lora_rank}, {parallel_config}");
        let actual = run_with_policy(directory.path(), parallel_config, lora_rank, run_training_step);
        let logprob_error = compute_mean_error(&actual.logprobs, &expected.logprobs);
        assert!(logprob_error < 0.01, "{case}: the mean log-probability error is {logprob_error}");
        let norm_ratio = actual.gradient_norm / expected.gradient_norm;
        assert!((norm_ratio - 1.0).abs() < 0.01, "{case}: the ratio of the gradient norms is {norm_ratio}");
        assert!(actual.gradients.keys().eq(expected.gradients.keys()), "{case}");
        for (name, StoredValues { values, .. }) in &actual.gradients {
            let expected_values = &expected.gradients[name].values;
            let error = compute_relative_error(values, expected_values);
            assert!(error < 0.05, "{case}: {name} has a relative error of {error}");
            assert!((compute_norm(values) / compute_norm(expected_values) - 1.0).abs() < 0.02, "{case}: {name}");
        }
        let squared_norm: f64 = actual.gradients.values().map(|tensor| compute_norm(&tensor.values).powi(2)).sum();
        assert!((squared_norm.sqrt() / actual.gradient_norm - 1.0).abs() < 1e-4, "{case}");
    }
}

#[test]
fn lora_training_matches_single_rank() {
    for family in MOE_FAMILIES {
        // LoRA rank 4 has separate matrices per expert, and rank 5 has shared outer matrices.
        [4, 5].into_iter().for_each(|lora_rank| assert_matches_single_rank(family, lora_rank, &PARALLEL_CONFIGS));
    }
    assert_matches_single_rank("qwen3", 4, &[create_parallel_config(4, 2, 1, 1)]);
}

#[test]
fn full_weight_training_matches_single_rank() {
    for family in MOE_FAMILIES {
        assert_matches_single_rank(family, NO_LORA, &[TP2_EP4, create_parallel_config(4, 2, 2, 1)]);
    }
}

#[test]
fn mismatch_is_zero_for_every_parallel_config_and_dp_rank() {
    let prompts = [1, 30, 7].map(|length| create_prompt(length, length as usize));
    let assert_zero_mismatch = |mut policy: Policy<Cpu>| {
        let create_indexed_request =
            |index: usize| create_request(policy.adapter, &prompts[index % 3], 2 + index, RngKey::new(index as u64));
        let requests: Vec<_> = (0..7).map(create_indexed_request).collect();
        let completions = policy.generate_batch(&requests);
        let data = convert_to_data(&requests, &completions);
        for (max_batch_tokens, saved_layer_count) in [(150, None), (1, Some(0))] {
            policy.engine.limits.max_batch_tokens = max_batch_tokens;
            policy.engine.limits.saved_layer_count = saved_layer_count;
            policy.accumulate_gradients_on_policy(&data, &completions);
        }
        // A single sequence leaves the other DP ranks idle.
        policy.engine.limits.max_batch_tokens = 16;
        assert_eq!(policy.compute_logprobs(&data[4..5]), completions[4].logprobs);
        assert_eq!(policy.generate_batch(&requests[4..5]), completions[4..5]);
        assert!(policy.apply_gradients(AdamWConfig::default()) > 0.0);
    };
    for (family, lora_rank) in MOE_FAMILIES.into_iter().zip([4, 8, 5]) {
        let directory = create_divisible_model(family, false);
        for parallel_config in PARALLEL_CONFIGS {
            run_with_policy(directory.path(), parallel_config, lora_rank, assert_zero_mismatch);
        }
    }
}

/// Each DP rank runs at most one request, so the number of outputs of a step is the number of ranks that worked.
#[test]
fn requests_are_distributed_over_all_dp_ranks() {
    let directory = create_divisible_model("granitemoe", false);
    for parallel_config in [create_parallel_config(3, 1, 1, 1), create_parallel_config(8, 2, 8, 1)] {
        let dp_size = parallel_config.dp_size();
        run_with_policy(directory.path(), parallel_config, 4, |Policy { mut engine, adapter }| {
            engine.limits.max_running_requests = 1;
            let distinct_prompts: Vec<_> = (0..dp_size as u64).map(|seed| create_prompt(seed, 20)).collect();
            for (prompts, group_size) in [(&distinct_prompts[..], 1), (&distinct_prompts[..1], dp_size)] {
                let requests = create_group_requests(adapter, prompts, group_size, |_| 8);
                // Requests arrive one per step, as they do at a server.
                let mut request_ids = BTreeSet::new();
                for request in requests {
                    request_ids.insert(engine.add_request(request).unwrap());
                    let output_ids: BTreeSet<_> =
                        engine.step().unwrap().iter().map(|output| output.request_id).collect();
                    assert_eq!(output_ids, request_ids, "{parallel_config}, group size {group_size}");
                }
                request_ids.into_iter().for_each(|id| engine.abort_request(id));

                // Requests arrive together, as they do in a rollout.
                let mut step_count = 0;
                let requests = create_group_requests(adapter, prompts, group_size, |_| 8);
                engine.generate_with_progress(requests, |_| step_count += 1).unwrap();
                assert_eq!(step_count, 8, "{parallel_config}, group size {group_size}");
            }
        });
    }
}

#[test]
fn sparse_routing_gradient_matches_single_rank_with_and_without_recomputation() {
    // With one layer and no TP, the router gets the same inputs as on a single rank, and selects the same experts.
    let mut config = testkit::create_divisible_config("granitemoe", false);
    config["num_hidden_layers"] = 1.into();
    let directory = testkit::create_model_from_config(&config);
    let expert_parallel = create_parallel_config(8, 1, 8, 1);
    // With the short sequence, most ranks get no routed token.
    let short_data = add_indices([Datum::new(vec![7, 8], 1)]);
    for (data, lora_rank) in [(create_group_data(), 4), (create_group_data(), 5), (short_data, 5)] {
        let compute_moments = |parallel_config, saved_layer_count| -> Vec<f32> {
            run_with_policy(directory.path(), parallel_config, lora_rank, |mut policy| {
                policy.engine.limits.saved_layer_count = Some(saved_layer_count);
                policy.accumulate_gradients(&data);
                policy.apply_gradients(AdamWConfig::default());
                read_first_moments(&mut policy).into_values().flat_map(|tensor| tensor.values).collect()
            })
        };
        let moments = compute_moments(expert_parallel, 1);
        assert!(moments == compute_moments(expert_parallel, 0), "recomputing the layer changed the gradient");
        assert!(compute_relative_error(&moments, &compute_moments(ParallelConfig::SINGLE_RANK, 1)) < 0.02);
    }
}

#[test]
fn ranks_stay_synchronized_through_errors_references_and_episodes() {
    let directory = create_divisible_model("granitemoe", false);
    for lora_rank in [4, NO_LORA] {
        run_with_policy(directory.path(), TP2_EP4, lora_rank, |mut policy| {
            let data = create_group_data();
            let initial_scores = policy.score_data(&data);
            let reference = if lora_rank == NO_LORA {
                policy.engine.snapshot_base_weights().unwrap()
            } else {
                let adapter_directory = policy.save_adapter();
                let source = AdapterSource::Directory(adapter_directory.path().to_owned());
                policy.engine.add_adapter(&source, AdapterMode::Inference).unwrap()
            };

            // The model's directory is neither an adapter nor a checkpoint.
            let Policy { ref mut engine, adapter } = policy;
            assert!(
                engine
                    .add_adapter(&AdapterSource::Directory(directory.path().to_owned()), AdapterMode::Training)
                    .is_err()
            );
            assert!(engine.load_checkpoint(adapter, directory.path()).is_err());
            let mut empty_loss = |_: &IndexedDatum, _: &[TokenScore]| Vec::<TokenGradient>::new();
            let result = engine.forward_backward(adapter, &data, &mut empty_loss);
            assert!(matches!(result, Err(Error::GradientCountMismatch { .. })));
            engine.forward_backward(adapter, &data, &mut create_constant_loss(f32::INFINITY)).unwrap();
            assert!(matches!(engine.optim_step(adapter, &AdamWConfig::default()), Err(Error::NonFiniteGradient)));

            policy.accumulate_gradients(&data);
            policy.apply_gradients(AdamWConfig { lr: 1e-2, ..AdamWConfig::default() });
            let trained_scores = policy.score_data(&data);
            assert_ne!(trained_scores, initial_scores);
            assert_eq!(policy.engine.score(reference, &data).unwrap(), initial_scores);
            assert_eq!(policy.score_data(&data), trained_scores);

            let prefix = create_prompt(1, 37);
            let options = EpisodeOptions { keeps_history: true, has_straggler: true };
            let episodes = run_episodes(&mut policy, &[&prefix, &prefix, &prefix[..20], &[], &prefix], options);
            assert_eq!(policy.generate_unbatched(&episodes.requests), episodes.completions);

            let request = create_request(adapter, &create_prompt(1, 9), 5, RngKey::new(2));
            let expected = policy.generate_batch(std::slice::from_ref(&request)).remove(0);
            policy.engine.limits.kv_cache_tokens = Some(256);
            policy.engine.add_request(request).unwrap();
            let logprobs: Vec<_> = (0..5).map(|_| policy.engine.step().unwrap()[0].tokens[0].logprob).collect();
            assert_eq!(logprobs, expected.logprobs);
        });
    }
}

#[test]
fn lost_rank_ends_job_and_is_named_in_error() {
    let directory = create_divisible_model("granitemoe", false);
    let options = LoadOptions::default().with_parallel_config(TP2_EP4);
    for (failure, expected) in [(None, "rank 3 has ended"), (Some("no disk"), "rank 3: no disk")] {
        let mut ranks: Vec<_> = Cpu::new().create_ranks(4).into_iter().zip(RpcChannel::create_local_group(4)).collect();
        if let Some(message) = failure {
            ranks[3].1.report_failure(message);
        }
        ranks.truncate(3);
        let (driver_device, driver_rpc) = ranks.remove(0);
        std::thread::scope(|scope| {
            for (device, rpc) in ranks {
                scope.spawn(|| run_worker_loop(options.load_model(device, directory.path()), rpc).unwrap_err());
            }
            let mut engine = Engine::from_model(options.load_model(driver_device, directory.path()), driver_rpc);
            // A worker may detect the loss before the driver does, which prefixes the message with that worker's rank.
            let error = engine.score(AdapterId::BASE, &create_group_data()).unwrap_err();
            assert!(error.to_string().ends_with(expected), "{}", format_error_chain(&error));
            assert!(matches!(engine.score(AdapterId::BASE, &create_group_data()), Err(Error::RanksOutOfStep)));
        });
    }
}

#[test]
fn memory_plan_matches_loaded_shard() {
    let assert_plan_matches = |Policy { engine, adapter }: Policy<Cpu>| {
        let model = engine.model();
        let adapter = engine.get_adapter(adapter).unwrap();
        let request = MemoryPlanRequest {
            model_config: model.config().clone(),
            weights: ShapeOnlyWeights::default(),
            metadata: model.metadata().clone(),
            parallel_config: model.rank().config,
            backward_mode: None,
            lora_specs: adapter.get_specs(),
            holds_reference: false,
            workload: Workload::for_sft(2, 50),
            limits: engine.limits,
            device_profile: Cpu::PROFILE,
            free_bytes: 1 << 34,
        };
        let plan = request.compute_plan().unwrap();
        assert_eq!(plan.weights_bytes, model.weight_bytes());
        assert_eq!(plan.adapter_bytes, adapter.weight_bytes());
        let parameter_count: usize = adapter.iter_parameters().map(|parameter| parameter.values.element_count()).sum();
        assert_eq!(plan.gradients_bytes, parameter_count * size_of::<f32>());
    };
    for (family, lora_rank) in MOE_FAMILIES.into_iter().zip([4, 8, 5]) {
        let directory = create_divisible_model(family, false);
        for parallel_config in [HYBRID, create_parallel_config(4, 2, 2, 1)] {
            run_with_policy(directory.path(), parallel_config, lora_rank, assert_plan_matches);
        }
    }
}
