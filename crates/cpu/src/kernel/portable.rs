//! Vectors of 16 lanes as arrays.

use std::array::from_fn;

use super::generic::{DotProduct, Vectors};
use super::operands::{LANES, PairVector};

pub struct Portable;

#[inline(always)]
fn unpack_pair(pair: u32) -> [f32; 2] {
    [f32::from_bits(pair << 16), f32::from_bits(pair & 0xFFFF_0000)]
}

impl Vectors for Portable {
    type Floats = [f32; LANES];
    type Weights = [[f32; LANES]; 2];

    #[inline(always)]
    fn load_floats(values: [f32; LANES]) -> Self::Floats {
        values
    }

    #[inline(always)]
    fn store_weights([even, odd]: Self::Weights) -> PairVector {
        PairVector(from_fn(|lane| even[lane].to_bits() >> 16 | odd[lane].to_bits()))
    }

    #[inline(always)]
    fn decode_codes(codes: &PairVector, byte: u32, scales: Self::Floats) -> Self::Weights {
        let decode_nibble =
            |shift| from_fn(|lane| nvfp4::E2M1_VALUES[(codes.0[lane] >> shift) as usize & 15] * scales[lane]);
        [decode_nibble(8 * byte), decode_nibble(8 * byte + 4)]
    }
}

impl DotProduct for Portable {
    const TILE_ROWS: usize = 2;
    const TILE_PANELS: usize = 1;

    #[inline(always)]
    fn store_floats(values: Self::Floats) -> [f32; LANES] {
        values
    }

    #[inline(always)]
    fn load_weights(pairs: &PairVector) -> Self::Weights {
        [from_fn(|lane| unpack_pair(pairs.0[lane])[0]), from_fn(|lane| unpack_pair(pairs.0[lane])[1])]
    }

    #[inline(always)]
    fn accumulate_dot(accumulators: Self::Floats, [even, odd]: Self::Weights, pair: u32) -> Self::Floats {
        let [first, second] = unpack_pair(pair);
        from_fn(|lane| accumulators[lane] + even[lane] * first + odd[lane] * second)
    }
}
