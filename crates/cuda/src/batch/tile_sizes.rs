//! The tile sizes of the attention kernels.

/// The number of keys in a tile.
pub const TILE_KEYS: usize = 64;
/// The number of keys in a KV split. It determines the summation order; see `attention/softmax.cuh`.
pub const SPLIT_KEYS: usize = 1024;
/// The number of rows that a warp computes in the prefill and backward kernels.
pub const WARP_ROWS: usize = 16;
