//! Starting the ranks of a job. The driver (rank 0) runs the command, and each worker executes the driver's commands.

use anyhow::{Result, ensure};
use cpu::Cpu;
use cuda::Cuda;
use distributed::{LauncherEnvironment, RankContext, RpcChannel};
use engine::{DeviceChoice, ParallelOptions, run_worker};

use crate::device::{AnyDevice, open_cpu, selects_cuda};
use crate::logging::{set_process_rank, set_thread_rank};
use crate::signals::ignore_termination_signals;

const MAX_CPU_RANKS: usize = 64;

/// The context of the driver, on a back end that is selected at run time.
#[expect(clippy::large_enum_variant, reason = "the value is moved once, when a job starts")]
pub enum DriverContext {
    Cpu(RankContext<Cpu>),
    Cuda(RankContext<Cuda>),
}

/// Starts the ranks, and evaluates `$body`, which is generic over the device, with the driver's [`RankContext`].
///
/// The macro's value is `Some($body)` on the driver. On a worker it is `None`, once the driver has finished.
macro_rules! run_on_driver {
    ($device_choice:expr, $parallel_options:expr, |$context:ident| $body:expr) => {
        match $crate::ranks::start_ranks($device_choice, $parallel_options)? {
            Some($crate::ranks::DriverContext::Cpu($context)) => Some($body),
            Some($crate::ranks::DriverContext::Cuda($context)) => Some($body),
            None => None,
        }
    };
}
pub(crate) use run_on_driver;

/// Returns whether this process is a worker rank, which prints no results.
pub fn is_worker_process(options: ParallelOptions) -> Result<bool> {
    Ok(read_launcher_environment(options)?.is_some_and(|launcher| launcher.rank.index > 0))
}

/// Returns the driver's context. In a worker process, it runs the worker until the driver finishes, and returns `None`.
pub fn start_ranks(choice: DeviceChoice, options: ParallelOptions) -> Result<Option<DriverContext>> {
    let world_size = options.get_world_size()?;
    let Some(launcher) = read_launcher_environment(options)? else {
        set_process_rank((world_size > 1).then_some(0));
        if world_size > 1 {
            return Ok(Some(DriverContext::Cpu(start_thread_ranks(choice, world_size)?)));
        }
        return Ok(Some(match AnyDevice::open(choice)? {
            AnyDevice::Cpu(device) => DriverContext::Cpu(RankContext::single(device)),
            AnyDevice::Cuda(device) => DriverContext::Cuda(RankContext::single(device)),
        }));
    };
    let rank = launcher.rank;
    set_process_rank(Some(rank.index));
    ensure!(
        selects_cuda(choice),
        "this process was launched as rank {} of {}, and launched ranks need a GPU each; to run it as a single rank, \
         set gpus to 1",
        rank.index,
        rank.count
    );
    let mut rpc = RpcChannel::connect(&launcher)?;
    let device = open_cuda_rank(&launcher, &mut rpc).inspect_err(|error| rpc.report_failure(&format!("{error:#}")))?;
    let context = RankContext { device, rpc };
    if rank.index == 0 {
        return Ok(Some(DriverContext::Cuda(context)));
    }
    // Launchers signal all ranks, but the driver needs the workers to save a checkpoint. They exit after it.
    ignore_termination_signals()?;
    run_worker(context)?;
    Ok(None)
}

/// Returns the rank that a launcher assigned to this process. `gpus = 1` ignores the launcher.
fn read_launcher_environment(options: ParallelOptions) -> Result<Option<LauncherEnvironment>> {
    Ok(if options.gpus == Some(1) { None } else { LauncherEnvironment::from_environment()? })
}

fn open_cuda_rank(launcher: &LauncherEnvironment, rpc: &mut RpcChannel) -> Result<Cuda> {
    let mut device = Cuda::open_rank(launcher.local_rank)?;
    let unique_id = rpc.broadcast_from_driver(|| anyhow::Ok(cuda::create_nccl_unique_id()?))?;
    device.init_nccl(launcher.rank, &unique_id)?;
    Ok(device)
}

/// Starts the workers as threads on the CPU, and returns the driver's context.
fn start_thread_ranks(choice: DeviceChoice, world_size: usize) -> Result<RankContext<Cpu>> {
    ensure!(
        choice == DeviceChoice::Cpu,
        "{world_size} GPUs require one process each: start this command with `torchrun --nproc-per-node {world_size} \
         --no-python`, `srun` or Ray; or test the parallel configuration on threads, with --device cpu"
    );
    ensure!(world_size <= MAX_CPU_RANKS, "the CPU runs at most {MAX_CPU_RANKS} ranks, not {world_size}");
    let ranks = open_cpu()?.create_ranks(world_size).into_iter().zip(RpcChannel::create_local_group(world_size));
    let mut contexts = ranks.map(|(device, rpc)| RankContext { device, rpc });
    let driver_context = contexts.next().expect("world_size is positive");
    for context in contexts {
        // The driver reports a worker's failure, so the thread is detached.
        std::thread::spawn(|| {
            set_thread_rank(context.rpc.rank().index);
            run_worker(context)
        });
    }
    Ok(driver_context)
}
