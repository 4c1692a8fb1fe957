//! The arguments of `halfbyte bench`.

use clap::{Args, ValueEnum};
use engine::{DeviceChoice, ParallelOptions, Precision, Workload};

use super::mock_communicator::LinkOptions;
use super::shapes::ModelShape;
use crate::adapter_options::AdapterOptions;
use crate::size_parsers::{BatchShape, parse_batch_shape, parse_count, parse_rl_workload};

/// The upper bound of every count and length.
const MAX_SIZE: usize = 1 << 17;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum BenchmarkKind {
    Decode,
    Prefill,
    Train,
    Grpo,
    Experts,
    Quantize,
}

#[derive(Args)]
pub struct BenchArgs {
    /// A model whose real weights are loaded, instead of a shape with random weights
    #[arg(long, conflicts_with_all = ["shape", "layers", "skewed"])]
    pub model: Option<String>,
    /// The model whose dimensions the random weights have
    #[arg(long)]
    pub shape: Option<ModelShape>,
    /// Use only the first LAYERS layers of the shape
    #[arg(long)]
    pub layers: Option<usize>,
    /// Use random router weights that send most tokens to a few experts
    #[arg(long)]
    pub skewed: bool,
    /// The device to run on
    #[arg(long, default_value = "auto", ignore_case = true)]
    pub device: DeviceChoice,
    #[command(flatten)]
    pub adapter_options: AdapterOptions,
    #[command(flatten)]
    pub parallel: ParallelOptions,
    #[command(flatten)]
    pub link: LinkOptions,
    /// The benchmarks to run
    #[arg(long = "rows", value_name = "ROWS", value_delimiter = ',', default_value = "decode,prefill,train,grpo")]
    pub benchmarks: Vec<BenchmarkKind>,
    /// The batch sizes for decoding [default: 16,128 on a GPU; 1,32 on the CPU]
    #[arg(long, value_delimiter = ',', value_name = "N,...", value_parser = parse_count::<MAX_SIZE>)]
    pub batches: Option<Vec<usize>>,
    /// The mean context length while decoding [default: 640 on a GPU; 144 on the CPU]
    #[arg(long, value_name = "TOKENS", value_parser = parse_count::<MAX_SIZE>)]
    pub context: Option<usize>,
    /// The number and length of the sequences for prefill [default: 8x512 on a GPU; 4x128 on the CPU]
    #[arg(long, value_name = "NxTOKENS", value_parser = parse_batch_shape::<MAX_SIZE>)]
    pub prefill: Option<BatchShape>,
    /// The number and length of the sequences for training [default: 8x1024 on a GPU; 4x128 on the CPU]
    #[arg(long, value_name = "NxTOKENS", value_parser = parse_batch_shape::<MAX_SIZE>)]
    pub train: Option<BatchShape>,
    /// The GRPO step: prompts, samples per prompt, prompt length and completion length [default: 8x16x512x256 on a GPU;
    /// 2x16x117x32 on the CPU]
    #[arg(long, value_name = "NxNxTOKENSxTOKENS", value_parser = parse_rl_workload::<MAX_SIZE>)]
    pub grpo: Option<Workload>,
    /// In the GRPO step, distribute the completion lengths evenly from TOKENS to the full length
    #[arg(long = "shortest", value_name = "TOKENS", value_parser = parse_count::<MAX_SIZE>)]
    pub min_completion_tokens: Option<usize>,
    /// The number of timed runs of each benchmark, after one warm-up run; the median is printed
    #[arg(long, default_value_t = 3, value_parser = parse_count::<MAX_SIZE>)]
    pub runs: usize,
    /// On a GPU, run each benchmark once more and print the time of each kernel
    #[arg(long)]
    pub profile: bool,
    #[command(flatten)]
    pub precision: Precision,
}
