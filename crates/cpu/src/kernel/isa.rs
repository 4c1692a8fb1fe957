//! The supported instruction sets.

/// A set of vector instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isa {
    /// AVX-512 with the bf16 dot product extension.
    Avx512Bf16,
    /// AVX2 with FMA.
    Avx2,
    /// Scalar Rust that the compiler may vectorize.
    Portable,
}

impl Isa {
    /// All instruction sets, widest first.
    pub const ALL: [Self; 3] = [Self::Avx512Bf16, Self::Avx2, Self::Portable];
}

impl std::fmt::Display for Isa {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(match self {
            Self::Avx512Bf16 => "AVX-512 BF16",
            Self::Avx2 => "AVX2",
            Self::Portable => "portable",
        })
    }
}
