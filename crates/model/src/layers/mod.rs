//! Layers, each with its loading, forward pass and backward pass in one file.

mod context;
mod decoder_layer;
mod feed_forward;
mod gqa;
mod indexer;
mod linear;
mod mixer;
mod mla;
mod mlp;
mod moe;
mod norm;
mod router;
mod token_dispatcher;

pub(crate) use context::ForwardContext;
pub(crate) use decoder_layer::{DecoderLayer, LayerActivations, LayerGradient, LayerInput};
pub(crate) use indexer::TopkKeys;
pub(crate) use linear::accumulate_matrix_gradient;
pub(crate) use norm::Norm;
