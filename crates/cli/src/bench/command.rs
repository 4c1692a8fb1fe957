//! Loads the model, runs the selected benchmarks, and prints the table.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use distributed::{RankContext, RpcChannel};
use engine::Workload;

use super::arguments::{BenchArgs, BenchmarkKind};
use super::backend::BenchDevice;
use super::benchmark::Benchmark;
use super::expert_kernels::{measure_grouped_gemms, measure_quantization};
use super::mock_communicator::{LinkOptions, MockCommunicator};
use super::model_source::ModelSource;
use super::runner::BenchmarkRunner;
use super::table::{format_gigabytes, print_row, print_rows};
use crate::device::AnyDevice;

/// Runs `halfbyte bench`.
pub fn run_benchmarks(arguments: &BenchArgs) -> Result<()> {
    match AnyDevice::open(arguments.device)? {
        AnyDevice::Cpu(device) => {
            ensure!(!arguments.profile, "--profile times GPU kernels, but the device is the CPU");
            BenchSession::new(arguments, device)?.print_table()
        }
        AnyDevice::Cuda(device) => BenchSession::new(arguments, device)?.print_table(),
    }
}

struct BenchSession<'a, D: BenchDevice> {
    arguments: &'a BenchArgs,
    source: ModelSource<'a>,
    runner: BenchmarkRunner<D>,
    /// The free device memory before the model was loaded.
    initial_free_bytes: usize,
    /// The switch that makes the [`MockCommunicator`] add the time of each transfer.
    simulates_link: Arc<AtomicBool>,
}

impl<'a, D: BenchDevice> BenchSession<'a, D> {
    fn new(arguments: &'a BenchArgs, mut device: D) -> Result<Self> {
        let world_size = arguments.parallel.get_world_size()?;
        let simulates_link = Arc::<AtomicBool>::default();
        if world_size > 1 {
            let communicator = MockCommunicator::new(&device, world_size, arguments.link, simulates_link.clone())?;
            device.set_communicator(Box::new(communicator));
        }
        let initial_free_bytes = device.available_bytes()?;
        let source = ModelSource::open(arguments, D::get_defaults().shape)?;
        let mut engine = source.create_engine(RankContext { device, rpc: RpcChannel::simulated(world_size) })?;
        let policy = source.add_policy(&mut engine)?;
        let runner = BenchmarkRunner { engine, policy, run_count: arguments.runs };
        Ok(Self { arguments, source, runner, initial_free_bytes, simulates_link })
    }

    fn get_device(&self) -> &D {
        self.runner.engine.model().device()
    }

    fn print_table(mut self) -> Result<()> {
        self.print_header()?;
        self.arguments.benchmarks.iter().try_for_each(|&kind| self.run_benchmarks_of_kind(kind))?;
        match self.get_device().get_peak_bytes()? {
            Some(peak_bytes) => print_row("peak device memory", &format!("{:.1} GB", peak_bytes as f64 / 1e9)),
            None => Ok(()),
        }
    }

    fn print_header(&mut self) -> Result<()> {
        let (_, parameters) = self.runner.engine.get_parameters_mut(self.runner.policy)?;
        let parameter_count: usize = parameters.iter().map(|parameter| parameter.values.element_count()).sum();
        let parameter_summary = format!("{:.1} M parameters", parameter_count as f64 / 1e6);
        let model = self.runner.engine.model();
        print_row("device", &model.device().device_name())?;
        print_row("model", &format!("{}, {} layers", model.metadata().base_model, model.config().layers.len()))?;
        let parallel_config = model.rank().config;
        if parallel_config.world_size > 1 {
            let ranks = format!("rank 0 of {}{}", parallel_config.world_size, parallel_config.format_label());
            print_row("parallelism", &format!("{ranks}; the other ranks are mocks"))?;
        }
        print_row("base weights", &format_gigabytes(model.weight_bytes()))?;
        match self.arguments.adapter_options.rank {
            0 => print_row("trained", &format!("all weights, {parameter_summary}"))?,
            rank => print_row("adapter", &format!("rank {rank}, {parameter_summary}"))?,
        }
        match model.metadata().activation_recipe {
            Some(recipe) => print_row("activations", &format!("NVFP4, {recipe}")),
            None => Ok(()),
        }
    }

