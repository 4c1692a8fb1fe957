//! The source and the destination of each matrix of the linear layers that a merge rewrites.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use checkpoint::peft::LinearSpec;
use checkpoint::tensor_names::{get_required_fused_name, list_fused_tensor_names};
use checkpoint::{Dtype, ExcludedExperts, Nvfp4TensorNames, QuantizationExclusions, StoredTensor, TensorSpec};
use nvfp4::Recipe;

use crate::error::Result;
use crate::model_files::OutputFormat;
use crate::plan::ConversionPlan;
use crate::shard_plan::MatrixSlice;
use crate::source::SourceModel;

/// A linear layer that is rewritten, because it has an update or changes its format.
pub(super) struct LayerPlan {
    pub spec: LinearSpec,
    /// Whether the layer has experts to which no quantization exclusion applies.
    pub is_quantizable: bool,
    /// The matrices, indexed by group and then by module.
    pub groups: Vec<Vec<MatrixPlan>>,
}

pub(super) struct MatrixPlan {
    pub source: MatrixSlice,
    pub shard_name: String,
    pub destination: MatrixDestination,
}

pub(super) enum MatrixDestination {
    /// A range of a bf16 tensor.
    Bf16 { tensor_name: String, element_offset: usize },
    /// A new module in ModelOpt's layout.
    Quantized { module_name: String },
    /// The NVFP4 tensors from which the matrix was read. The global scales of a stack are copied, not written.
    SameAsSource { names: Nvfp4TensorNames, writes_global_scale: bool },
}

impl LayerPlan {
    pub fn writes_to_shard(&self, shard_name: &str) -> bool {
        self.groups.iter().flatten().any(|matrix| matrix.shard_name == shard_name)
    }
}

/// Builds the [`ConversionPlan`] of a merge, one linear layer after another.
pub(super) struct MergePlanner<'a> {
    source: &'a SourceModel,
    exclusions: &'a QuantizationExclusions,
    excluded_experts: ExcludedExperts,
    /// The recipe with which the experts were quantized on loading in training.
    training_recipe: Option<Recipe>,
    output_format: OutputFormat,
    /// The file of each weight of the source.
    source_files: BTreeMap<String, &'a Path>,
    plan: ConversionPlan,
    /// The tensors of the source that a [`LayerPlan`] rewrites.
    rewritten_tensors: BTreeSet<String>,
    /// The output shard of each bf16 tensor that has been added so far.
    bf16_shard_names: BTreeMap<String, String>,
}

impl<'a> MergePlanner<'a> {
    pub fn new(
        source: &'a SourceModel,
        exclusions: &'a QuantizationExclusions,
        training_recipe: Option<Recipe>,
        output_format: OutputFormat,
    ) -> Self {
        let tensors = source.tensors.iter_dequantized_tensors();
        let source_files: BTreeMap<_, _> = tensors.map(|tensor| (tensor.spec.name, tensor.file)).collect();
        let tensor_names = Vec::from_iter(source_files.keys().map(String::as_str));
        Self {
            source,
            exclusions,
            excluded_experts: ExcludedExperts::resolve(&tensor_names, source.layer_count, exclusions),
            training_recipe,
            output_format,
            source_files,
            plan: ConversionPlan::default(),
            rewritten_tensors: BTreeSet::new(),
            bf16_shard_names: BTreeMap::new(),
        }
    }

    /// Validates the tensors of the layer `spec`, and plans it if it `is_adapted` or changes its format.
    pub fn add_layer(&mut self, spec: &LinearSpec, is_adapted: bool) -> Result<Option<LayerPlan>> {
        let sources = (0..spec.group_count()).map(|group_index| self.find_source_matrices(spec, group_index));
        let sources = sources.collect::<Result<Vec<_>>>()?;
        let is_quantizable = self.excluded_experts.is_quantized(&sources[0][0].tensor_name);
        let changes_format = match self.output_format {
            OutputFormat::Bf16 { .. } => {
                is_quantizable && self.training_recipe.is_some()
                    || sources.iter().flatten().any(|matrix| self.source.tensors.is_nvfp4(&matrix.tensor_name))
            }
            OutputFormat::Quantized { .. } => is_quantizable,
            OutputFormat::SameAsSource => false,
        };
        if !is_adapted && !changes_format {
            return Ok(None);
        }
        let mut groups = vec![];
        for (group_index, matrices) in sources.into_iter().enumerate() {
            let add_module =
                |(module_index, source)| self.add_matrix(spec, is_quantizable, group_index, module_index, source);
            groups.push(matrices.into_iter().enumerate().map(add_module).collect());
        }
        Ok(Some(LayerPlan { spec: spec.clone(), is_quantizable, groups }))
    }

