//! The model that a conversion reads.

use checkpoint::{MODEL_CONFIG_FILE, ModelRepository, TensorReader, WeightFormat};
use common::read_json;
use serde_json::Value;

use crate::error::{Result, SourceError};

pub(crate) struct SourceModel {
    pub repository: ModelRepository,
    pub config: Value,
    pub layer_count: usize,
    pub tensors: TensorReader,
}

impl SourceModel {
    pub fn open(repository: ModelRepository) -> Result<Self> {
        let config_path = repository.get_required_file(MODEL_CONFIG_FILE)?;
        let config: Value = read_json(&config_path)?;
        let layer_count = config["num_hidden_layers"].as_u64().or(config["text_config"]["num_hidden_layers"].as_u64());
        let layer_count = layer_count.ok_or_else(|| SourceError::MissingLayerCount.with_path(&config_path))? as usize;
        Ok(Self { tensors: TensorReader::from_repository(&repository)?, layer_count, repository, config })
    }

    pub fn is_nvfp4(&self) -> bool {
        matches!(self.tensors.weight_format(), WeightFormat::Nvfp4(_))
    }
}
