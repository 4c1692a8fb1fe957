//! The driver's side of saving and loading. Tensors are gathered one at a time and stored unsharded, so that any
//! parallel configuration can load them.

use std::collections::BTreeMap;
use std::path::Path;

use checkpoint::peft::{AdapterLayout, LoraWeights, write_adapter};
use checkpoint::{Dtype, TensorSpec, TensorWriter};
use common::{read_versioned_json, write_versioned_json};
use convert::{Nvfp4Module, TrainedTensor, write_trained_model};
use distributed::ShardedTensorSpec;
use model::{AdapterMode, AdapterSource, ParameterPart};
use ops::{Device, HostMatrix};

use crate::adapter_id::AdapterId;
use crate::command::{WorkerCommand, WorkerReply};
use crate::error::{Error, Result};
use crate::executor::Executor;
use crate::training::checkpoint_files::{
    ALL_PARTS, MODEL_DIRECTORY, MOMENT_PARTS, OptimizerProgress, STATE_FILE, get_checkpoint_adapter_path, get_part_path,
};

fn gather_parameter<D: Device>(
    executor: &mut Executor<D>,
    id: AdapterId,
    index: usize,
    part: ParameterPart,
) -> Result<Vec<f32>> {
    match executor.broadcast_command(WorkerCommand::GatherParameter { id, index, part })?.swap_remove(0) {
        WorkerReply::Values(values) => Ok(values),
        _ => unreachable!("the reply to GatherParameter is Values"),
    }
}

/// Writes the adapter `id` as a PEFT directory that also records the base model and its quantization.
pub fn save_adapter<D: Device>(
    executor: &mut Executor<D>,
    id: AdapterId,
    directory: &Path,
    layout: AdapterLayout,
) -> Result<()> {
    let lora = &executor.worker.adapters.get(id)?.lora;
    if lora.is_empty() || lora.mode() != AdapterMode::Training {
        return Err(Error::NoMasterWeights);
    }
    let specs = lora.get_specs();
    let first_index = executor.worker.model.get_parameters_mut().1.len();
    let mut modules = Vec::new();
    for (index, spec) in (first_index..).step_by(2).zip(specs) {
        let lora_a = gather_parameter(executor, id, index, ParameterPart::Values)?;
        let lora_b = gather_parameter(executor, id, index + 1, ParameterPart::Values)?;
        let weights = LoraWeights { rank_configs: spec.rank_configs, shared_outer: spec.shared_outer, lora_a, lora_b };
        modules.push((spec.linear, weights));
    }
    Ok(write_adapter(directory, executor.model().metadata(), modules, layout)?)
}

/// Writes the weights of a model in full-weight training, as forward passes read them, as a directory that servers load.
pub fn save_model<D: Device>(executor: &mut Executor<D>, directory: &Path) -> Result<()> {
    if !executor.model().is_trainable() {
        return Err(Error::NotTrainable);
    }
    let metadata = executor.model().metadata().clone();
    let weights = executor.model().get_weight_infos();
    let slices: Vec<_> =
        weights.iter().flat_map(|weight| weight.spec.iter_slices().map(|slice| (slice, weight.is_nvfp4))).collect();
    let tensors = slices.iter().map(|(slice, is_nvfp4)| TrainedTensor {
        name: &slice.tensor_name,
        nvfp4_module: is_nvfp4.then(|| Nvfp4Module {
            name: &slice.module_name,
            row_count: slice.rows.len(),
            column_count: slice.column_count(),
        }),
    });
    write_trained_model(&metadata, directory, &tensors.collect::<Vec<_>>(), |writer| {
        for (index, weight) in weights.iter().enumerate() {
            let gather_values = || gather_parameter(executor, AdapterId::BASE, index, ParameterPart::Values);
            let gathered_values = weight.is_sharded.then(gather_values).transpose()?;
            for group in 0..weight.spec.group_count() {
                let slices = weight.spec.get_group_slices(group);
                match executor.model().read_weight_group(index, group, gathered_values.as_deref())? {
                    HostMatrix::Nvfp4(parts) => {
                        slices
                            .iter()
                            .zip(parts)
                            .try_for_each(|(slice, part)| writer.write_nvfp4(&slice.module_name, &part))?;
                    }
                    HostMatrix::Bf16(values) => {
                        let mut remaining = &values[..];
                        for slice in slices {
                            let elements = slice.element_range();
                            let values = remaining.split_off(..elements.len()).expect("the group holds its slices");
                            writer.write_bf16(&slice.tensor_name, elements.start, values)?;
                        }
                    }
                }
            }
        }
        Ok(())
    })
}

