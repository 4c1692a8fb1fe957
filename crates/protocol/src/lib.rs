//! What a rollout server and its clients must agree on: wire types, the checksum of weight files and the bearer token.

pub mod authentication;
pub mod checksum;
pub mod openai;
pub mod sglang;
pub mod weight_update;
