//! Converting an adapter into the layout that another tool requires, without changing its update.

use std::path::Path;
use std::{fs, io};

use common::{FileError, rename_durably};

use super::layout::{AdapterLayout, CONFIG_FILE, METADATA_FILE};
use super::linear_spec::LinearSpec;
use super::metadata::read_adapter_metadata;
use super::reader::AdapterReader;
use super::weights::{LoraRankConfig, LoraWeights};
use super::writer::write_adapter;
use crate::error::{AdapterError, Result};
use crate::repository::ModelRepository;
use crate::tokenizer_files::TokenizerFiles;

/// The name of the temporary directory is fixed, so that the next export reuses what a killed one left behind.
const TEMPORARY_NAME: &str = "halfbyte-draft";

/// Writes the adapter in `source` to the new or empty directory `destination`, for a model with the layers `specs`.
/// `base_model` replaces the name that the adapter records.
///
/// [`AdapterLayout::Peft`] always fuses the experts. [`AdapterLayout::PerExpert`] gives all modules one rank and one
/// scale, because SGLang ignores the patterns, and gives every expert all three projections, which vLLM requires.
pub fn export_adapter(
    source: &Path,
    destination: &Path,
    base_model: Option<&ModelRepository>,
    specs: &[LinearSpec],
    layout: AdapterLayout,
) -> Result<()> {
    let is_other_entry =
        |entry: io::Result<fs::DirEntry>| !entry.is_ok_and(|entry| entry.file_name() == TEMPORARY_NAME);
    if destination.read_dir().map_or(destination.exists(), |mut entries| entries.any(is_other_entry)) {
        return Err(AdapterError::DestinationExists.with_path(destination));
    }
    let layers = read_and_convert_layers(source, specs, layout)?;
    let source_metadata = read_adapter_metadata(source)?;
    let mut metadata = source_metadata.clone().unwrap_or_default();
    if let Some(repository) = base_model {
        metadata.set_base_model(repository);
    }
    let read_overrides = |repository| {
        TokenizerFiles { repository, adapter_directory: Some(source), chat_template: None }.read_overrides()
    };
    let tokenizer_overrides = base_model.map(read_overrides).transpose()?.unwrap_or_default();
    // An existing empty directory may be a mount point or the working directory, so it is filled instead of replaced,
    // and the temporary directory must be inside it. That rules out `common::replace_directory`.
    let destination_exists = destination.exists();
    let temporary_path = match destination_exists {
        true => destination.join(TEMPORARY_NAME),
        false => destination.with_added_extension(TEMPORARY_NAME),
    };
    let temporary_directory = fs::create_dir_all(&temporary_path)
        .and_then(|()| fs::File::open(&temporary_path))
        .map_err(|error| FileError::from_io(destination, error))?;
    if matches!(temporary_directory.try_lock(), Err(fs::TryLockError::WouldBlock)) {
        return Err(AdapterError::DestinationExists.with_path(destination));
    }
    let move_to_destination = || {
        // The quantization with which another tool trained its adapter remains unknown.
        if source_metadata.is_none() {
            fs::remove_file(temporary_path.join(METADATA_FILE))?;
        }
        match destination_exists {
            true => move_adapter_files(&temporary_path, destination),
            false => rename_durably(&temporary_path, destination),
        }
    };
    write_adapter(&temporary_path, &metadata, layers, layout)
        .and_then(|()| Ok(tokenizer_overrides.write_files(&temporary_path)?))
        .and_then(|()| Ok(move_to_destination().map_err(|error| FileError::from_io(destination, error))?))
        .inspect_err(|_| _ = fs::remove_dir_all(&temporary_path))
}

fn read_and_convert_layers(
    source: &Path,
    specs: &[LinearSpec],
    layout: AdapterLayout,
) -> Result<Vec<(LinearSpec, LoraWeights)>> {
    let reader = AdapterReader::open(source, specs)?;
    let layer_weights = specs.iter().map(|spec| reader.read_weights(spec)).collect::<Result<Vec<_>>>()?;
    reader.validate_all_tensors_read()?;
    let rank_configs = layer_weights.iter().flatten().flat_map(|weights| &weights.rank_configs);
    let max_config = *rank_configs.max_by_key(|config| config.rank).expect("the reader rejects an empty adapter");
    let adapts_experts =
        specs.iter().zip(&layer_weights).any(|(spec, weights)| spec.expert_count.is_some() && weights.is_some());

    let convert_layer = |(spec, weights): (&LinearSpec, Option<LoraWeights>)| {
        let is_routed = spec.expert_count.is_some();
        let weights = match (layout, weights) {
            (AdapterLayout::PerExpert, Some(weights)) => {
                let pad_rank =
                    |&config: &LoraRankConfig| if config.rank > 0 || is_routed { max_config } else { config };
                let padded_configs = weights.rank_configs.iter().map(pad_rank).collect();
                remap_ranks(spec, &weights, padded_configs, max_config.scale())
            }
            (AdapterLayout::PerExpert, None) if is_routed && adapts_experts => {
                LoraWeights::zeros(spec, vec![max_config], false)
            }
            (AdapterLayout::Peft, Some(weights)) if is_routed && weights.rank_configs.len() > 1 => {
                let rank = weights.total_rank();
                let fused_config = LoraRankConfig { rank, alpha: rank as f64 * max_config.scale() };
                remap_ranks(spec, &weights, vec![fused_config], max_config.scale())
            }
            (_, weights) => weights?,
        };
        Some((spec.clone(), weights))
    };
    Ok(specs.iter().zip(layer_weights).filter_map(convert_layer).collect())
}

/// Moves the config last, because no tool recognizes a directory without it as an adapter.
fn move_adapter_files(source: &Path, destination: &Path) -> io::Result<()> {
    let mut names = fs::read_dir(source)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    names.sort_by_key(|name| name == CONFIG_FILE);
    for name in names {
        rename_durably(&source.join(&name), &destination.join(&name))?;
    }
    fs::remove_dir(source)
}

/// Returns weights with the same update as `source` and with `rank_configs`, all of which must have `scale`.
///
/// The ranks of each source config move to the start of the corresponding new config. If there is only one new config,
/// they keep their offsets.
fn remap_ranks(spec: &LinearSpec, source: &LoraWeights, rank_configs: Vec<LoraRankConfig>, scale: f64) -> LoraWeights {
    let mut output = LoraWeights::zeros(spec, rank_configs, source.shared_outer);
    let source_rank = source.total_rank();
    let output_rank = output.total_rank();
    let input_size = spec.input_size;
    for (index, config) in source.rank_configs.iter().enumerate().filter(|(_, config)| config.rank > 0) {
        let source_offset = source.get_module_rank_offset(index);
        let output_offset =
            if output.rank_configs.len() == 1 { source_offset } else { output.get_module_rank_offset(index) };
        let a_size = config.rank * input_size;
        let source_groups = source.lora_a.chunks(source_rank * input_size);
        for (output_group, source_group) in output.lora_a.chunks_mut(output_rank * input_size).zip(source_groups) {
            let source_rows = &source_group[source_offset * input_size..][..a_size];
            output_group[output_offset * input_size..][..a_size].copy_from_slice(source_rows);
        }
        let scale_ratio = config.scale() / scale;
        for (output_row, source_row) in output.lora_b.chunks_mut(output_rank).zip(source.lora_b.chunks(source_rank)) {
            let source_values = &source_row[source_offset..][..config.rank];
            for (output_value, &value) in output_row[output_offset..].iter_mut().zip(source_values) {
                *output_value = (f64::from(value) * scale_ratio) as f32;
            }
        }
    }
    output
}
