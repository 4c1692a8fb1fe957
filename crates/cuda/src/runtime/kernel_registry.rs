//! The programs that a device has loaded. A program is compiled and loaded when one of its kernels is first launched.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::ffi::CStr;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::thread;

use ops::Result;

use super::compiler::read_or_compile_cubin;
use super::driver::convert_error;
use super::module::{Function, Module};
use super::program::{Program, ProgramSource};
use super::stream::Stream;
use super::target::Target;
use crate::error::CudaError;

/// The variable in `common/common.cuh` that points to the timestamps of the active profile.
const PROFILE_TIMESTAMPS_SYMBOL: &CStr = c"profile_timestamps";

pub struct LoadedProgram {
    module: Arc<Module>,
    functions: Vec<(&'static str, Function)>,
    pub max_shared_bytes: usize,
}

impl LoadedProgram {
    pub fn get_function(&self, kernel_name: &str) -> &Function {
        match self.functions.iter().find(|(name, _)| *name == kernel_name) {
            Some((_, function)) => function,
            None => panic!("kernel {kernel_name} is not part of the program that it was launched with"),
        }
    }
}

#[derive(Default)]
pub struct KernelRegistry {
    programs: Vec<LoadedProgram>,
    /// For each program type `P`, a `HashMap<P, usize>` of indices into `programs`.
    indices_by_type: HashMap<TypeId, Box<dyn Any + Send>>,
    /// The address of the timestamps of the active profile, or 0.
    profile_address: u64,
}

impl KernelRegistry {
    /// Returns `program`. On first use, compiles and loads it together with its related variants.
    pub fn get_or_load<P: Program>(&mut self, stream: &Stream, target: Target, program: P) -> Result<&LoadedProgram> {
        if let Some(&index) = self.get_indices::<P>().get(&program) {
            return Ok(&self.programs[index]);
        }
        let mut variants = vec![program];
        for variant in program.list_related_variants(target) {
            if !variants.contains(&variant) && !self.get_indices::<P>().contains_key(&variant) {
                variants.push(variant);
            }
        }
        let sources: Vec<_> = variants.iter().map(|variant| variant.create_source(target)).collect();
        let cubins = compile_in_parallel(&sources, target)?;
        let first_index = self.programs.len();
        for ((variant, source), cubin) in variants.into_iter().zip(&sources).zip(&cubins) {
            let index = self.programs.len();
            self.programs.push(self.load_program(stream, target, source, cubin)?);
            self.get_indices::<P>().insert(variant, index);
        }
        Ok(&self.programs[first_index])
    }

    fn get_indices<P: Program>(&mut self) -> &mut HashMap<P, usize> {
        let create_map = || Box::new(HashMap::<P, usize>::new()) as Box<dyn Any + Send>;
        let indices = self.indices_by_type.entry(TypeId::of::<P>()).or_insert_with(create_map);
        indices.downcast_mut().expect("each map is stored under the id of its key type")
    }

    fn load_program(
        &self,
        stream: &Stream,
        target: Target,
        source: &ProgramSource,
        cubin: &[u8],
    ) -> Result<LoadedProgram> {
        let module = Module::from_cubin(stream, cubin)?;
        let mut functions = Vec::new();
        for &name in &source.kernel_names {
            functions.push((name, module.load_function(stream, target, name, source.max_shared_bytes)?));
        }
        if self.profile_address != 0 {
            // The main stream may be capturing, and this copy must not become part of the graph.
            module.set_global(&stream.side_stream, PROFILE_TIMESTAMPS_SYMBOL, self.profile_address)?;
            stream.side_stream.synchronize().map_err(convert_error)?;
        }
        Ok(LoadedProgram { module, functions, max_shared_bytes: source.max_shared_bytes })
    }

    /// Makes all kernels, including those loaded later, write their timestamps to `address`. 0 turns timestamps off.
    pub fn set_profile_address(&mut self, stream: &Stream, address: u64) -> Result<()> {
        self.profile_address = address;
        for program in &self.programs {
            program.module.set_global(stream.main_stream(), PROFILE_TIMESTAMPS_SYMBOL, address)?;
        }
        Ok(())
    }
}

/// Uses a thread per source rather than Rayon: the caller holds the launcher's lock, and a blocked Rayon worker could
/// steal a task that takes the same lock.
fn compile_in_parallel(sources: &[ProgramSource], target: Target) -> Result<Vec<Vec<u8>>, CudaError> {
    thread::scope(|scope| {
        let threads: Vec<_> =
            sources.iter().map(|source| scope.spawn(move || read_or_compile_cubin(source, target))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap_or_else(|payload| resume_unwind(payload))).collect()
    })
}
