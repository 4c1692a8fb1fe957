//! Generates `common/wgmma.cuh`. A `wgmma` instruction lists all of its accumulator registers, so every value of N
//! needs its own source text.

use std::ops::Range;

const DECLARATIONS: &str = "\
template <int N, int TRANSPOSE_B> DEVICE void wgmma_async(float* accumulators, const u32* a, u32 b);
template <int N, int ACCUMULATE> DEVICE void wgmma_async(float* accumulators, u32 a, u32 b);
";

fn format_list(indices: Range<usize>, format_item: fn(usize) -> String) -> String {
    indices.map(format_item).collect::<Vec<_>>().join(", ")
}

/// Returns PTX that builds the 64-bit matrix descriptor `name` from the low 32 bits in operand `operand_index`.
fn format_descriptor(name: &str, operand_index: usize) -> String {
    format!(r#".reg .b64 {name}; mov.b64 {name}, {{%{operand_index}, " DESCRIPTOR_HIGH "}};"#)
}

pub fn generate_wgmma_header() -> String {
    let mut header = String::from(DECLARATIONS);
    for size_n in (16..=144).step_by(8) {
        let accumulator_count = size_n / 2;
        let registers = format_list(0..accumulator_count, |index| format!("%{index}"));
        let outputs = format_list(0..accumulator_count, |index| format!(r#""+f"(accumulators[{index}])"#));
        let instruction = format!("wgmma.mma_async.sync.aligned.m64n{size_n}k16.f32.bf16.bf16 {{{registers}}}");

        // Operand A is in registers.
        let a_registers = format_list(accumulator_count..accumulator_count + 4, |index| format!("%{index}"));
        let b_descriptor = format_descriptor("b", accumulator_count + 4);
        for transpose_b in [0, 1] {
            header += &format!(
                r#"template <> DEVICE void wgmma_async<{size_n}, {transpose_b}>(
                    float* accumulators, const u32* a, u32 b) {{
                  asm volatile("{{ {b_descriptor} {instruction}, {{{a_registers}}}, b, 1, 1, 1, {transpose_b}; }}"
                    : {outputs} : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b)); }}
                "#
            );
        }

        // Operand A is in shared memory.
        let a_descriptor = format_descriptor("a", accumulator_count);
        let b_descriptor = format_descriptor("b", accumulator_count + 1);
        for accumulate in [0, 1] {
            header += &format!(
                r#"template <> DEVICE void wgmma_async<{size_n}, {accumulate}>(float* accumulators, u32 a, u32 b) {{
                  asm volatile("{{ {a_descriptor} {b_descriptor} {instruction}, a, b, {accumulate}, 1, 1, 0, 0; }}"
                    : {outputs} : "r"(a), "r"(b)); }}
                "#
            );
        }
    }
    header
}
