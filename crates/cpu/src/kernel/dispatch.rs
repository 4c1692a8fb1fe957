//! The table of kernels for one instruction set, behind safe methods.

use super::generic::{self, DotProduct, Vectors};
use super::isa::Isa;
use super::operands::{Accumulators, InputRows, IntegerBlock, LANES, NextPanels, Nvfp4Panel, PairVector};
use super::portable::Portable;
#[cfg(target_arch = "x86_64")]
use super::{avx2, avx512};

/// The method by which an instruction set multiplies by NVFP4 weights.
#[derive(Clone, Copy)]
pub enum Nvfp4Kernels {
    Decoding(DecodingKernel),
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    Integer(IntegerKernels),
}

/// A kernel that decodes NVFP4 weights in registers.
#[derive(Clone, Copy)]
pub struct DecodingKernel {
    /// With more input rows than this, it is faster to decode the panels into memory first.
    pub max_row_count: usize,
    multiply_panels: unsafe fn(&mut [Accumulators], InputRows, [Nvfp4Panel; 2], NextPanels),
}

impl DecodingKernel {
    /// Computes the same bits as [`Kernels::decode_panel`] followed by [`Kernels::multiply_panels`].
    pub fn multiply_panels(
        &self,
        accumulators: &mut [Accumulators],
        rows: InputRows,
        panels: [Nvfp4Panel; 2],
        next_panels: NextPanels,
    ) {
        // SAFETY: `Kernels::new` detected the instruction set.
        unsafe { (self.multiply_panels)(accumulators, rows, panels, next_panels) }
    }
}

/// Kernels that multiply by NVFP4 weights in integer arithmetic.
#[derive(Clone, Copy)]
pub struct IntegerKernels {
    convert_rows: unsafe fn(InputRows, usize) -> Vec<IntegerBlock>,
    multiply_panels: unsafe fn(&mut [Accumulators], &[IntegerBlock], [Nvfp4Panel; 2], NextPanels),
}

impl IntegerKernels {
    /// Converts the first `size_k` values of each row. The result can be multiplied by any number of panels.
    pub fn convert_rows(&self, rows: InputRows, size_k: usize) -> Vec<IntegerBlock> {
        // SAFETY: `Kernels::new` detected the instruction set.
        unsafe { (self.convert_rows)(rows, size_k / nvfp4::BLOCK_SIZE) }
    }

    /// Adds `rows @ panels` to `accumulators`.
    pub fn multiply_panels(
        &self,
        accumulators: &mut [Accumulators],
        rows: &[IntegerBlock],
        panels: [Nvfp4Panel; 2],
        next_panels: NextPanels,
    ) {
        // SAFETY: `Kernels::new` detected the instruction set.
        unsafe { (self.multiply_panels)(accumulators, rows, panels, next_panels) }
    }
}

/// The kernels of an instruction set that this processor supports.
#[derive(Clone, Copy)]
pub struct Kernels {
    pub nvfp4: Nvfp4Kernels,
    multiply_panels: unsafe fn(&mut [Accumulators], InputRows, [&[PairVector]; 2], NextPanels),
    decode_panel: unsafe fn(&mut [PairVector], Nvfp4Panel),
    transpose_tile: unsafe fn(&mut [PairVector; LANES]),
    interleave_rows: unsafe fn(&[u32; LANES], &[u32; LANES]) -> [PairVector; 2],
}

