//! Every kernel compiles for every supported architecture, with argument structs that match their Rust declarations.
//! This test needs NVRTC, but no GPU.

use halfbyte_cuda::{CompiledProgram, Target, compile_programs};

#[test]
#[ignore = "needs NVRTC"]
fn every_kernel_compiles_for_every_architecture() {
    // sm_86, sm_89 and sm_121 get the same sources and sizes as sm_120, so one family of kernels suffices for them.
    let filters = [(80, ""), (86, "norm"), (89, "norm"), (90, ""), (100, ""), (120, ""), (121, "norm")];
    for (compute_capability, filter) in filters {
        let target = Target::new(compute_capability);
        let programs = compile_programs(target, filter).unwrap_or_else(|error| panic!("{error}"));
        assert!(!programs.is_empty());
        for CompiledProgram { description, cubin, log, max_shared_bytes } in programs {
            let context = format!("sm_{compute_capability} {description}\n{log}");
            assert!(cubin.starts_with(b"\x7fELF"), "{context}");
            // The compiler waits after each `wgmma` instruction if it cannot prove that overlapping them is safe.
            assert!(!log.contains("serialized"), "{context}");
            assert!(!log.contains("warning"), "{context}");
            let static_sizes = log.split([',', '\n']).filter_map(|field| field.trim().strip_suffix(" bytes smem"));
            let static_bytes = static_sizes.map(|size| size.parse::<usize>().unwrap()).max().unwrap_or(0);
            assert!(static_bytes + max_shared_bytes <= target.max_shared_bytes, "{context}");
        }
    }
}
