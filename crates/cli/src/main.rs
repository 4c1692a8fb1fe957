//! The `halfbyte` executable.

use std::process::ExitCode;

// The system allocator unmaps each large tensor when it is freed, and the resulting page faults take a third of a step.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    halfbyte::run_main(std::env::args_os()).into()
}
