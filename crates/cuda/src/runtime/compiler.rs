//! Compilation with NVRTC, and the disk cache of compiled programs.

use std::ffi::CString;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Instant;
use std::{env, fs, io};

use sha2::{Digest, Sha256};

use super::nvrtc::{CompilerOutput, NvrtcLibrary, SourceFile};
use super::profiler::MAX_PROFILED_LAUNCHES;
use super::program::ProgramSource;
use super::target::Target;
use super::wgmma_header::generate_wgmma_header;
use crate::error::CudaError;

/// Kernels decode an NVFP4 weight to `code * block_scale / DECODE_DIVISOR`; see `common/weight_layout.cuh`.
pub const DECODE_DIVISOR: f32 = 256.0;

const DIGEST_BYTES: usize = 32;

static SOURCE_FILES: LazyLock<Vec<SourceFile>> = LazyLock::new(|| {
    // `build.rs` lists the path and text of every file under `kernels/`.
    let embedded_files: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/kernel_sources.rs"));
    let wgmma_header = generate_wgmma_header();
    let files = embedded_files.iter().copied().chain([("common/wgmma.cuh", wgmma_header.as_str())]);
    files.map(|(path, text)| SourceFile { path: to_c_string(path), text: to_c_string(text) }).collect()
});

static SOURCE_FILES_DIGEST: LazyLock<[u8; DIGEST_BYTES]> = LazyLock::new(|| {
    let mut hasher = Sha256::new();
    for file in &*SOURCE_FILES {
        hasher.update(file.path.as_bytes_with_nul());
        hasher.update(file.text.as_bytes_with_nul());
    }
    hasher.finalize().into()
});

fn to_c_string(text: &str) -> CString {
    CString::new(text).expect("kernel sources contain no NUL")
}

/// The output of one NVRTC compilation.
pub struct CompiledProgram {
    /// The source file and its defines.
    pub description: String,
    /// The machine code.
    pub cubin: Vec<u8>,
    /// The diagnostics of the compiler, including each kernel's registers and spills.
    pub log: String,
    /// The maximum dynamic shared memory of a launch.
    pub max_shared_bytes: usize,
}

fn list_options(source: &ProgramSource, target: Target) -> Vec<String> {
    let fixed_options = ["--std=c++20", "--device-as-default-execution-space", "--fmad=false", "--ptxas-options=-v"];
    let common_options = [
        format!("--gpu-architecture={}", target.get_architecture_name()),
        format!("-DMAX_PROFILED_LAUNCHES={MAX_PROFILED_LAUNCHES}"),
        format!("-DDECODE_DIVISOR={DECODE_DIVISOR}"),
        format!("-DHOPPER={}", u8::from(target.is_hopper)),
    ];
    [&fixed_options.map(String::from)[..], &common_options, &source.defines].concat()
}

/// Returns the translation unit: the source file, followed by the assertions on its argument structs.
fn generate_main_source(source: &ProgramSource) -> String {
    format!("#include \"{}\"\n#include \"common/argument_checks.cuh\"\n{}", source.path, source.assertions.source)
}

/// Compiles `source` without using the cache.
pub fn compile_program(source: &ProgramSource, target: Target) -> Result<CompiledProgram, CudaError> {
    let options: Vec<_> = list_options(source, target).iter().map(|option| to_c_string(option)).collect();
    let main_source = to_c_string(&generate_main_source(source));
    let CompilerOutput { cubin, log } =
        NvrtcLibrary::get_or_load()?.compile_source(&main_source, &SOURCE_FILES, &options)?;
    let description = source.format_description();
    match cubin {
        Ok(cubin) => Ok(CompiledProgram { description, cubin, log, max_shared_bytes: source.max_shared_bytes }),
        Err(error) => {
            let description = format!("{description} for {}", target.get_architecture_name());
            Err(CudaError::Compilation { description, log, source: Box::new(error) })
        }
    }
}

/// Returns the machine code of `source` from the disk cache, or else compiles it and adds it to the cache.
pub fn read_or_compile_cubin(source: &ProgramSource, target: Target) -> Result<Vec<u8>, CudaError> {
    let cache_path = get_cache_path(source, target)?;
    if let Some(cubin) = cache_path.as_deref().and_then(read_cache_entry) {
        return Ok(cubin);
    }
    let start_time = Instant::now();
    let CompiledProgram { description, cubin, .. } = compile_program(source, target)?;
    tracing::debug!("compiled {description} in {:.1?}", start_time.elapsed());
    // Without a writable cache, the next start merely compiles again.
    if let Some(path) = cache_path
        && let Err(error) = write_cache_entry(&path, &cubin)
    {
        tracing::debug!("failed to write the kernel cache entry {}: {error}", path.display());
    }
    Ok(cubin)
}

/// Returns the path of the cache entry of `source`, or `None` if the user has no cache directory.
fn get_cache_path(source: &ProgramSource, target: Target) -> Result<Option<PathBuf>, CudaError> {
    let version = NvrtcLibrary::get_or_load()?.read_version()?;
    let inputs = (version, generate_main_source(source), list_options(source, target), *SOURCE_FILES_DIGEST);
    let file_name: String = Sha256::digest(format!("{inputs:?}")).iter().map(|byte| format!("{byte:02x}")).collect();
    let directory =
        env::var_os("HALFBYTE_CACHE").map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("halfbyte")));
    Ok(directory.map(|directory| directory.join(file_name)))
}

/// The driver takes a cubin without its length, so an entry starts with a digest that proves it complete. The digest
/// also rejects an entry that another rank is still writing.
fn read_cache_entry(path: &Path) -> Option<Vec<u8>> {
    let entry = fs::read(path).ok()?;
    let (digest, cubin) = entry.split_at_checked(DIGEST_BYTES)?;
    (*digest == Sha256::digest(cubin)[..]).then(|| cubin.to_vec())
}

fn write_cache_entry(path: &Path, cubin: &[u8]) -> io::Result<()> {
    fs::create_dir_all(path.parent().expect("a cache entry is in a directory"))?;
    fs::write(path, [&Sha256::digest(cubin)[..], cubin].concat())
}

#[test]
fn truncated_cache_entry_is_ignored() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("kernels/entry");
    assert_eq!(read_cache_entry(&path), None);
    write_cache_entry(&path, b"machine code").unwrap();
    assert_eq!(read_cache_entry(&path).unwrap(), b"machine code");
    let entry = fs::read(&path).unwrap();
    for length in [0, DIGEST_BYTES, entry.len() - 1] {
        fs::write(&path, &entry[..length]).unwrap();
        assert_eq!(read_cache_entry(&path), None);
    }
}
