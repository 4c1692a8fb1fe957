//! The sampling defaults that a model's `generation_config.json` recommends.

use checkpoint::ModelRepository;
use common::{FileError, read_json};
use engine::SamplingParams;
use serde::Deserialize;
use tracing::{info, warn};

use crate::error::ServerError;
use crate::request_fields::RequestFields;

/// The defaults of OpenAI's endpoints. As in vLLM, `do_sample` has no effect.
#[derive(Default, Deserialize)]
pub struct GenerationConfig {
    temperature: Option<f32>,
    top_p: Option<f32>,
    top_k: Option<i64>,
    pub max_new_tokens: Option<usize>,
    repetition_penalty: Option<f32>,
    min_p: Option<f32>,
}

impl GenerationConfig {
    pub fn read(repository: &ModelRepository) -> Result<Self, ServerError> {
        let Some(path) = repository.get_optional_file("generation_config.json")? else { return Ok(Self::default()) };
        let config: Self = read_json(&path).map_err(ServerError::InvalidGenerationConfig)?;
        let Self { temperature, top_p, top_k, max_new_tokens, .. } = config;
        SamplingParams { temperature: temperature.unwrap_or(1.0), top_p: top_p.unwrap_or(1.0), ..Default::default() }
            .validate_values()
            .map_err(|error| ServerError::InvalidGenerationConfig(FileError::from_content(&path, error)))?;
        if temperature.is_some() || top_p.is_some() || top_k.is_some() || max_new_tokens.is_some() {
            info!(
                temperature,
                top_p, top_k, max_new_tokens, "OpenAI's endpoints use the defaults of generation_config.json"
            );
        }
        if config.repetition_penalty.is_some_and(|penalty| penalty != 1.0)
            || config.min_p.is_some_and(|min_p| min_p != 0.0)
        {
            warn!("generation_config.json sets repetition_penalty or min_p, which are not implemented");
        }
        Ok(config)
    }

    /// Sets the sampling fields that `fields` lacks.
    pub fn apply_defaults(&self, fields: &mut RequestFields) {
        fields.set_default("temperature", self.temperature);
        fields.set_default("top_p", self.top_p);
        fields.set_default("top_k", self.top_k.map(|top_k| top_k.max(0)));
    }
}
