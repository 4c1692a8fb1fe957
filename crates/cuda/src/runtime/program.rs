//! Programs: the units of compilation.

use std::fmt::Display;
use std::hash::Hash;

use super::arguments::{KernelArguments, LayoutAssertions};
use super::target::Target;

/// The template parameters of a source file. Each value of a `Program` type is one NVRTC compilation.
pub trait Program: Copy + Eq + Hash + Send + 'static {
    fn create_source(self, target: Target) -> ProgramSource;

    /// Lists the variants that a model which uses `self` probably uses too. They are compiled in parallel with `self`,
    /// which shortens the first start and avoids a compilation whenever the batch size changes.
    fn list_related_variants(self, _target: Target) -> Vec<Self> {
        Vec::new()
    }
}

/// The input of one NVRTC compilation.
pub struct ProgramSource {
    /// The path of the source file, relative to `kernels/`.
    pub(super) path: &'static str,
    /// The `-D` options.
    pub(super) defines: Vec<String>,
    pub(super) kernel_names: Vec<&'static str>,
    pub(super) assertions: LayoutAssertions,
    /// The maximum dynamic shared memory of a launch, which is also the default.
    pub(crate) max_shared_bytes: usize,
}

impl ProgramSource {
    pub fn new(path: &'static str) -> Self {
        let assertions = LayoutAssertions::default();
        Self { path, defines: Vec::new(), kernel_names: Vec::new(), assertions, max_shared_bytes: 0 }
    }

    /// Adds the kernel whose argument struct is `A`.
    pub fn with_kernel<A: KernelArguments>(mut self) -> Self {
        self.kernel_names.push(A::KERNEL_NAME);
        self.assertions.assert_kernel::<A>();
        self
    }

    pub fn with_define(mut self, name: &str, value: impl Display) -> Self {
        self.defines.push(format!("-D{name}={value}"));
        self
    }

    /// Selects the MMA instruction and sets the size of dynamic shared memory. The source file asserts that
    /// `SHARED_BYTES` matches its layout.
    pub fn with_tensor_cores(self, uses_wgmma: bool, shared_bytes: usize) -> Self {
        self.with_max_shared_bytes(shared_bytes)
            .with_define("WGMMA", u8::from(uses_wgmma))
            .with_define("SHARED_BYTES", shared_bytes)
    }

    pub fn with_max_shared_bytes(self, max_shared_bytes: usize) -> Self {
        Self { max_shared_bytes, ..self }
    }

    /// Returns the path and the defines, which identify the program in logs and errors.
    pub fn format_description(&self) -> String {
        self.defines.iter().fold(self.path.to_owned(), |description, define| description + " " + define)
    }
}
