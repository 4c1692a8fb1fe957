//! Dense and grouped GEMMs, SwiGLU, weight gradients and activation quantization.

mod epilogue;
mod grouping;
mod operations;
mod quantize;
mod shared_rows;
mod swiglu;
mod tiled;
mod weight_gradient;
