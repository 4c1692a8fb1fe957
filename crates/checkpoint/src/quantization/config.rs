//! The weight format that a model's config files declare.

use std::path::PathBuf;

use common::{FORMAT_VERSION, parse_json, read_json};
use nvfp4::{BLOCK_SIZE, Recipe};
use serde_json::Value;

use super::provenance::QuantizationProvenance;
use crate::error::{Error, QuantizationConfigError, Result};
use crate::file_names::{MODEL_CONFIG_FILE, QUANTIZATION_CONFIG_FILE};
use crate::repository::ModelRepository;

/// The most compact format among a checkpoint's weights. The dtype of each tensor shows whether it uses that format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightFormat {
    /// The weights are bf16, f16 or f32.
    Float,
    /// The weights are E4M3, with one scale per two-dimensional block.
    Fp8 {
        /// The number of rows and of columns in a block.
        block_shape: [usize; 2],
    },
    /// The weights are NVFP4, in the layout of ModelOpt or of compressed-tensors. The recipe is known only if halfbyte
    /// wrote the checkpoint.
    Nvfp4(Option<Recipe>),
}

impl WeightFormat {
    /// Reads `config.json`, or else `hf_quant_config.json`, which is the only description in older ModelOpt exports.
    pub fn read(repository: &ModelRepository) -> Result<Self> {
        let Some(config) = QuantizationConfig::read(repository)? else { return Ok(Self::Float) };
        Self::from_json(&config.value).map_err(|error| config.wrap_error(error))
    }

    fn from_json(config: &Value) -> Result<Self, QuantizationConfigError> {
        let get_lowercase = |key: &str| config[key].as_str().unwrap_or_default().to_lowercase();
        let reject_key =
            |key: &'static str| Err(QuantizationConfigError::UnsupportedValue { key, value: config[key].clone() });
        match get_lowercase("quant_method").as_str() {
            "fp8" => match parse_json::<[usize; 2]>(&config["weight_block_size"]) {
                Ok(block_shape) if !block_shape.contains(&0) => Ok(Self::Fp8 { block_shape }),
                _ => reject_key("weight_block_size"),
            },
            "compressed-tensors" if get_lowercase("format") != "nvfp4-pack-quantized" => reject_key("format"),
            "compressed-tensors" if config["transform_config"].as_object().is_some_and(|map| !map.is_empty()) => {
                Err(QuantizationConfigError::UnsupportedTransform)
            }
            "compressed-tensors" => Ok(Self::Nvfp4(None)),
            "" if config["quant_algo"].is_null() => reject_key("quant_method"),
            "" | "modelopt" | "modelopt_fp4" => {
                if !["nvfp4", "w4a16_nvfp4"].contains(&&*get_lowercase("quant_algo")) {
                    return reject_key("quant_algo");
                }
                if !config["group_size"].is_null() && config["group_size"] != BLOCK_SIZE {
                    return reject_key("group_size");
                }
                if config["halfbyte"]["format_version"].as_u64() > Some(FORMAT_VERSION.into()) {
                    return Err(QuantizationConfigError::UnsupportedVersion);
                }
                let provenance: Option<QuantizationProvenance> =
                    parse_json(&config["halfbyte"]).map_err(QuantizationConfigError::InvalidProvenance)?;
                Ok(Self::Nvfp4(provenance.map(|provenance| provenance.recipe)))
            }
            _ => reject_key("quant_method"),
        }
    }
}

/// The JSON object that describes a model's quantization, and its location.
pub(super) struct QuantizationConfig {
    path: PathBuf,
    key: &'static str,
    pub value: Value,
}

impl QuantizationConfig {
    pub fn read(repository: &ModelRepository) -> Result<Option<Self>> {
        let locations = [(MODEL_CONFIG_FILE, "quantization_config"), (QUANTIZATION_CONFIG_FILE, "quantization")];
        for (file_name, key) in locations {
            // Few models have the second file, and looking for it must not make a cached model require the network.
            if !repository.path().join(file_name).exists() && has_local_weights(repository) {
                continue;
            }
            let Some(path) = repository.get_optional_file(file_name)? else { continue };
            let value = read_json::<Value>(&path)?[key].clone();
            if !value.is_null() {
                return Ok(Some(Self { path, key, value }));
            }
        }
        Ok(None)
    }

    pub fn wrap_error(&self, error: QuantizationConfigError) -> Error {
        Error::QuantizationConfig { path: self.path.clone(), key: self.key, source: Box::new(error) }
    }
}

fn has_local_weights(repository: &ModelRepository) -> bool {
    let mut entries = repository.path().read_dir().into_iter().flatten().flatten();
    entries.any(|entry| entry.path().extension().is_some_and(|extension| extension == "safetensors"))
}
