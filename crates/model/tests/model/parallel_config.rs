//! Selecting a parallel configuration.

use distributed::{ParallelConfig, ParallelSizes};
use serde_json::json;

use crate::fixtures::{create_full_size_glm_config, parse_with_overrides};

#[test]
fn selection_keeps_tensor_parallelism_within_a_node() {
    let selected = create_full_size_glm_config().select_parallel_config(32, ParallelSizes::default()).unwrap();
    assert_eq!(selected, ParallelConfig { world_size: 32, tp_size: 8, ep_size: 32, etp_size: 1 });
}

#[test]
fn invalid_sizes_are_rejected_with_alternatives() {
    let config = create_full_size_glm_config();
    let default_sizes = ParallelSizes::default();
    for (world_size, sizes, expected) in [
        (
            3,
            ParallelSizes { tp: Some(3), ..default_sizes },
            "tp = 3 does not divide the 64 attention heads; valid parallel configurations include --gpus 2 --tp 2",
        ),
        (6, ParallelSizes { ep: Some(6), ..default_sizes }, "ep = 6 does not divide the 256 experts"),
        (64, ParallelSizes { etp: Some(64), ..default_sizes }, "etp = 64 does not split the intermediate size 2048"),
        (4, ParallelSizes { tp: Some(8), ..default_sizes }, "tp = 8 does not divide the 4 GPUs"),
    ] {
        let message = config.select_parallel_config(world_size, sizes).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn dense_model_rejects_expert_parallelism() {
    let parallel_config = ParallelConfig { world_size: 2, tp_size: 1, ep_size: 2, etp_size: 1 };
    let error =
        parse_with_overrides("llama", json!({})).unwrap().validate_parallel_config(parallel_config).unwrap_err();
    assert_eq!(error.to_string(), "ep and etp split experts, and this model has none");
}
