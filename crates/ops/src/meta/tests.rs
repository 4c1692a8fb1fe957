use super::MetaDevice;
use crate::prelude::*;
use crate::{DeviceProfile, RouterConfig, Shard, WeightGradientGemm, WorkspaceQuery, bf16};

fn create_device(rank: Shard) -> MetaDevice {
    let get_workspace_bytes = |query: WorkspaceQuery| match query {
        WorkspaceQuery::WeightGradient(shape) => shape.routed_token_count,
        _ => 0,
    };
    MetaDevice::new(DeviceProfile { get_workspace_bytes, ..MetaDevice::PROFILE }, rank)
}

#[test]
fn peak_includes_workspace_and_freed_tensors() {
    let device = create_device(Shard::UNSHARDED);
    let input = device.allocate_zeros::<bf16>(100, 64).unwrap();
    let mut gradient = device.allocate_zeros::<f32>(64, 64).unwrap();
    let gemm = WeightGradientGemm { output_gradient: &input, input: &input, routing: None, block_starts: &[] };
    device.accumulate_weight_gradient(&mut gradient, gemm).unwrap();
    drop(gradient);
    assert_eq!(device.allocated_bytes(), 12_800);
    assert_eq!(device.peak_bytes(), 12_800 + 16_384 + 100);
    device.reset_peak_bytes();
    assert_eq!(device.peak_bytes(), 12_800);
    assert!(device.communicator().is_none());
}

#[test]
fn graph_retains_intermediate_tensors() {
    let device = create_device(Shard::UNSHARDED);
    drop(device.allocate_zeros::<u8>(1, 5000).unwrap());
    let work = || {
        let _intermediate = device.allocate_zeros::<u8>(1, 1000)?;
        device.allocate_zeros::<u8>(1, 10)
    };
    let (graph, _output) = device.capture_graph(work).unwrap();
    assert_eq!(device.allocated_bytes(), 1010);
    assert_eq!(device.peak_bytes(), 5000);
    drop(graph);
    assert_eq!(device.allocated_bytes(), 10);
}

#[test]
fn packed_routing_is_balanced() {
    let device = create_device(Shard { index: 1, count: 4 });
    assert_eq!(device.communicator().unwrap().rank().count, 4);
    let logits = device.allocate_zeros(100, 64).unwrap();
    let config = RouterConfig { expert_count: 16, top_k: 2, renormalize: true };
    let routing = device.route_by_softmax(&logits, config).unwrap();
    assert_eq!(device.select_local_routing(&routing, 4..8, true).unwrap().routing.routed_token_count(), 50);
    assert_eq!(device.select_local_routing(&routing, 4..8, false).unwrap().routing.routed_token_count(), 200);
}

#[test]
fn overflowing_allocation_is_out_of_memory() {
    let result = create_device(Shard::UNSHARDED).allocate_zeros::<f32>(usize::MAX, 2);
    assert!(matches!(result, Err(crate::Error::OutOfMemory { .. })));
}
