//! Counter-based random numbers. A value depends only on its key, so no schedule can change it.

use serde::{Deserialize, Serialize};

/// A node in a tree of independent random streams, like a JAX PRNG key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RngKey(u64);

impl RngKey {
    /// Returns the root key of `seed`.
    pub fn new(seed: u64) -> Self {
        Self(0).fold_in(seed)
    }

    /// Returns the key whose [`Self::random_bits`] are `bits`.
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// Derives the child key at `index`: output `index` of the SplitMix64 stream that starts at this key.
    #[inline]
    pub fn fold_in(self, index: u64) -> Self {
        let mut bits = self.0.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15));
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        Self(bits ^ (bits >> 31))
    }

    /// Derives the child key for `name`. Changing a name changes the results of stored runs.
    pub fn fold_in_name(self, name: &str) -> Self {
        name.bytes().fold(self, |key, byte| key.fold_in(byte.into()))
    }

    /// Derives the key of one turn of one sample from the key of its group. A single-turn sample has `turn_index` 0.
    pub fn fold_in_sample(self, sample_index: usize, turn_index: usize) -> Self {
        self.fold_in(sample_index as u64).fold_in(turn_index as u64)
    }

    /// Returns 64 uniform bits.
    #[inline]
    pub fn random_bits(self) -> u64 {
        self.0
    }

    /// Returns a uniform integer in `0..bound`.
    #[inline]
    pub fn sample_below(self, bound: u64) -> u64 {
        ((u128::from(self.0) * u128::from(bound)) >> 64) as u64
    }

    /// Returns a uniform value in `[-1, 1)`.
    #[inline]
    pub fn sample_symmetric(self) -> f32 {
        (self.0 >> 40) as f32 / (1 << 23) as f32 - 1.0
    }

    /// Returns `count` uniform values in `[-bound, bound)`.
    pub fn sample_uniform(self, count: usize, bound: f32) -> Vec<f32> {
        (0..count as u64).map(|index| self.fold_in(index).sample_symmetric() * bound).collect()
    }
}

#[test]
fn fold_in_matches_splitmix64() {
    let outputs = [0, 1].map(|index| RngKey(0).fold_in(index).random_bits());
    assert_eq!(outputs, [0xE220_A839_7B1D_CDAF, 0x6E78_9E6A_A1B9_65F4]);
}
