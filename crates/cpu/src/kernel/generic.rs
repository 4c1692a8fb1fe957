//! The kernels, generic over the instruction set. Every function is inlined into a caller that enables the features.

use super::operands::{Accumulators, BLOCK_STEPS, LANES, NextPanels, Nvfp4Panel, PairVector, prefetch_line};

/// The prefetch distance covers the memory latency at the bandwidth of one core.
pub const PREFETCH_DISTANCE_BYTES: usize = 2048;

/// Vectors of 16 lanes in one instruction set. Only code that enables that set may use an implementor.
pub trait Vectors {
    /// A vector with one `f32` per lane.
    type Floats: Copy;
    /// A vector with two weights per lane.
    type Weights: Copy;

    fn load_floats(values: [f32; LANES]) -> Self::Floats;
    fn store_weights(weights: Self::Weights) -> PairVector;
    /// Decodes the two codes in byte `byte` of each lane and multiplies them by the lane's scale.
    fn decode_codes(codes: &PairVector, byte: u32, scales: Self::Floats) -> Self::Weights;

    #[inline(always)]
    fn decode_scales(bytes: &[u8; LANES]) -> Self::Floats {
        Self::load_floats(bytes.map(nvfp4::decode_e4m3))
    }

    #[inline(always)]
    fn transpose_tile(tile: &mut [PairVector; LANES]) {
        let source = *tile;
        *tile = std::array::from_fn(|row| PairVector(std::array::from_fn(|lane| source[lane].0[row])));
    }
}

/// The additional instructions that [`multiply_panels`] needs.
pub trait DotProduct: Vectors {
    /// The accumulators of `TILE_ROWS` rows and `TILE_PANELS` panels fit the register file.
    const TILE_ROWS: usize;
    const TILE_PANELS: usize;

    fn store_floats(values: Self::Floats) -> [f32; LANES];
    fn load_weights(pairs: &PairVector) -> Self::Weights;
    /// Adds the dot product of each lane's two `weights` and the two bf16 values in `pair` to `accumulators`.
    fn accumulate_dot(accumulators: Self::Floats, weights: Self::Weights, pair: u32) -> Self::Floats;
}

/// A panel that is read in NVFP4-sized blocks.
pub trait Panel<V: Vectors>: Copy {
    type Block: Copy;
    fn block_count(self) -> usize;
    fn load_block(self, index: usize) -> Self::Block;
    fn load_step(block: Self::Block, step: usize) -> V::Weights;
}

impl<'a, V: DotProduct> Panel<V> for &'a [PairVector] {
    type Block = &'a [PairVector; BLOCK_STEPS];

    #[inline(always)]
    fn block_count(self) -> usize {
        self.len() / BLOCK_STEPS
    }

    #[inline(always)]
    fn load_block(self, index: usize) -> Self::Block {
        &self.as_chunks().0[index]
    }

    #[inline(always)]
    fn load_step(block: Self::Block, step: usize) -> V::Weights {
        prefetch_line(&block[step], PREFETCH_DISTANCE_BYTES);
        V::load_weights(&block[step])
    }
}

impl<'a, V: Vectors> Panel<V> for Nvfp4Panel<'a> {
    type Block = (&'a [PairVector; 2], V::Floats);

    #[inline(always)]
    fn block_count(self) -> usize {
        self.codes.len()
    }

    #[inline(always)]
    fn load_block(self, index: usize) -> Self::Block {
        self.codes[index].iter().for_each(|codes| prefetch_line(codes, PREFETCH_DISTANCE_BYTES));
        prefetch_line(&self.scales[index], PREFETCH_DISTANCE_BYTES / 8);
        (&self.codes[index], V::decode_scales(&self.scales[index]))
    }

    #[inline(always)]
    fn load_step((codes, scales): Self::Block, step: usize) -> V::Weights {
        V::decode_codes(&codes[step / 4], step as u32 % 4, scales)
    }
}

/// Distributes the prefetches of the next panels evenly over the blocks of a GEMM.
pub struct Prefetcher<'a> {
    next_panels: NextPanels<'a>,
    next_line: usize,
    lines_per_block: usize,
}

impl<'a> Prefetcher<'a> {
    #[inline(always)]
    pub fn new(next_panels: NextPanels<'a>, block_count: usize) -> Self {
        Self { next_panels, next_line: 0, lines_per_block: next_panels[0].len().div_ceil(block_count.max(1)) }
    }

    #[inline(always)]
    pub fn prefetch_next_lines(&mut self) {
        let [first, second] = self.next_panels;
        for line in self.next_line..first.len().min(second.len()).min(self.next_line + self.lines_per_block) {
            prefetch_line(&first[line], 0);
            prefetch_line(&second[line], 0);
        }
        self.next_line += self.lines_per_block;
    }
}