    fn run_benchmarks_of_kind(&mut self, kind: BenchmarkKind) -> Result<()> {
        let arguments = self.arguments;
        let defaults = D::get_defaults();
        let model = self.runner.engine.model();
        match kind {
            BenchmarkKind::Decode => {
                let context_length = arguments.context.unwrap_or(defaults.decode_context_length);
                for &batch_size in arguments.batches.as_deref().unwrap_or(defaults.decode_batch_sizes) {
                    self.run_benchmark(Benchmark::Decode { batch_size, context_length, uses_adapter: true })?;
                    if arguments.adapter_options.rank > 0 {
                        self.run_benchmark(Benchmark::Decode { batch_size, context_length, uses_adapter: false })?;
                    }
                }
                Ok(())
            }
            BenchmarkKind::Prefill => {
                self.run_benchmark(Benchmark::Prefill(arguments.prefill.unwrap_or(defaults.prefill)))
            }
            BenchmarkKind::Train => self.run_benchmark(Benchmark::Train(arguments.train.unwrap_or(defaults.train))),
            BenchmarkKind::Grpo => {
                let workload = arguments.grpo.unwrap_or(defaults.grpo);
                let min_completion_tokens = arguments.min_completion_tokens;
                self.run_benchmark(Benchmark::Grpo(Workload { min_completion_tokens, ..workload }))
            }
            BenchmarkKind::Experts => {
                print_rows(&measure_grouped_gemms(model.device(), model.config(), arguments.runs)?)
            }
            BenchmarkKind::Quantize => {
                print_rows(&measure_quantization(model.device(), model.config(), arguments.runs)?)
            }
        }
    }

    /// Runs `local_benchmark`, whose sizes are those of one data-parallel rank, and prints all of its rows.
    fn run_benchmark(&mut self, local_benchmark: Benchmark) -> Result<()> {
        let parallel_config = self.runner.engine.model().rank().config;
        let benchmark = local_benchmark.scale_to_dp_size(parallel_config.dp_size());
        print_rows(&self.runner.measure_benchmark(benchmark, 1)?)?;
        if let Some(workload) = local_benchmark.get_training_workload() {
            self.print_memory_plan(workload)?;
        }
        if self.arguments.profile {
            self.get_device().start_kernel_profile()?;
            self.runner.run_once(benchmark)?;
            self.get_device().print_kernel_profile()?;
        }
        if parallel_config.world_size > 1 {
            self.print_projection(benchmark, parallel_config.world_size)?;
        }
        Ok(())
    }

    /// Prints the peak that the memory planner predicts, beside the measured one.
    fn print_memory_plan(&self, workload: Workload) -> Result<()> {
        let plan = self.source.compute_memory_plan::<D>(workload, self.initial_free_bytes)?;
        let total_size = format_gigabytes(plan.total_bytes);
        let free_size = format_gigabytes(plan.free_bytes);
        let mut value = format!("{total_size} of {free_size}, {} layers saved", plan.saved_layer_count);
        if let Some(peak_bytes) = self.get_device().get_peak_bytes()? {
            value += &format!("; the peak so far is {}", format_gigabytes(peak_bytes));
        }
        print_row("  memory by the plan", &value)
    }

    /// Measures `benchmark` again, with the time that its transfers would take between real GPUs.
    fn print_projection(&mut self, benchmark: Benchmark, world_size: usize) -> Result<()> {
        let LinkOptions { link_speed, link_latency } = self.arguments.link;
        let assumptions = format!("links of {link_speed} GB/s, {link_latency} us per collective");
        print_row(&format!("projected for {world_size} GPUs"), &assumptions)?;
        self.simulates_link.store(true, Ordering::Relaxed);
        let rows = self.runner.measure_benchmark(benchmark, 0)?;
        self.simulates_link.store(false, Ordering::Relaxed);
        rows.iter().try_for_each(|row| print_row(&format!("  {}", row.label), &row.value))
    }
}
