//! Writing a model whose weights were trained, in the layout of `quantize` and with the bytes that its kernels read.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use checkpoint::peft::AdapterMetadata;
use checkpoint::tensor_names::parse_expert_weight;
use checkpoint::{Bf16ExpertsMarker, Dtype, ModelRepository, StoredTensor, TensorSpec, TensorWriter, WEIGHTS_FILE};
use common::FileError;
use half::bf16;
use nvfp4::Packed;

use crate::error::{Error, Result, SourceError};
use crate::model_files::{OutputFormat, download_auxiliary_files, write_model_files};
use crate::plan::ConversionPlan;
use crate::shard_converter::{ShardConverter, write_nvfp4_chunk};
use crate::source::SourceModel;

/// A tensor of the base model, or one matrix in it, that training has changed.
pub struct TrainedTensor<'a> {
    /// The name of the tensor in the base model.
    pub name: &'a str,
    /// The module as which the matrix is written in NVFP4. With `None`, the tensor is written in bf16.
    pub nvfp4_module: Option<Nvfp4Module<'a>>,
}

/// A linear module that is written in NVFP4.
#[derive(Clone, Copy)]
pub struct Nvfp4Module<'a> {
    /// The name of the module, without `.weight`.
    pub name: &'a str,
    /// The number of output features.
    pub row_count: usize,
    /// The number of input features.
    pub column_count: usize,
}

/// Receives the values of each [`TrainedTensor`].
pub struct TrainedModelWriter<'a> {
    writer: &'a TensorWriter,
}

impl TrainedModelWriter<'_> {
    /// Writes `values` at `element_offset` of the tensor `tensor_name`.
    pub fn write_bf16(&self, tensor_name: &str, element_offset: usize, values: &[bf16]) -> Result<()> {
        Ok(self.writer.write_bytes(tensor_name, element_offset * size_of::<bf16>(), bytemuck::cast_slice(values))?)
    }

    /// Writes the whole module `module_name`.
    pub fn write_nvfp4(&self, module_name: &str, packed: &Packed) -> Result<()> {
        write_nvfp4_chunk(self.writer, module_name, 2 * packed.codes.len(), 0, packed)
    }
}

/// Carries the caller's error through [`TensorWriter::write_file`], which must convert a [`checkpoint::Error`] into it.
struct CallerError<E>(E);

impl<E: From<Error>> From<checkpoint::Error> for CallerError<E> {
    fn from(error: checkpoint::Error) -> Self {
        Self(Error::from(error).into())
    }
}

/// Writes a model to `output_directory`. `write_values` supplies `trained_tensors`, and all other tensors and files are
/// copied from `metadata.base_model`.
///
/// The weights form a single file, so that one rename updates an existing directory.
pub fn write_trained_model<E: From<Error>>(
    metadata: &AdapterMetadata,
    output_directory: &Path,
    trained_tensors: &[TrainedTensor],
    write_values: impl FnOnce(&TrainedModelWriter) -> Result<(), E>,
) -> Result<(), E> {
    let mut source = SourceModel::open(ModelRepository::open(&metadata.get_pinned_base_model()).map_err(Error::from)?)?;
    let plan = plan_trained_model(&source, trained_tensors)?;
    // Some checkpoints also store a tied LM head. It has then trained independently, and loaders must not tie it again.
    let trains_lm_head = trained_tensors.iter().any(|tensor| tensor.name == "lm_head.weight");
    if source.config["tie_word_embeddings"] == true && trains_lm_head {
        source.config["tie_word_embeddings"] = false.into();
    }
    // The marker is removed again if any expert is written in NVFP4.
    if !plan.excluded_containers.is_empty() && source.config["halfbyte"].is_null() {
        source.config["halfbyte"] = serde_json::json!(Bf16ExpertsMarker::TRAINED);
    }
    download_auxiliary_files(&source)?;
    fs::create_dir_all(output_directory).map_err(|error| Error::from(FileError::from_io(output_directory, error)))?;
    let shard = &plan.shards[Path::new(WEIGHTS_FILE)];
    let recipe = metadata.recipe.unwrap_or_default();
    let write_shard = |writer: &TensorWriter| {
        ShardConverter::new(&source.tensors, recipe).write_shard(shard, writer)?;
        write_values(&TrainedModelWriter { writer })
    };
    let specs = shard.iter_tensors().cloned().collect();
    TensorWriter::write_file(&output_directory.join(WEIGHTS_FILE), specs, |writer| {
        write_shard(writer).map_err(CallerError)
    })
    .map_err(|CallerError(error)| error)?;
    let format = match shard.nvfp4_tensors.is_empty() {
        true => OutputFormat::Bf16 { requires_bf16_experts: false },
        false => OutputFormat::Quantized { recipe, activation_recipe: metadata.activation_recipe },
    };
    Ok(write_model_files(&source, output_directory, &plan, format, None)?)
}

fn plan_trained_model(source: &SourceModel, trained_tensors: &[TrainedTensor]) -> Result<ConversionPlan> {
    let file = Path::new(WEIGHTS_FILE);
    let mut plan = ConversionPlan::default();
    for module in trained_tensors.iter().filter_map(|tensor| tensor.nvfp4_module) {
        plan.get_shard_mut(file).add_nvfp4_module(module.name, &[module.row_count, module.column_count]);
    }
    let mut unmatched: BTreeMap<_, _> = trained_tensors.iter().map(|tensor| (tensor.name, tensor)).collect();
    for StoredTensor { spec, .. } in source.tensors.iter_dequantized_tensors() {
        let container = parse_expert_weight(&spec.name).map(|expert| expert.container.to_owned());
        match unmatched.remove(spec.name.as_str()) {
            Some(TrainedTensor { nvfp4_module: Some(_), .. }) => continue,
            Some(_) => plan.get_shard_mut(file).updated_tensors.push(TensorSpec { dtype: Dtype::BF16, ..spec }),
            None => plan.add_copy(&source.tensors, spec, file)?,
        }
        plan.excluded_containers.extend(container);
    }
    match unmatched.into_keys().next() {
        Some(name) => Err(SourceError::RemovedTensor { name: name.to_owned() }.with_path(source.tensors.path())),
        None => Ok(plan),
    }
}