/// Returns a tile height that balances the tiles, because a last tile of one row would be bound by the latency of a
/// single dependency chain.
#[inline(always)]
pub fn get_balanced_tile_rows(row_count: usize, max_tile_rows: usize) -> usize {
    row_count.div_ceil(row_count.div_ceil(max_tile_rows).max(1)).max(1)
}

#[inline(always)]
pub fn multiply_panels<V: DotProduct, P: Panel<V>>(
    accumulators: &mut [Accumulators],
    rows: &[&[u32]],
    panels: [P; 2],
    next_panels: NextPanels,
) {
    assert_eq!(accumulators.len(), rows.len());
    let tile_rows = get_balanced_tile_rows(rows.len(), V::TILE_ROWS);
    let block_count = rows.len().div_ceil(tile_rows) * panels[0].block_count() * (2 / V::TILE_PANELS);
    let prefetcher = &mut Prefetcher::new(next_panels, block_count);
    for (accumulators, rows) in accumulators.chunks_mut(tile_rows).zip(rows.chunks(tile_rows)) {
        macro_rules! dispatch_row_count {
            ($($count:literal)*) => {
                match rows.len() {
                    $($count if $count <= V::TILE_ROWS => {
                        multiply_row_tile::<V, P, $count>(accumulators, rows, panels, prefetcher)
                    })*
                    _ => unreachable!("no instruction set has tiles of more than 8 rows"),
                }
            };
        }
        dispatch_row_count!(1 2 3 4 5 6 7 8);
    }
}

#[inline(always)]
fn multiply_row_tile<V: DotProduct, P: Panel<V>, const ROWS: usize>(
    accumulators: &mut [Accumulators],
    rows: &[&[u32]],
    panels: [P; 2],
    prefetcher: &mut Prefetcher,
) {
    if V::TILE_PANELS == 2 {
        multiply_register_tile::<V, P, ROWS, 2>(accumulators, rows, panels, 0, prefetcher);
    } else {
        for (index, panel) in panels.into_iter().enumerate() {
            multiply_register_tile::<V, P, ROWS, 1>(accumulators, rows, [panel], index, prefetcher);
        }
    }
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant bounds unroll, which keeps the arrays in registers")]
fn multiply_register_tile<V: DotProduct, P: Panel<V>, const ROWS: usize, const PANELS: usize>(
    accumulators: &mut [Accumulators],
    rows: &[&[u32]],
    panels: [P; PANELS],
    first_panel: usize,
    prefetcher: &mut Prefetcher,
) {
    let block_count = panels[0].block_count();
    let rows: [&[[u32; BLOCK_STEPS]]; ROWS] = std::array::from_fn(|row| &rows[row].as_chunks().0[..block_count]);
    let mut registers = [[V::load_floats([0.0; LANES]); PANELS]; ROWS];
    for row in 0..ROWS {
        for panel in 0..PANELS {
            registers[row][panel] = V::load_floats(accumulators[row][first_panel + panel]);
        }
    }
    for index in 0..block_count {
        prefetcher.prefetch_next_lines();
        let mut block = [panels[0].load_block(index); PANELS];
        for panel in 1..PANELS {
            block[panel] = panels[panel].load_block(index);
        }
        // A macro unrolls the steps: the compiler does not unroll a loop this large, and the shifts must be constants.
        macro_rules! unroll_steps {
            ($($step:literal)*) => {$(
                let mut weights = [P::load_step(block[0], $step); PANELS];
                for panel in 1..PANELS {
                    weights[panel] = P::load_step(block[panel], $step);
                }
                for row in 0..ROWS {
                    for panel in 0..PANELS {
                        registers[row][panel] =
                            V::accumulate_dot(registers[row][panel], weights[panel], rows[row][index][$step]);
                    }
                }
            )*};
        }
        unroll_steps!(0 1 2 3 4 5 6 7);
    }
    for row in 0..ROWS {
        for panel in 0..PANELS {
            accumulators[row][first_panel + panel] = V::store_floats(registers[row][panel]);
        }
    }
}

#[inline(always)]
pub fn decode_panel<V: Vectors>(destination: &mut [PairVector], panel: Nvfp4Panel) {
    for (index, steps) in destination.as_chunks_mut::<BLOCK_STEPS>().0.iter_mut().enumerate() {
        let block = Panel::<V>::load_block(panel, index);
        for (step, pairs) in steps.iter_mut().enumerate() {
            *pairs = V::store_weights(<Nvfp4Panel as Panel<V>>::load_step(block, step));
        }
    }
}

#[inline(always)]
pub fn interleave_rows(even: &[u32; LANES], odd: &[u32; LANES]) -> [PairVector; 2] {
    let [even, odd]: [[u16; 2 * LANES]; 2] = bytemuck::cast([*even, *odd]);
    let mut pairs = [0; 2 * LANES];
    for (pair, (low, high)) in pairs.iter_mut().zip(even.into_iter().zip(odd)) {
        *pair = u32::from(low) | u32::from(high) << 16;
    }
    bytemuck::cast(pairs)
}
