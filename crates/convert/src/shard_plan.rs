//! The tensors of one output file, and the source matrices from which its NVFP4 tensors are computed.

use std::ops::Range;

use checkpoint::tensor_names::{ExpertWeight, ExpertWeightKind, get_module_name, parse_layer_name};
use checkpoint::{Dtype, TensorReader, TensorSpec};
use nvfp4::BLOCK_SIZE;

use crate::error::{ExpertShapeError, Result, SourceError};

/// An output file, which contains the same weights as the source file of the same name.
#[derive(Default)]
pub(crate) struct ShardPlan {
    pub file_name: String,
    /// The tensors that are copied as stored, or dequantized to bf16.
    pub copied_tensors: Vec<TensorSpec>,
    /// The bf16 tensors that a merge or a trainer writes.
    pub updated_tensors: Vec<TensorSpec>,
    /// The codes and scales of NVFP4 modules.
    pub nvfp4_tensors: Vec<TensorSpec>,
    pub scale_groups: Vec<ScaleGroup>,
}

/// Matrices that are quantized with one global scale.
pub(crate) struct ScaleGroup {
    pub layer_name: String,
    pub matrices: Vec<GroupedMatrix>,
}

pub(crate) struct GroupedMatrix {
    pub source: MatrixSlice,
    /// The destination, or `None` if the matrix only contributes to the amax because another group writes it.
    pub destination: Option<Nvfp4Destination>,
}

pub(crate) struct Nvfp4Destination {
    pub module_name: String,
    /// The index of the matrix in the module's stack, or 0 if the module has one matrix.
    pub stack_index: usize,
}

/// A matrix within a tensor.
pub(crate) struct MatrixSlice {
    pub tensor_name: String,
    pub tensor_shape: Vec<usize>,
    /// The elements of the matrix, as offsets in the flattened tensor.
    pub elements: Range<usize>,
}

impl MatrixSlice {
    pub fn new(tensor_name: &str, tensor_shape: &[usize], first_row: usize, row_count: usize) -> Self {
        let column_count = tensor_shape[tensor_shape.len() - 1];
        Self {
            tensor_name: tensor_name.to_owned(),
            tensor_shape: tensor_shape.to_vec(),
            elements: first_row * column_count..(first_row + row_count) * column_count,
        }
    }

    pub fn column_count(&self) -> usize {
        self.tensor_shape[self.tensor_shape.len() - 1]
    }

    /// Reads `elements`, which are offsets in the flattened tensor.
    pub fn read_elements(&self, reader: &TensorReader, elements: Range<usize>) -> Result<Vec<f32>> {
        Ok(reader.read_elements(&self.tensor_name, &self.tensor_shape, elements)?)
    }
}

/// The shape of a tensor of equally sized matrices.
#[derive(Clone, Copy)]
struct StackShape {
    matrix_count: usize,
    row_count: usize,
    column_count: usize,
}

/// Returns whether the copied tensor `spec` is the bf16 form of an FP8 or NVFP4 weight.
pub(crate) fn is_dequantized(reader: &TensorReader, spec: &TensorSpec) -> bool {
    reader.get_info(&spec.name).is_none_or(|stored| stored.dtype != spec.dtype)
}

impl ShardPlan {
    pub fn iter_tensors(&self) -> impl Iterator<Item = &TensorSpec> {
        self.copied_tensors.iter().chain(&self.updated_tensors).chain(&self.nvfp4_tensors)
    }

    /// Returns the number of weights, excluding the scales of the modules that the conversion writes in NVFP4.
    pub fn weight_count(&self) -> usize {
        let unpacked_tensors = self.copied_tensors.iter().chain(&self.updated_tensors);
        let code_tensors = self.nvfp4_tensors.iter().filter(|spec| spec.dtype == Dtype::U8);
        unpacked_tensors.map(TensorSpec::element_count).sum::<usize>()
            + 2 * code_tensors.map(TensorSpec::element_count).sum::<usize>()
    }

