//! Several ranks as threads on the CPU.

use std::path::Path;

use cpu::Cpu;
use distributed::{ParallelConfig, RpcChannel};
use halfbyte_engine::{Engine, run_worker_loop};
use model::BackwardMode;

use crate::fixtures::LoadOptions;
use crate::policy::{NO_LORA, Policy};

pub const fn create_parallel_config(
    world_size: usize,
    tp_size: usize,
    ep_size: usize,
    etp_size: usize,
) -> ParallelConfig {
    ParallelConfig { world_size, tp_size, ep_size, etp_size }
}

/// A configuration that uses tensor, data, expert and expert-tensor parallelism together.
pub const HYBRID: ParallelConfig = create_parallel_config(8, 4, 4, 2);
pub const TP2_EP4: ParallelConfig = create_parallel_config(4, 2, 4, 1);
/// [`HYBRID`], each kind of parallelism separately, one rank per expert, and replicas of sharded experts.
pub const PARALLEL_CONFIGS: [ParallelConfig; 7] = [
    HYBRID,
    create_parallel_config(2, 2, 1, 2),
    create_parallel_config(2, 1, 2, 1),
    create_parallel_config(2, 1, 1, 2),
    create_parallel_config(3, 1, 1, 1),
    create_parallel_config(8, 2, 8, 1),
    create_parallel_config(8, 2, 2, 2),
];

/// Calls `work` with the driver's engine, while the other ranks run the worker loop.
pub fn run_with_engine<T>(directory: &Path, options: &LoadOptions, work: impl FnOnce(Engine<Cpu>) -> T) -> T {
    let world_size = options.parallel_config.world_size;
    let mut ranks = Cpu::new().create_ranks(world_size).into_iter().zip(RpcChannel::create_local_group(world_size));
    let (driver_device, driver_rpc) = ranks.next().unwrap();
    std::thread::scope(|scope| {
        for (device, rpc) in ranks {
            scope.spawn(|| run_worker_loop(options.load_model(device, directory), rpc).unwrap());
        }
        work(Engine::from_model(options.load_model(driver_device, directory), driver_rpc))
    })
}

/// Calls `work` with a policy on NVFP4 experts and small batches. With [`NO_LORA`], all weights are trained.
pub fn run_with_policy<T>(
    directory: &Path,
    parallel_config: ParallelConfig,
    lora_rank: usize,
    work: impl FnOnce(Policy<Cpu>) -> T,
) -> T {
    let backward_mode = (lora_rank == NO_LORA).then(BackwardMode::default);
    let options = LoadOptions { parallel_config, backward_mode, ..LoadOptions::new_w4a16() };
    run_with_engine(directory, &options, |mut engine| {
        engine.limits.max_batch_tokens = 150;
        work(Policy::from_engine(engine, lora_rank))
    })
}
