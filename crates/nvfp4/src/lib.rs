//! The NVFP4 number format, bit-exact with Transformer Engine's reference quantizer.
//!
//! A matrix is partitioned into blocks of [`BLOCK_SIZE`] consecutive values of one row. A value is
//! `code * block_scale * global_scale`: a 4-bit E2M1 code, an 8-bit E4M3 scale and one `f32`.
//!
//! ```
//! use halfbyte_nvfp4::{Recipe, quantize};
//!
//! let weights: Vec<f32> = (0..32).map(|index| index as f32 / 32.0).collect();
//! let packed = quantize(&weights, Recipe::default())?;
//! assert_eq!(packed.codes.len(), 16);
//! assert_eq!(packed.scales.len(), 2);
//! assert!((packed.decode()[31] - weights[31]).abs() < 1e-6);
//! # Ok::<(), halfbyte_nvfp4::Error>(())
//! ```

mod encoding;
mod error;
mod packed;
mod quantizer;
mod recipe;

pub use encoding::{E2M1_VALUES, decode_e4m3};
pub use error::Error;
pub use packed::{BLOCK_SIZE, Packed};
pub use quantizer::{compute_amax, quantize, quantize_pair, quantize_with_amax};
pub use recipe::{ErrorMetric, FourOverSix, Recipe, ScaleMax};
