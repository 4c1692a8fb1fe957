//! The list of all programs, for checking and inspecting the kernels without a GPU.

use rayon::prelude::*;

use crate::error::CudaError;
use crate::runtime::{CompiledProgram, Program, ProgramSource, Target, compile_program};
use crate::{
    attention, batch, embedding, gemm, matrix, mla, moe, norm, optimizer, profile, quantize, reduce, rope, sampling,
    tensor,
};

fn list_programs(target: Target) -> Vec<ProgramSource> {
    let single_variant_programs = vec![
        embedding::EmbeddingProgram.create_source(target),
        matrix::MatrixProgram.create_source(target),
        norm::NormProgram.create_source(target),
        optimizer::OptimizerProgram.create_source(target),
        profile::SpinWaitProgram.create_source(target),
        reduce::ReduceProgram.create_source(target),
        sampling::SamplingProgram.create_source(target),
        tensor::TensorProgram.create_source(target),
    ];
    let programs_by_module = [
        gemm::list_programs(target),
        attention::list_programs(target),
        batch::list_programs(target),
        mla::list_programs(target),
        moe::list_programs(target),
        quantize::list_programs(target),
        rope::list_programs(target),
        single_variant_programs,
    ];
    programs_by_module.into_iter().flatten().collect()
}

/// Compiles every variant of every program whose description (its path and defines) contains `filter`. This function
/// needs NVRTC but no GPU, and does not use the disk cache.
pub fn compile_programs(target: Target, filter: &str) -> Result<Vec<CompiledProgram>, CudaError> {
    let mut sources = list_programs(target);
    sources.retain(|source| source.format_description().contains(filter));
    sources.par_iter().map(|source| compile_program(source, target)).collect()
}

#[test]
fn every_kernel_file_is_listed() {
    let descriptions: Vec<_> = list_programs(Target::HOPPER).iter().map(ProgramSource::format_description).collect();
    let embedded_files: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/kernel_sources.rs"));
    for (path, _) in embedded_files.iter().filter(|(path, _)| path.ends_with(".cu")) {
        assert!(descriptions.iter().any(|description| description.starts_with(path)), "{path} is not listed");
    }
}

#[test]
fn every_kernel_fits_the_shared_memory_of_every_supported_gpu() {
    // The maximum shared memory per thread block, from the CUDA programming guide.
    let limits_in_kib = [(80, 163), (86, 99), (89, 99), (90, 227), (100, 227), (120, 99), (121, 99)];
    let targets = limits_in_kib.map(|(compute_capability, limit)| (Target::new(compute_capability), limit << 10));
    for (target, limit) in targets.into_iter().chain([(Target::portable(90), 99 << 10)]) {
        assert_eq!(target.max_shared_bytes, limit);
        for source in list_programs(target) {
            assert!(source.max_shared_bytes <= limit, "{target:?}: {}", source.format_description());
        }
    }
}
