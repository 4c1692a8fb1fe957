//! The files of an output directory other than weights: configs, the shard index, the tokenizer and model code.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::path::Path;

use checkpoint::tensor_names::{get_module_name, iter_ancestors};
use checkpoint::{
    Bf16ExpertsMarker, MERGE_MANIFEST_FILE, MODEL_CONFIG_FILE, QUANTIZATION_CONFIG_FILE, QuantizationProvenance,
    SHARD_INDEX_FILE, TOOL_TEMPLATE_FILE, TensorSpec, TokenizerFiles, WEIGHTS_FILE,
};
use common::{FileError, format_error_chain, write_atomically, write_json};
use nvfp4::{BLOCK_SIZE, Recipe};
use serde_json::{Value, json};

use crate::error::Result;
use crate::output_directory::QUANTIZE_MANIFEST_FILE;
use crate::plan::ConversionPlan;
use crate::source::SourceModel;

/// The files that are downloaded for a Hub model in addition to its config, weights and code.
const AUXILIARY_FILES: [&str; 13] = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "tiktoken.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    TOOL_TEMPLATE_FILE,
    "preprocessor_config.json",
    "LICENSE",
];

/// The suffixes of weight files in any format. They are not copied, because a loader might prefer them to the output.
const WEIGHT_FILE_SUFFIXES: [&str; 9] =
    [".safetensors", ".index.json", ".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack", ".onnx"];

/// The format of the weights that a conversion writes.
#[derive(Clone, Copy)]
pub(crate) enum OutputFormat {
    /// Experts are quantized with `recipe`. They were trained with activations quantized by `activation_recipe`.
    Quantized { recipe: Recipe, activation_recipe: Option<Recipe> },
    /// Each tensor has the same format as in the source.
    SameAsSource,
    /// No tensor is quantized. With `requires_bf16_experts`, quantizing would erase the update of the experts.
    Bf16 { requires_bf16_experts: bool },
}

/// Downloads the auxiliary files and the model code of a Hub model. Returns a warning if only the cache is available.
pub(crate) fn download_auxiliary_files(source: &SourceModel) -> Result<Option<String>> {
    let repository = &source.repository;
    let has_tokenizer =
        ["tokenizer.json", "tokenizer_config.json"].iter().all(|file| repository.path().join(file).exists());
    let auto_map = source.config["auto_map"].as_object();
    let class_names = auto_map.into_iter().flat_map(|map| map.values().filter_map(Value::as_str));
    let code_files = class_names.filter(|name| !name.contains('/')).map(|name| format!("{}.py", get_module_name(name)));
    let quantization_file = source.is_nvfp4().then_some(QUANTIZATION_CONFIG_FILE);
    let mut files = AUXILIARY_FILES.into_iter().chain(quantization_file).map(str::to_owned).chain(code_files);
    match files.try_for_each(|file| repository.get_optional_file(&file).map(drop)) {
        Ok(()) => Ok(None),
        // A model that can run from the cache can also be converted without a network.
        Err(error) if has_tokenizer => {
            Ok(Some(format!("only cached files are copied: {}", format_error_chain(&error))))
        }
        Err(error) => Err(error.into()),
    }
}

/// Writes all files other than weights, with the tokenizer files of `merged_adapter` if it has any. `config.json` is
/// last, because no tool loads a directory without it.
pub(crate) fn write_model_files(
    source: &SourceModel,
    output_directory: &Path,
    plan: &ConversionPlan,
    format: OutputFormat,
    merged_adapter: Option<&Path>,
) -> Result<()> {
    copy_auxiliary_files(source.repository.path(), output_directory, format)?;
    let tokenizer_files =
        TokenizerFiles { repository: &source.repository, adapter_directory: merged_adapter, chat_template: None };
    tokenizer_files.read_model_overrides()?.write_files(output_directory)?;
    if plan.shards.values().any(|shard| shard.file_name != WEIGHTS_FILE) {
        write_shard_index(output_directory, plan)?;
    }
    let mut config = source.config.as_object().expect("a config with num_hidden_layers is an object").clone();
    match format {
        OutputFormat::Quantized { recipe, activation_recipe } => {
            config.shift_remove("halfbyte");
            config.insert(
                "quantization_config".into(),
                write_modelopt_config(output_directory, plan, recipe, activation_recipe)?,
            );
        }
        OutputFormat::SameAsSource => {}
        OutputFormat::Bf16 { requires_bf16_experts } => {
            config.shift_remove("quantization_config");
            let dtype_entries = config.iter_mut().filter(|(key, _)| ["dtype", "torch_dtype"].contains(&key.as_str()));
            dtype_entries.for_each(|(_, dtype)| *dtype = json!("bfloat16"));
            if requires_bf16_experts {
                config.insert("halfbyte".into(), json!(Bf16ExpertsMarker::MERGED));
            }
        }
    }
    Ok(write_json(&output_directory.join(MODEL_CONFIG_FILE), &config)?)
}

