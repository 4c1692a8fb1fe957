//! Weight sources that determine formats but have no values, for measuring memory.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use checkpoint::QuantizationCoverage;
use nvfp4::Recipe;
use ops::{Device, Matrix};

use super::source::{MatrixEncoding, MatrixRequest, WeightSource};
use super::weight_spec::WeightSpec;
use crate::error::Result;

/// Zero weights in the formats that loading a checkpoint would give, without access to its tensors.
#[derive(Clone, Debug, Default)]
pub struct ShapeOnlyWeights {
    coverage: Option<QuantizationCoverage>,
    /// Whether `coverage` includes all modules of a matrix, by its first module name. The planner loads one model many
    /// times, and a large one has over 50,000 modules to match.
    is_covered_cache: Arc<Mutex<HashMap<String, bool>>>,
}

impl ShapeOnlyWeights {
    /// Describes an NVFP4 checkpoint with `coverage`, or an unquantized checkpoint.
    pub fn new(coverage: Option<QuantizationCoverage>) -> Self {
        Self { coverage, is_covered_cache: Arc::default() }
    }

    fn is_covered(&self, coverage: &QuantizationCoverage, spec: &WeightSpec) -> bool {
        let mut cache = self.is_covered_cache.lock().expect("matching module names does not panic");
        *cache
            .entry(spec.tensor.first_slice().module_name.clone())
            .or_insert_with(|| spec.tensor.iter_slices().all(|slice| coverage.is_quantized(&slice.module_name)))
    }
}

impl<D: Device> WeightSource<D> for ShapeOnlyWeights {
    fn load_matrix(&self, device: &D, request: &MatrixRequest) -> Result<Matrix<D>> {
        Ok(device.allocate_matrix(request.shape, request.format())?)
    }

    fn select_encoding(&self, spec: &WeightSpec, recipe: Option<Recipe>) -> Result<MatrixEncoding> {
        Ok(match &self.coverage {
            None => MatrixEncoding::from_recipe(recipe),
            Some(coverage) if spec.role.supports_nvfp4() && self.is_covered(coverage, spec) => {
                let part_count = if spec.supports_scale_per_slice() { spec.tensor.first_group().len() } else { 1 };
                MatrixEncoding::StoredNvfp4 { part_count }
            }
            Some(_) => MatrixEncoding::Bf16,
        })
    }
}

/// Zero weights in the formats that a model was loaded with.
#[derive(Default)]
pub(crate) struct RecordedWeights {
    /// The encoding of each matrix, by its first module name.
    encodings: HashMap<String, MatrixEncoding>,
}

impl RecordedWeights {
    pub fn record_encoding(&mut self, spec: &WeightSpec, encoding: MatrixEncoding) {
        self.encodings.insert(spec.tensor.first_slice().module_name.clone(), encoding);
    }
}

impl<D: Device> WeightSource<D> for RecordedWeights {
    fn load_matrix(&self, device: &D, request: &MatrixRequest) -> Result<Matrix<D>> {
        Ok(device.allocate_matrix(request.shape, request.format())?)
    }

    fn select_encoding(&self, spec: &WeightSpec, _recipe: Option<Recipe>) -> Result<MatrixEncoding> {
        Ok(self.encodings[&spec.tensor.first_slice().module_name])
    }

    /// Answers for the LM head, which the loader looks up to decide whether the embedding is tied.
    fn contains_tensor(&self, tensor_name: &str) -> bool {
        self.encodings.contains_key(tensor_name.trim_end_matches(".weight"))
    }
}
