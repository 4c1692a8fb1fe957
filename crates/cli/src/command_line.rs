//! Parsing a command line, dispatching its subcommand, and mapping the result to an exit status.

use std::ffi::OsString;
use std::io;

use anyhow::Result;
use clap::{Parser, Subcommand};
use common::ErrorKind;

use crate::bench::{BenchArgs, run_benchmarks};
use crate::commands::{eval, export, generate, init, plan, play, quantize, report, score, serve, train};
use crate::error_kind::find_error_kind;
use crate::logging::{init_logging, print_to_stderr};

/// The exit status with which shells report SIGINT.
const INTERRUPTED_EXIT_STATUS: u8 = 130;
const THREAD_STACK_BYTES: usize = 8 << 20;

/// Post-train mixture-of-experts LLMs with experts frozen in NVFP4 and a LoRA on top.
#[derive(Parser)]
#[command(name = "halfbyte", version)]
#[command(after_help = "HALFBYTE_LOG sets the log level (error, warn, info, debug, trace or off) or a tracing filter.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Write an example run file and its dataset, and print the path of the run file
    Init(init::InitArgs),
    /// Run SFT or RL as a run file describes. Rerunning the command resumes from the latest checkpoint
    Train(train::TrainArgs),
    /// Print the reward or loss of a run's adapter or model on the evaluation set, as JSON
    Eval(eval::EvalArgs),
    /// Sample completions, and print each as a line of JSON
    Generate(generate::GenerateArgs),
    /// Print the log-probabilities of given tokens, computed by the trainer's forward pass
    Score(score::ScoreArgs),
    /// Serve the OpenAI and SGLang HTTP APIs, and print the address when the server is ready
    Serve(serve::ServeArgs),
    /// Estimate the memory that a run uses on each GPU, from the model's config alone
    Plan(plan::PlanArgs),
    /// Convert an adapter to another tool's layout, or merge it into its base model, and print the output directory
    Export(export::ExportArgs),
    /// Convert a bf16, f16, f32 or FP8 checkpoint to NVFP4. Rerunning the command resumes it
    Quantize(quantize::QuantizeArgs),
    /// Write the metrics and rollouts of runs as one HTML file, and print its path
    Report(report::ReportArgs),
    /// Play a side-scroller with a scripted policy, and print the episodes as SFT data
    Play(play::PlayArgs),
    /// Benchmark GRPO steps, decoding, prefill and training
    Bench(BenchArgs),
}

impl Command {
    fn run_command(self) -> Result<()> {
        match self {
            Self::Init(arguments) => arguments.run_command(),
            Self::Train(arguments) => arguments.run_command(),
            Self::Eval(arguments) => arguments.run_command(),
            Self::Generate(arguments) => arguments.run_command(),
            Self::Score(arguments) => arguments.run_command(),
            Self::Serve(arguments) => arguments.run_command(),
            Self::Plan(arguments) => arguments.run_command(),
            Self::Export(arguments) => arguments.run_command(),
            Self::Quantize(arguments) => arguments.run_command(),
            Self::Report(arguments) => arguments.run_command(),
            Self::Play(arguments) => arguments.run_command(),
            Self::Bench(arguments) => run_benchmarks(&arguments),
        }
    }
}

/// Creates the thread pool in which the engine runs. A caller inside the pool starts parallel work without being put to
/// sleep and woken again.
pub fn create_thread_pool() -> Result<rayon::ThreadPool> {
    Ok(rayon::ThreadPoolBuilder::new().stack_size(THREAD_STACK_BYTES).build()?)
}

/// Runs a command line whose first argument is the program name.
///
/// `train` installs handlers for termination signals that remain for the lifetime of the process.
pub fn run_command_line(arguments: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> Result<()> {
    let command = Cli::try_parse_from(arguments)?.command;
    init_logging()?;
    create_thread_pool()?.install(|| command.run_command())
}

/// Calls [`run_command_line`], prints its error regardless of the log level, and returns the exit status.
pub fn run_main(arguments: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> u8 {
    let Err(error) = run_command_line(arguments) else { return 0 };
    if let Some(usage_error) = error.downcast_ref::<clap::Error>() {
        // A failure to print cannot be reported anywhere.
        let _ = usage_error.print();
        usage_error.exit_code() as u8
    } else if find_error_kind(&error) == Some(ErrorKind::Cancelled) {
        print_to_stderr(&format!("{error:#}"));
        INTERRUPTED_EXIT_STATUS
    } else if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        // The reader of standard output, such as `head`, has closed the pipe, which is not a failure.
        0
    } else {
        print_to_stderr(&format!("error: {error:#}"));
        1
    }
}

#[test]
fn command_definitions_are_consistent() {
    <Cli as clap::CommandFactory>::command().debug_assert();
}