/// Writes `part` of every parameter that trains with the adapter `id`, under its global name and shape.
fn save_part<D: Device>(executor: &mut Executor<D>, id: AdapterId, part: ParameterPart, path: &Path) -> Result<()> {
    let parameters = executor.worker.get_parameters_mut(id)?.1;
    let specs: Vec<_> = parameters.iter().map(|parameter| parameter.spec().clone()).collect();
    let slices = specs.iter().flat_map(ShardedTensorSpec::iter_slices);
    let shapes: BTreeMap<_, _> = slices.map(|slice| (slice.tensor_name, slice.tensor_shape)).collect();
    let tensors = shapes.into_iter().map(|(name, shape)| TensorSpec { name, dtype: Dtype::F32, shape }).collect();
    TensorWriter::write_file(path, tensors, |writer| {
        for (index, spec) in specs.iter().enumerate() {
            let values = gather_parameter(executor, id, index, part)?;
            let mut remaining = &values[..];
            for slice in spec.iter_slices() {
                let elements = slice.element_range();
                let values = remaining.split_off(..elements.len()).expect("the parameter holds its slices");
                writer.write_bytes(
                    &slice.tensor_name,
                    elements.start * size_of::<f32>(),
                    bytemuck::cast_slice(values),
                )?;
            }
        }
        Ok(())
    })
}

/// Returns whether the checkpoint of `id` holds the model's weights instead of an adapter.
fn is_full_weight<D: Device>(executor: &Executor<D>, id: AdapterId) -> Result<bool> {
    match executor.model().is_trainable() {
        true if !executor.worker.adapters.get(id)?.lora.is_empty() => Err(Error::AdapterWithFullWeights),
        is_trainable => Ok(is_trainable),
    }
}

/// Writes all that is needed to resume training `id`, whose optimizer state must be allocated.
pub fn save_checkpoint<D: Device>(
    executor: &mut Executor<D>,
    id: AdapterId,
    directory: &Path,
    tokenizer_overrides: &checkpoint::TokenizerOverrides,
) -> Result<()> {
    let parts = if is_full_weight(executor, id)? {
        save_model(executor, &directory.join(MODEL_DIRECTORY))?;
        tokenizer_overrides.write_files(&directory.join(MODEL_DIRECTORY))?;
        ALL_PARTS
    } else {
        save_adapter(executor, id, &get_checkpoint_adapter_path(directory), AdapterLayout::Compact)?;
        tokenizer_overrides.write_files(&get_checkpoint_adapter_path(directory))?;
        MOMENT_PARTS
    };
    parts.iter().try_for_each(|&part| save_part(executor, id, part, &get_part_path(directory, part)))?;
    let step_count = executor.worker.adapters.get(id)?.optimizer_step_count;
    Ok(write_versioned_json(&directory.join(STATE_FILE), &OptimizerProgress { step_count })?)
}

/// Restores what [`save_checkpoint`] wrote. An adapter is first loaded as `staging_id`, which is free again afterwards.
pub fn load_checkpoint<D: Device>(
    executor: &mut Executor<D>,
    id: AdapterId,
    staging_id: AdapterId,
    directory: &Path,
) -> Result<()> {
    let OptimizerProgress { step_count } = read_versioned_json(&directory.join(STATE_FILE))?;
    let adapter_path = get_checkpoint_adapter_path(directory);
    let has_master_weights = get_part_path(directory, ParameterPart::Values).exists();
    let restore_parts = |executor: &mut Executor<D>, id, parts: &[ParameterPart]| {
        parts.iter().try_for_each(|&part| {
            let path = get_part_path(directory, part);
            executor.broadcast_command(WorkerCommand::RestoreParameters { id, path, part }).map(drop)
        })
    };
    match (is_full_weight(executor, id)?, has_master_weights, adapter_path.exists()) {
        (true, false, true) => return Err(Error::UnexpectedAdapterCheckpoint(directory.to_owned())),
        (false, true, false) => return Err(Error::UnexpectedFullWeightCheckpoint(directory.to_owned())),
        (false, ..) if id == AdapterId::BASE => return Err(Error::NotTrainable),
        (true, ..) => {
            // A second copy of the weights would not fit, so every file is read once to validate it, and then again.
            for &part in ALL_PARTS {
                executor.broadcast_command(WorkerCommand::ValidateParameters {
                    id,
                    path: get_part_path(directory, part),
                })?;
            }
            restore_parts(executor, id, ALL_PARTS)?;
            executor.broadcast_command(WorkerCommand::ZeroGradients(id))?;
        }
        (false, ..) => {
            let source = AdapterSource::Directory(adapter_path);
            let add_adapter = WorkerCommand::AddAdapter { id: staging_id, source, mode: AdapterMode::Training };
            let result =
                executor.broadcast_command(add_adapter).and_then(|_| restore_parts(executor, staging_id, MOMENT_PARTS));
            let cleanup = executor.broadcast_command(match result {
                Ok(()) => WorkerCommand::ReplaceAdapter { id, replacement: staging_id },
                Err(_) => WorkerCommand::RemoveAdapter(staging_id),
            });
            result.and(cleanup)?;
        }
    }
    executor.worker.adapters.get_mut(id)?.optimizer_step_count = step_count;
    Ok(())
}
