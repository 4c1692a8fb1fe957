//! Prints the registers and spills of each kernel:
//! `cargo run -p halfbyte-cuda --example registers -- [COMPUTE_CAPABILITY [OUTPUT_DIRECTORY [FILTER]]]`.
//!
//! The machine code is written to `OUTPUT_DIRECTORY` for a disassembler. `FILTER` selects the programs whose path or
//! defines contain it.

use std::path::PathBuf;

use halfbyte_cuda::{Target, compile_programs};

fn main() -> anyhow::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let compute_capability = arguments.next().map_or(Ok(90), |text| text.parse())?;
    let output_directory = arguments.next().map(PathBuf::from);
    let filter = arguments.next().unwrap_or_default();
    let programs = compile_programs(Target::new(compute_capability), &filter)?;
    for (index, program) in programs.into_iter().enumerate() {
        println!("{index}: {}\n{}", program.description, program.log);
        if let Some(directory) = &output_directory {
            std::fs::write(directory.join(format!("{index}.cubin")), program.cubin)?;
        }
    }
    Ok(())
}
