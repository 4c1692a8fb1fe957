//! The list of families, and the constructors of [`ModelConfig`] that select one by `model_type`.

use checkpoint::ModelRepository;
use common::{FileError, read_json};
use serde_json::Value;

use super::shared::parse_eos_token_ids;
use super::{glm_moe_dsa, granitemoe, llama, qwen3, qwen3_moe};
use crate::config::{ConfigError, ModelConfig};
use crate::error::Result;

struct Family {
    model_type: &'static str,
    parse_config: fn(&Value) -> Result<ModelConfig, ConfigError>,
}

const FAMILIES: &[Family] = &[
    Family { model_type: glm_moe_dsa::MODEL_TYPE, parse_config: glm_moe_dsa::parse_config },
    Family { model_type: granitemoe::MODEL_TYPE, parse_config: granitemoe::parse_config },
    Family { model_type: llama::MODEL_TYPE, parse_config: llama::parse_config },
    Family { model_type: qwen3::MODEL_TYPE, parse_config: qwen3::parse_config },
    Family { model_type: qwen3_moe::MODEL_TYPE, parse_config: qwen3_moe::parse_config },
];

impl ModelConfig {
    /// Reads `config.json`, and adds the EOS token ids of `generation_config.json`.
    pub fn read(repository: &ModelRepository) -> Result<Self> {
        let path = repository.get_required_file("config.json")?;
        let mut config = Self::from_json(&read_json(&path)?).map_err(|error| FileError::from_content(&path, error))?;
        if let Some(path) = repository.get_optional_file("generation_config.json")? {
            let token_ids = parse_eos_token_ids(&read_json::<Value>(&path)?["eos_token_id"]);
            config.eos_token_ids.extend(token_ids.map_err(|error| FileError::from_content(&path, error))?);
        }
        Ok(config)
    }

    /// Parses the content of `config.json`.
    pub fn from_json(json: &Value) -> Result<Self, ConfigError> {
        let model_type = &json["model_type"];
        match FAMILIES.iter().find(|family| model_type == family.model_type) {
            Some(family) => (family.parse_config)(json),
            None => Err(ConfigError::UnsupportedModelType {
                model_type: Box::new(model_type.clone()),
                supported: FAMILIES.iter().map(|family| family.model_type).collect(),
            }),
        }
    }
}
