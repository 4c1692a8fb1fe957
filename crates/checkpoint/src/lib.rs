//! Model files: Hugging Face repositories, safetensors files, quantized weights and PEFT adapters.

mod error;
mod file_names;
mod fingerprint;
mod hub;
pub mod peft;
mod quantization;
mod reader;
mod repository;
mod tensor_index;
pub mod tensor_names;
mod tokenizer_files;
mod writer;

pub use error::{
    AdapterError, Error, HubError, QuantizationConfigError, RepositoryError, Result, TensorError, TransferError,
};
pub use file_names::{
    MERGE_MANIFEST_FILE, MODEL_CONFIG_FILE, QUANTIZATION_CONFIG_FILE, SHARD_INDEX_FILE, WEIGHTS_FILE,
};
pub use fingerprint::{SampleFingerprint, WeightsFingerprint};
pub use quantization::{
    Bf16ExpertsMarker, ExcludedExperts, Nvfp4TensorNames, QuantizationCoverage, QuantizationExclusions,
    QuantizationProvenance, WeightFormat, has_merged_expert_update, read_activation_recipe, requires_bf16_experts,
};
pub use reader::{StoredTensor, TensorReader};
pub use repository::ModelRepository;
pub use safetensors::Dtype;
pub use tokenizer_files::{
    ChatTemplateSources, LEGACY_TOKEN_FILES, MAX_TOKENIZER_MEGABYTES, TOOL_TEMPLATE_FILE, TokenizerFiles,
    TokenizerOverrides,
};
pub use writer::{HostTensor, TensorElement, TensorSpec, TensorWriter, write_tensors};
