//! Bindings of NVRTC. This module loads the library itself, because `cudarc` prefers an unversioned `libnvrtc.so`,
//! which may belong to an old toolkit, to the CUDA 13 library that pip installs.
//!
//! Each `unsafe` block is a call as `nvrtc.h` declares it, with live C strings and buffers of the reported sizes.
#![allow(unsafe_code, clippy::undocumented_unsafe_blocks, reason = "NVRTC is a C library; see above")]

use std::ffi::{CStr, CString, c_char, c_int};
use std::mem::ManuallyDrop;
use std::sync::OnceLock;

use libloading::Library;

use crate::error::CudaError;

/// An `nvrtcProgram`.
type ProgramHandle = usize;
type Strings = *const *const c_char;
type SizeFunction = unsafe extern "C" fn(ProgramHandle, *mut usize) -> c_int;
type ReadFunction = unsafe extern "C" fn(ProgramHandle, *mut u8) -> c_int;

/// A file that programs can include.
pub struct SourceFile {
    pub path: CString,
    pub text: CString,
}

pub struct NvrtcLibrary {
    get_version: unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int,
    get_error_string: unsafe extern "C" fn(c_int) -> *const c_char,
    create_program:
        unsafe extern "C" fn(*mut ProgramHandle, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int,
    compile_program: unsafe extern "C" fn(ProgramHandle, c_int, Strings) -> c_int,
    destroy_program: unsafe extern "C" fn(*mut ProgramHandle) -> c_int,
    get_cubin_size: SizeFunction,
    get_cubin: ReadFunction,
    get_log_size: SizeFunction,
    get_log: ReadFunction,
}

/// What one compilation produced.
pub struct CompilerOutput {
    /// The machine code, or the reason for which there is none.
    pub cubin: Result<Vec<u8>, CudaError>,
    pub log: String,
}

impl NvrtcLibrary {
    /// Returns the library, which the first successful call loads.
    pub fn get_or_load() -> Result<&'static Self, CudaError> {
        static LIBRARY: OnceLock<NvrtcLibrary> = OnceLock::new();
        if let Some(library) = LIBRARY.get() {
            return Ok(library);
        }
        let library = Self::load_symbols().map_err(CudaError::NvrtcNotLoaded)?;
        Ok(LIBRARY.get_or_init(|| library))
    }

    fn load_symbols() -> Result<Self, libloading::Error> {
        let library = ManuallyDrop::new(unsafe { Library::new("libnvrtc.so.13") }?);
        Ok(unsafe {
            Self {
                get_version: *library.get("nvrtcVersion")?,
                get_error_string: *library.get("nvrtcGetErrorString")?,
                create_program: *library.get("nvrtcCreateProgram")?,
                compile_program: *library.get("nvrtcCompileProgram")?,
                destroy_program: *library.get("nvrtcDestroyProgram")?,
                get_cubin_size: *library.get("nvrtcGetCUBINSize")?,
                get_cubin: *library.get("nvrtcGetCUBIN")?,
                get_log_size: *library.get("nvrtcGetProgramLogSize")?,
                get_log: *library.get("nvrtcGetProgramLog")?,
            }
        })
    }

    fn check_status(&self, status: c_int) -> Result<(), CudaError> {
        if status == 0 {
            return Ok(());
        }
        let status = unsafe { CStr::from_ptr((self.get_error_string)(status)) }.to_string_lossy().into_owned();
        Err(CudaError::Nvrtc { status })
    }

    /// Returns the major and the minor version.
    pub fn read_version(&self) -> Result<(i32, i32), CudaError> {
        let mut major = 0;
        let mut minor = 0;
        self.check_status(unsafe { (self.get_version)(&mut major, &mut minor) })?;
        Ok((major, minor))
    }

    pub fn compile_source(
        &self,
        main_source: &CStr,
        files: &[SourceFile],
        options: &[CString],
    ) -> Result<CompilerOutput, CudaError> {
        let texts: Vec<_> = files.iter().map(|file| file.text.as_ptr()).collect();
        let paths: Vec<_> = files.iter().map(|file| file.path.as_ptr()).collect();
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let mut program = 0;
        let name = c"main.cu".as_ptr();
        self.check_status(unsafe {
            (self.create_program)(
                &mut program,
                main_source.as_ptr(),
                name,
                files.len() as c_int,
                texts.as_ptr(),
                paths.as_ptr(),
            )
        })?;
        let status = unsafe { (self.compile_program)(program, options.len() as c_int, options.as_ptr()) };
        let cubin =
            self.check_status(status).and_then(|()| self.read_bytes(program, self.get_cubin_size, self.get_cubin));
        let log = self.read_bytes(program, self.get_log_size, self.get_log);
        self.check_status(unsafe { (self.destroy_program)(&mut program) })?;
        Ok(CompilerOutput { cubin, log: String::from_utf8_lossy(&log?).trim_end_matches('\0').to_owned() })
    }

    fn read_bytes(
        &self,
        program: ProgramHandle,
        get_size: SizeFunction,
        read: ReadFunction,
    ) -> Result<Vec<u8>, CudaError> {
        let mut byte_count = 0;
        self.check_status(unsafe { get_size(program, &mut byte_count) })?;
        let mut bytes = vec![0; byte_count];
        self.check_status(unsafe { read(program, bytes.as_mut_ptr()) })?;
        Ok(bytes)
    }
}