fn write_shard_index(output_directory: &Path, plan: &ConversionPlan) -> Result<()> {
    let mut total_size = 0;
    let mut weight_map = BTreeMap::new();
    for shard in plan.shards.values() {
        for spec in shard.iter_tensors() {
            total_size += spec.byte_count();
            weight_map.insert(&spec.name, &shard.file_name);
        }
    }
    let index = json!({"metadata": {"total_size": total_size}, "weight_map": weight_map});
    Ok(write_json(&output_directory.join(SHARD_INDEX_FILE), &index)?)
}

/// Writes `hf_quant_config.json`, and returns the `quantization_config` for `config.json`.
fn write_modelopt_config(
    output_directory: &Path,
    plan: &ConversionPlan,
    recipe: Recipe,
    activation_recipe: Option<Recipe>,
) -> Result<Value> {
    // Loaders identify the layout by the producer's name.
    let producer = json!({"name": "modelopt"});
    let excluded = list_excluded_modules(plan);
    // With `NVFP4`, servers also quantize activations on GPUs that support it.
    let algorithm = if activation_recipe.is_some() { "NVFP4" } else { "W4A16_NVFP4" };
    let quantization = json!({
        "quant_algo": algorithm, "kv_cache_quant_algo": null, "group_size": BLOCK_SIZE, "exclude_modules": excluded,
    });
    let path = output_directory.join(QUANTIZATION_CONFIG_FILE);
    write_json(&path, &json!({"producer": producer, "quantization": quantization}))?;
    let format = json!({"dynamic": false, "num_bits": 4, "type": "float", "group_size": BLOCK_SIZE});
    let mut group = json!({"targets": ["Linear"], "weights": format});
    if activation_recipe.is_some() {
        group["input_activations"] = format;
    }
    Ok(json!({
        "quant_method": "modelopt", "quant_algo": algorithm, "group_size": BLOCK_SIZE, "producer": producer,
        "config_groups": {"group_0": group},
        "ignore": excluded, "halfbyte": QuantizationProvenance::new(recipe, activation_recipe),
    }))
}

fn copy_auxiliary_files(source_directory: &Path, output_directory: &Path, format: OutputFormat) -> Result<()> {
    let entries = fs::read_dir(source_directory).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    for entry in entries.map_err(|error| FileError::from_io(source_directory, error))? {
        let path = entry.path();
        if path.is_file() && is_copied(&entry.file_name().to_string_lossy(), format) {
            let mut source_file = File::open(&path).map_err(|error| FileError::from_io(&path, error))?;
            write_atomically(&output_directory.join(entry.file_name()), |temporary_path| {
                io::copy(&mut source_file, &mut File::create(temporary_path)?).map(drop)
            })?;
        }
    }
    Ok(())
}

/// Returns whether the source's file `file_name` is copied. Hidden files and those that describe its weights are not.
fn is_copied(file_name: &str, format: OutputFormat) -> bool {
    let describes_weights = [MODEL_CONFIG_FILE, "adapter_config.json", QUANTIZE_MANIFEST_FILE, MERGE_MANIFEST_FILE]
        .contains(&file_name)
        || file_name == QUANTIZATION_CONFIG_FILE && !matches!(format, OutputFormat::SameAsSource)
        || WEIGHT_FILE_SUFFIXES.iter().any(|suffix| file_name.ends_with(suffix));
    !file_name.starts_with('.') && !describes_weights
}

/// Returns patterns for the modules that are not NVFP4. Servers build every other module as NVFP4.
///
/// Each matrix is listed by name, and so is each container of experts. Servers also generate names for the modules that
/// they fuse, so the largest subtree without NVFP4 gets a pattern. That pattern ends in `.*`, because vLLM also matches
/// an entry as a substring, and `layers.1` would match layer 10.
fn list_excluded_modules(plan: &ConversionPlan) -> BTreeSet<String> {
    let nvfp4_tensors = plan.shards.values().flat_map(|shard| &shard.nvfp4_tensors);
    let nvfp4_ancestors: BTreeSet<&str> = nvfp4_tensors.flat_map(|spec| iter_ancestors(&spec.name)).collect();
    // A tied LM head has no tensor, so it is always listed.
    let mut excluded = BTreeSet::from(["lm_head".to_owned()]);
    let other_tensors =
        plan.shards.values().flat_map(|shard| shard.copied_tensors.iter().chain(&shard.updated_tensors));
    for TensorSpec { name, .. } in other_tensors.filter(|spec| spec.shape.len() >= 2) {
        let Some(subtree) = iter_ancestors(name).find(|path| !nvfp4_ancestors.contains(path)) else { continue };
        let container =
            iter_ancestors(name).find(|path| path.ends_with(".experts") && plan.excluded_containers.contains(*path));
        excluded.insert(container.unwrap_or(get_module_name(name)).to_owned());
        if subtree != get_module_name(name) {
            excluded.insert(format!("{subtree}.*"));
        }
    }
    excluded
}