    /// Adds the NVFP4 tensors and the scale groups of the expert weight `name`.
    pub fn add_expert_weight(&mut self, reader: &TensorReader, name: &str, expert: ExpertWeight) -> Result<()> {
        let shape = reader.get_shape(name).expect("name is the name of a stored tensor");
        let wrap_error = |source| {
            SourceError::ExpertShape { name: name.to_owned(), shape: shape.to_vec(), source }.with_path(reader.path())
        };
        let stack = validate_expert_shape(reader, shape, &expert.kind).map_err(wrap_error)?;
        let paired_name = match &expert.kind {
            ExpertWeightKind::Gate { up_name: paired_name } | ExpertWeightKind::Up { gate_name: paired_name } => {
                reader.get_shape(paired_name).map(|_| paired_name)
            }
            ExpertWeightKind::Unpaired => None,
            ExpertWeightKind::Fused { down_name, .. } => {
                let projections: &[&str] = if name == down_name { &["down_proj"] } else { &["gate_proj", "up_proj"] };
                self.add_fused_experts(name, expert.container, projections, stack);
                return Ok(());
            }
        };
        let module_name = get_module_name(name);
        self.add_nvfp4_module(module_name, shape);
        for stack_index in 0..stack.matrix_count {
            let create_matrix = |tensor_name: &str, destination| GroupedMatrix {
                source: MatrixSlice::new(tensor_name, shape, stack_index * stack.row_count, stack.row_count),
                destination,
            };
            let destination = Nvfp4Destination { module_name: module_name.to_owned(), stack_index };
            let mut matrices = vec![create_matrix(name, Some(destination))];
            matrices.extend(paired_name.map(|paired_name| create_matrix(paired_name, None)));
            let layer_name = parse_layer_name(expert.container).name.to_owned();
            self.scale_groups.push(ScaleGroup { layer_name, matrices });
        }
        Ok(())
    }

    /// Splits a fused tensor into one module per expert and projection, the only NVFP4 layout that servers read.
    fn add_fused_experts(&mut self, name: &str, container: &str, projections: &[&str], stack: StackShape) {
        let tensor_shape = [stack.matrix_count, stack.row_count, stack.column_count];
        let row_count = stack.row_count / projections.len();
        let parent = container.trim_end_matches(".experts");
        for expert_index in 0..stack.matrix_count {
            let add_projection = |(projection_index, projection)| {
                let module_name = format!("{parent}.experts.{expert_index}.{projection}");
                self.add_nvfp4_module(&module_name, &[row_count, stack.column_count]);
                let first_row = (expert_index * projections.len() + projection_index) * row_count;
                GroupedMatrix {
                    source: MatrixSlice::new(name, &tensor_shape, first_row, row_count),
                    destination: Some(Nvfp4Destination { module_name, stack_index: 0 }),
                }
            };
            let matrices = projections.iter().enumerate().map(add_projection).collect();
            self.scale_groups.push(ScaleGroup { layer_name: parse_layer_name(container).name.to_owned(), matrices });
        }
    }

    /// Adds the four tensors of a module in ModelOpt's layout. `shape` is that of the unquantized weight.
    pub fn add_nvfp4_module(&mut self, module_name: &str, shape: &[usize]) {
        let (stack_shape, &[row_count, column_count]) = shape.split_last_chunk().expect("a weight is a matrix");
        let create_spec = |suffix: &str, dtype, matrix_shape: &[usize]| TensorSpec {
            name: format!("{module_name}.{suffix}"),
            dtype,
            shape: [stack_shape, matrix_shape].concat(),
        };
        self.nvfp4_tensors.extend([
            create_spec("weight", Dtype::U8, &[row_count, column_count / 2]),
            create_spec("weight_scale", Dtype::F8_E4M3, &[row_count, column_count / BLOCK_SIZE]),
            create_spec("weight_scale_2", Dtype::F32, &[]),
            create_spec("input_scale", Dtype::F32, &[]),
        ]);
    }
}

/// Checks that an expert weight of `shape` can be quantized, and that it fits the tensor that `kind` pairs it with.
fn validate_expert_shape(
    reader: &TensorReader,
    shape: &[usize],
    kind: &ExpertWeightKind,
) -> Result<StackShape, ExpertShapeError> {
    let stack = match *shape {
        [row_count, column_count] => StackShape { matrix_count: 1, row_count, column_count },
        [matrix_count, row_count, column_count] => StackShape { matrix_count, row_count, column_count },
        _ => return Err(ExpertShapeError::NotAMatrix),
    };
    if !stack.column_count.is_multiple_of(BLOCK_SIZE) || shape.contains(&0) {
        return Err(ExpertShapeError::PartialBlock);
    }
    match kind {
        ExpertWeightKind::Gate { up_name } if reader.get_shape(up_name).is_none() => {
            Err(ExpertShapeError::MissingUpProjection { up_name: up_name.clone() })
        }
        ExpertWeightKind::Gate { up_name: paired_name } | ExpertWeightKind::Up { gate_name: paired_name }
            if reader.get_shape(paired_name).is_some_and(|paired_shape| paired_shape != shape) =>
        {
            Err(ExpertShapeError::PairMismatch { paired_name: paired_name.clone() })
        }
        ExpertWeightKind::Fused { gate_up_name, down_name } => {
            match (reader.get_shape(gate_up_name), reader.get_shape(down_name)) {
                (Some(&[_, gate_up_size, input_size]), Some(&[_, output_size, intermediate_size]))
                    if gate_up_size == 2 * intermediate_size && input_size == output_size =>
                {
                    Ok(stack)
                }
                _ => Err(ExpertShapeError::UnsupportedFusedLayout),
            }
        }
        _ => Ok(stack),
    }
}
