//! The names of a model's files, and the index that lists its shards.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use common::read_json;
use serde::Deserialize;

/// The name of a model's config file.
pub const MODEL_CONFIG_FILE: &str = "config.json";
/// The name of the file in which ModelOpt describes a quantized model.
pub const QUANTIZATION_CONFIG_FILE: &str = "hf_quant_config.json";
/// The name of the weights file of a model with one shard.
pub const WEIGHTS_FILE: &str = "model.safetensors";
/// The name of the file that maps tensor names to shards.
pub const SHARD_INDEX_FILE: &str = "model.safetensors.index.json";
/// The name of the file in which `export` describes a merge.
pub const MERGE_MANIFEST_FILE: &str = "halfbyte_merge.json";

#[derive(Deserialize)]
pub(crate) struct ShardIndex {
    pub weight_map: BTreeMap<String, String>,
}

impl ShardIndex {
    pub fn list_shard_names(&self) -> Vec<&str> {
        Vec::from_iter(BTreeSet::from_iter(self.weight_map.values().map(String::as_str)))
    }
}

/// Returns whether `directory` has the single weights file, or every shard of its index.
pub(crate) fn has_all_weights(directory: &Path) -> bool {
    directory.join(WEIGHTS_FILE).exists()
        || read_json::<ShardIndex>(&directory.join(SHARD_INDEX_FILE))
            .is_ok_and(|index| index.list_shard_names().iter().all(|name| directory.join(name).exists()))
}
