//! The fused operations that a device implements, with one trait per family. This crate knows no model family.
//!
//! Every [`Device`] guarantees two properties:
//! - **Batch invariance.** A forward result depends only on its input row, not on the other rows, the row count or
//!   the thread count. GEMMs accumulate over K in ascending order in `f32`; attention tiles keys by absolute position.
//! - **Determinism.** Every operation, including the backward ones, gives the same bits on every run. No kernel uses
//!   float atomics.
//!
//! An operand of the wrong shape is a bug in the caller and causes a panic.

mod attention;
mod attention_layout;
mod batch;
mod communicator;
mod device;
mod embedding;
mod error;
mod gemm;
mod graph;
mod matrix;
pub mod meta;
mod mla;
mod moe;
mod norm;
mod optimizer;
pub mod prelude;
mod profile;
mod rope;
mod sampling;
mod shard;
mod tensor;

pub use attention::{AttentionInputs, AttentionOps, AttentionOutput};
pub use attention_layout::{AttentionLayout, GqaConfig};
pub use batch::{Batch, BatchOps, PageTableEntry, Segment};
pub use communicator::{AllToAll, Communicator, CommunicatorOps, ReceiveOp, SendOp};
pub use device::Device;
pub use embedding::EmbeddingOps;
pub use error::{Error, Result};
pub use gemm::{
    BlockStart, Gemm, GemmOps, LoraTerm, QuantizedRows, SwigluGradients, SwigluOutput, WeightGradientGemm,
    WeightGradientShape,
};
pub use graph::GraphOps;
pub use half::bf16;
pub use matrix::{
    HostMatrix, LORA_RANK_ALIGNMENT, Matrix, MatrixOps, MatrixShape, NVFP4_DEVIATION, RANDOM_SCALE, WIDTH_ALIGNMENT,
    WeightFormat,
};
pub use mla::{
    IndexerConfig, IndexerInputs, LatentNorms, MlaConfig, MlaGradients, MlaInputs, MlaOps, MlaRope, NopeRopePair,
    QK_ROPE_HEAD_DIM,
};
pub use moe::{LocalRouting, MoeOps, NOT_LOCAL, RouterConfig, Routing, SigmoidScoring};
pub use norm::{AddNormOutput, NormOps, PartialSums, RmsNorm};
pub use optimizer::{AdamWUpdate, OptimizerOps, OptimizerState};
pub use profile::{DeviceProfile, WorkspaceQuery};
pub use rope::{QkNormGradients, QkNorms, Rope, RopeOps};
pub use sampling::{Logits, SAMPLING_WEIGHT_SCALE, SamplingOps, SamplingRow, TokenGradient, TokenScore};
pub use shard::Shard;
pub use tensor::{Element, Tensor, TensorOps};
