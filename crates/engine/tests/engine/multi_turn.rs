//! Multi-turn generation, in which a later turn finds the earlier ones in the radix cache.

use common::RngKey;
use cpu::Cpu;
use halfbyte_engine::{AdamWConfig, EngineLimits};
use ops::Device;

use crate::episodes::{EpisodeOptions, TURN_COUNT, run_episodes};
use crate::fixtures::{create_group_data, create_prompt, create_request};
use crate::policy::Policy;
use crate::support::{DeviceFactory, test_on_every_device};

test_on_every_device!(cached_turns_match_uncached_generation);

fn cached_turns_match_uncached_generation<D: Device>(open_device: DeviceFactory<D>) {
    let prefix = create_prompt(1, 37);
    let prefixes = [&prefix[..], &prefix, &prefix, &prefix[..20], &prefix, &[]];
    let default_limits = EngineLimits::for_device::<D>();
    let limit_cache =
        |max_batch_tokens| EngineLimits { kv_cache_tokens: Some(176), max_batch_tokens, ..default_limits };
    let cases = [
        (default_limits, false),
        (default_limits, true),
        (limit_cache(64), false),
        (limit_cache(7), true),
        (EngineLimits { max_running_requests: 1, ..default_limits }, true),
    ];
    for family in ["granitemoe", "glm_moe_dsa"] {
        let mut policy = Policy::from_family(open_device(), family, 4);
        for keeps_history in [true, false] {
            let mut min_computed_count = None;
            for (limits, has_straggler) in cases {
                let options = EpisodeOptions { keeps_history, has_straggler };
                policy.engine.limits = limits;
                let results = run_episodes(&mut policy, &prefixes, options);
                let min_computed_count = *min_computed_count.get_or_insert(results.computed_token_count);
                if keeps_history {
                    // Earlier turns are evicted and recomputed if, and only if, a limit keeps the KV cache small.
                    let case = format!("{limits:?}, {options:?}: {} tokens", results.computed_token_count);
                    assert_eq!(results.computed_token_count > min_computed_count, limits != default_limits, "{case}");
                }
                if limits == default_limits {
                    assert_eq!(results.preemption_count, 0);
                }

                policy.engine.limits = default_limits;
                assert_eq!(policy.generate_batch(&results.requests), results.completions);
            }
        }
    }
}

#[test]
fn no_token_is_computed_twice() {
    let mut policy = Policy::from_family(Cpu::new(), "llama", 4);
    let prefix = create_prompt(1, 37);
    let observation_token_count: usize = (0..TURN_COUNT).map(|turn_index| 1 + 3 * turn_index).sum();
    let sampled_token_count = TURN_COUNT * (4 + 5 + 6);
    let mut count_computed_tokens = |keeps_history| {
        run_episodes(&mut policy, &[&prefix[..]; 3], EpisodeOptions { keeps_history, has_straggler: true })
            .computed_token_count
    };
    // The last token of a completion is computed only if a later prompt contains it.
    assert_eq!(count_computed_tokens(true), 37 + 3 * observation_token_count + sampled_token_count - 3);
    // The three episodes share all but the last token of each observation, although episode 0 runs much later.
    assert_eq!(count_computed_tokens(false), 37 + observation_token_count - TURN_COUNT + sampled_token_count);
}

#[test]
fn optimizer_step_invalidates_cached_prefixes() {
    let mut policy = Policy::from_family(Cpu::new(), "llama", 4);
    let request = create_request(policy.adapter, &create_prompt(1, 37), 3, RngKey::new(0));
    let stale = policy.generate_batch(std::slice::from_ref(&request));
    // The gradients are accumulated first, because `forward_backward` releases the KV cache of an idle engine.
    policy.accumulate_gradients(&create_group_data());
    assert_eq!(policy.engine.generate(vec![request.clone()]).unwrap(), stale);
    policy.apply_gradients(AdamWConfig { lr: 1e-2, ..AdamWConfig::default() });
    let updated = policy.engine.generate(vec![request.clone()]).unwrap();
    assert_ne!(updated, stale);
    assert_eq!(updated, policy.generate_batch(&[request]));
}
