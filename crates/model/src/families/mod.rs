//! Model families. Each has one file that parses its `config.json` into per-layer configs and names its tensors, and
//! one entry in `registry`. `shared` has the keys and module names that several families have in common.

mod glm_moe_dsa;
mod granitemoe;
mod llama;
mod qwen3;
mod qwen3_moe;
mod registry;
mod shared;