    /// Returns the matrix of each module of a group: a whole tensor, or a slice of a tensor with all experts.
    fn find_source_matrices(&self, spec: &LinearSpec, group_index: usize) -> Result<Vec<MatrixSlice>> {
        let fused_names = list_fused_tensor_names(&spec.parent, !spec.reads_residual);
        let fused_name =
            fused_names.iter().find(|name| spec.expert_count.is_some() && self.source_files.contains_key(*name));
        let find_matrix = |module_index: usize| {
            let matrix = match fused_name {
                Some(name) => slice_fused_tensor(name, spec, group_index, module_index),
                None => {
                    let tensor_name = spec.get_module_name(group_index, module_index) + ".weight";
                    let row_count = spec.modules[module_index].output_size;
                    MatrixSlice::new(&tensor_name, &[row_count, spec.input_size], 0, row_count)
                }
            };
            // An empty read validates that the tensor exists, with this shape and a supported dtype.
            matrix.read_elements(&self.source.tensors, 0..0).map(|_| matrix)
        };
        (0..spec.modules.len()).map(find_matrix).collect()
    }

    fn add_matrix(
        &mut self,
        spec: &LinearSpec,
        is_quantizable: bool,
        group_index: usize,
        module_index: usize,
        source: MatrixSlice,
    ) -> MatrixPlan {
        let reader = &self.source.tensors;
        let is_first_slice = self.rewritten_tensors.insert(source.tensor_name.clone());
        let shard = self.plan.get_shard_mut(self.source_files[&source.tensor_name]);
        let mut shard_name = shard.file_name.clone();
        let destination = match (self.output_format, reader.get_nvfp4_tensor_names(&source.tensor_name)) {
            (OutputFormat::Quantized { .. }, _) if is_quantizable => {
                let module_name = spec.get_module_name(group_index, module_index);
                shard.add_nvfp4_module(&module_name, &[spec.modules[module_index].output_size, spec.input_size]);
                MatrixDestination::Quantized { module_name }
            }
            (OutputFormat::SameAsSource, Some(names)) => {
                let writes_global_scale = source.tensor_shape.len() == 2;
                let mut add_tensor = |name: &String, dtype| {
                    let shape = reader.get_shape(name).expect("find_source_matrices validated the tensor").to_vec();
                    shard.nvfp4_tensors.push(TensorSpec { name: name.clone(), dtype, shape });
                    self.rewritten_tensors.insert(name.clone());
                };
                if is_first_slice {
                    add_tensor(&names.codes, Dtype::U8);
                    add_tensor(&names.block_scales, Dtype::F8_E4M3);
                    if writes_global_scale {
                        add_tensor(&names.global_scale, Dtype::F32);
                    }
                }
                MatrixDestination::SameAsSource { names, writes_global_scale }
            }
            (output_format, _) => {
                let fused_name = get_required_fused_name(&spec.parent, !spec.reads_residual)
                    .filter(|_| spec.expert_count.is_some() && matches!(output_format, OutputFormat::Bf16 { .. }));
                let fused_slice = fused_name.map(|name| slice_fused_tensor(&name, spec, group_index, module_index));
                let MatrixSlice { tensor_name, tensor_shape, elements } = fused_slice.as_ref().unwrap_or(&source);
                // Experts from several source shards may form one output tensor, which goes into the first of them.
                let tensor_shard_name = self.bf16_shard_names.entry(tensor_name.clone()).or_insert_with(|| {
                    let shape = tensor_shape.clone();
                    shard.updated_tensors.push(TensorSpec { name: tensor_name.clone(), dtype: Dtype::BF16, shape });
                    shard.file_name.clone()
                });
                shard_name.clone_from(tensor_shard_name);
                MatrixDestination::Bf16 { tensor_name: tensor_name.clone(), element_offset: elements.start }
            }
        };
        MatrixPlan { source, shard_name, destination }
    }

    /// Adds the tensors that no layer rewrites, and returns the finished plan.
    pub fn add_remaining_tensors(self) -> Result<ConversionPlan> {
        let Self { source, exclusions, output_format, mut plan, rewritten_tensors, .. } = self;
        let is_remaining = |name: &str| !rewritten_tensors.contains(name);
        let tensors: Vec<_> = match output_format {
            // The exclusions determine the format of experts without a `LinearSpec`, such as those of a draft layer.
            OutputFormat::Quantized { .. } => {
                plan.add_quantized_model(source, exclusions, is_remaining)?;
                return Ok(plan);
            }
            OutputFormat::Bf16 { .. } => source.tensors.iter_dequantized_tensors().collect(),
            OutputFormat::SameAsSource => source.tensors.iter_stored_tensors().collect(),
        };
        for StoredTensor { spec, file } in tensors.into_iter().filter(|tensor| is_remaining(&tensor.spec.name)) {
            plan.add_copy(&source.tensors, spec, file)?;
        }
        Ok(plan)
    }
}

/// Returns the matrix of one module of one expert within a tensor that contains the whole layer `spec`.
fn slice_fused_tensor(tensor_name: &str, spec: &LinearSpec, group_index: usize, module_index: usize) -> MatrixSlice {
    let rows = spec.get_module_rows(module_index);
    let tensor_shape = [spec.group_count(), spec.output_size(), spec.input_size];
    MatrixSlice::new(tensor_name, &tensor_shape, group_index * spec.output_size() + rows.start, rows.len())
}