/// Compiles the generic kernels for one implementor of [`Vectors`] with its target features enabled. The second form
/// takes specialized GEMM kernels.
macro_rules! instantiate_kernels {
    ($vectors:ty $(, $features:literal)?) => {{
        $(#[target_feature(enable = $features)])?
        unsafe fn multiply_bf16_panels(
            accumulators: &mut [Accumulators],
            rows: InputRows,
            panels: [&[PairVector]; 2],
            next_panels: NextPanels,
        ) {
            generic::multiply_panels::<$vectors, _>(accumulators, rows, panels, next_panels)
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn multiply_nvfp4_panels(
            accumulators: &mut [Accumulators],
            rows: InputRows,
            panels: [Nvfp4Panel; 2],
            next_panels: NextPanels,
        ) {
            generic::multiply_panels::<$vectors, _>(accumulators, rows, panels, next_panels)
        }
        let max_row_count = <$vectors as DotProduct>::TILE_ROWS;
        let decoding = DecodingKernel { max_row_count, multiply_panels: multiply_nvfp4_panels };
        instantiate_kernels!($vectors $(, $features)?; multiply_bf16_panels, Nvfp4Kernels::Decoding(decoding))
    }};
    ($vectors:ty $(, $features:literal)?; $multiply_panels:expr, $nvfp4:expr) => {{
        $(#[target_feature(enable = $features)])?
        unsafe fn decode_panel(destination: &mut [PairVector], panel: Nvfp4Panel) {
            generic::decode_panel::<$vectors>(destination, panel)
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn transpose_tile(tile: &mut [PairVector; LANES]) {
            <$vectors as Vectors>::transpose_tile(tile)
        }
        $(#[target_feature(enable = $features)])?
        unsafe fn interleave_rows(even: &[u32; LANES], odd: &[u32; LANES]) -> [PairVector; 2] {
            generic::interleave_rows(even, odd)
        }
        Kernels { nvfp4: $nvfp4, multiply_panels: $multiply_panels, decode_panel, transpose_tile, interleave_rows }
    }};
}

impl Kernels {
    /// Returns `None` if the processor does not support `isa`. The safety of every kernel call depends on this check.
    pub fn new(isa: Isa) -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        use std::is_x86_feature_detected as has_feature;
        match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Bf16 if has_feature!("avx512bf16") && has_feature!("avx512bw") && has_feature!("avx512vl") => {
                Some(instantiate_kernels!(avx512::Avx512, "avx512f,avx512bw,avx512vl,avx512bf16"))
            }
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 if has_feature!("avx2") && has_feature!("fma") && has_feature!("f16c") => {
                let nvfp4 = Nvfp4Kernels::Integer(IntegerKernels {
                    convert_rows: avx2::integers::convert_rows,
                    multiply_panels: avx2::integers::multiply_panels,
                });
                Some(instantiate_kernels!(avx2::Avx2, "avx2,fma,f16c"; avx2::floats::multiply_panels, nvfp4))
            }
            Isa::Portable => Some(instantiate_kernels!(Portable)),
            _ => None,
        }
    }

    /// Adds `rows @ panels` to `accumulators`. The length of the panels, a multiple of 8, determines K.
    pub fn multiply_panels(
        &self,
        accumulators: &mut [Accumulators],
        rows: InputRows,
        panels: [&[PairVector]; 2],
        next_panels: NextPanels,
    ) {
        // SAFETY: `new` detected the instruction set.
        unsafe { (self.multiply_panels)(accumulators, rows, panels, next_panels) }
    }

    /// Decodes `panel` to `code * block_scale`, which is exact in bf16.
    pub fn decode_panel(&self, destination: &mut [PairVector], panel: Nvfp4Panel) {
        // SAFETY: `new` detected the instruction set.
        unsafe { (self.decode_panel)(destination, panel) }
    }

    /// Transposes 16 x 16 `u32` elements: 32 indices of K of a panel become 16 rows of 32 values, and vice versa.
    pub fn transpose_tile(&self, tile: &mut [PairVector; LANES]) {
        // SAFETY: `new` detected the instruction set.
        unsafe { (self.transpose_tile)(tile) }
    }

    /// Interleaves two rows of 32 values into one step of each of the two panels whose columns are those values.
    pub fn interleave_rows(&self, even: &[u32; LANES], odd: &[u32; LANES]) -> [PairVector; 2] {
        // SAFETY: `new` detected the instruction set.
        unsafe { (self.interleave_rows)(even, odd) }
    }
}
