//! Scoring and training. They start from token ids, and share nothing with generation but the weights.

pub mod checkpoint_files;
pub mod datum;
pub mod logits;
pub mod micro_batch;
pub mod optimizer;
pub mod prefix_tree;
