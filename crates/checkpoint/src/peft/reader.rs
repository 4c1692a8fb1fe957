//! Reading [`LoraWeights`] from any of PEFT's layouts.

use std::path::{Path, PathBuf};

use super::config::PeftConfig;
use super::layout::{
    CONFIG_FILE, LoraMatrix, TENSOR_FILE, get_tensor_name, get_wrapper_name, list_stacked_names, transpose_matrix,
};
use super::linear_spec::LinearSpec;
use super::metadata::MetadataFile;
use super::weights::{LoraRankConfig, LoraWeights};
use crate::error::{AdapterError, Error, Result};
use crate::reader::TensorReader;

/// Checks that `directory` contains an adapter. If it is a run directory, the error names the adapter inside it.
pub fn validate_adapter_directory(directory: &Path) -> Result<()> {
    if directory.join(CONFIG_FILE).exists() {
        return Ok(());
    }
    let nested_adapter = Some(directory.join("adapter")).filter(|path| path.join(CONFIG_FILE).exists());
    Err(AdapterError::NotAnAdapter { nested_adapter }.with_path(directory))
}

/// Reads an adapter directory, one linear layer per call.
pub struct AdapterReader {
    config: PeftConfig,
    tensors: TensorReader,
    shared_outer: bool,
    directory: PathBuf,
}

/// The LoRA weights of one module, concatenated over all experts. The rank is 0 if the module has none.
struct StackedModule {
    rank_config: LoraRankConfig,
    lora_a: Vec<f32>,
    lora_b: Vec<f32>,
}

impl AdapterReader {
    /// Opens `directory`, and checks that each of the adapter's targets matches one of `specs`.
    pub fn open(directory: &Path, specs: &[LinearSpec]) -> Result<Self> {
        let config_path = directory.join(CONFIG_FILE);
        let config = PeftConfig::read(&config_path)?;
        let is_unmatched = |target: &&str| !specs.iter().any(|spec| matches_target(spec, target));
        if let Some(target) = config.iter_targets().find(is_unmatched) {
            return Err(AdapterError::UnmatchedTarget { target: target.to_owned() }.with_path(&config_path));
        }
        let shared_outer = MetadataFile::read(directory)?.is_some_and(|file| file.shared_outer);
        let tensors = TensorReader::open(&directory.join(TENSOR_FILE))?;
        Ok(Self { config, tensors, shared_outer, directory: directory.to_owned() })
    }

    /// Returns the paths of the files that determine the update.
    pub fn input_files(&self) -> [PathBuf; 2] {
        [CONFIG_FILE, TENSOR_FILE].map(|name| self.directory.join(name))
    }

    /// Reads the LoRA weights of the layer `spec`. Returns `None` if the adapter does not target it.
    pub fn read_weights(&self, spec: &LinearSpec) -> Result<Option<LoraWeights>> {
        let weights = match self.find_wrapper_name(spec) {
            Some(wrapper_name) => Some(self.read_fused_weights(spec, &wrapper_name)?),
            None => self.read_unfused_weights(spec)?,
        };
        if weights.is_none() && self.config.targets_all_layers() && self.is_targeted(spec) {
            return Err(self.wrap_error(AdapterError::MissingWeights { module: spec.qualified_name() }));
        }
        weights.map(|weights| self.deduplicate_outer_matrix(spec, weights)).transpose()
    }

    /// Checks that the adapter has tensors, and that [`Self::read_weights`] has read all of them.
    pub fn validate_all_tensors_read(&self) -> Result<()> {
        if let Some(name) = self.tensors.iter_unread_names().next() {
            return Err(self.wrap_error(AdapterError::UnusedTensor { name: name.to_owned() }));
        }
        if self.tensors.iter_stored_tensors().next().is_none() {
            return Err(AdapterError::Empty.with_path(&self.directory));
        }
        Ok(())
    }

    /// Reduces the outer matrix of `weights`, which has a copy per expert, to one copy if the experts share it.
    fn deduplicate_outer_matrix(&self, spec: &LinearSpec, mut weights: LoraWeights) -> Result<LoraWeights> {
        let outer = if spec.reads_residual { LoraMatrix::A } else { LoraMatrix::B };
        let is_stored_once = |module_index: usize| {
            self.find_stacked_name(spec, module_index).is_some_and(|name| self.has_one_group(&name, outer))
        };
        let mut adapted_modules =
            (0..spec.modules.len()).filter(|&index| weights.get_module_rank_config(index).rank > 0);
        if spec.group_count() > 1 && (self.shared_outer || adapted_modules.all(is_stored_once)) {
            let values = weights.get_outer_matrix_mut(spec);
            let matrix_size = values.len() / spec.group_count();
            if values.chunks(matrix_size).any(|copy| copy != &values[..matrix_size]) {
                return Err(self.wrap_error(AdapterError::SharedMatrixMismatch { module: spec.qualified_name() }));
            }
            values.truncate(matrix_size);
            weights.shared_outer = true;
        }
        Ok(weights)
    }

    /// Returns the name under which the experts of `spec` are stored in the fused layout, if they are.
    fn find_wrapper_name(&self, spec: &LinearSpec) -> Option<String> {
        spec.expert_count?;
        let has_two_wrappers = self.has_module(&get_wrapper_name(&spec.parent, true));
        let name = get_wrapper_name(&spec.parent, has_two_wrappers && spec.reads_residual);
        // The tensor names of a single wrapper do not identify its parameter; only the config does.
        (self.has_module(&name) && (has_two_wrappers || self.is_targeted(spec))).then_some(name)
    }

    fn read_fused_weights(&self, spec: &LinearSpec, wrapper_name: &str) -> Result<LoraWeights> {
        if self.config.has_legacy_expert_layout() {
            return Err(self.wrap_error(AdapterError::LegacyExpertLayout));
        }
        let rank_config = self.config.get_rank_config(&spec.qualified_name());
        let fused_rank = spec.group_count() * rank_config.rank;
        let lora_a = self.read_matrix(wrapper_name, LoraMatrix::A, &[fused_rank, spec.input_size])?;
        let fused_b = self.read_matrix(wrapper_name, LoraMatrix::B, &[spec.output_size(), fused_rank])?;
        let lora_b = transpose_matrix(&fused_b, spec.output_size() * rank_config.rank);
        Ok(LoraWeights { rank_configs: vec![rank_config], shared_outer: false, lora_a, lora_b })
    }

    /// Reads a layer whose modules have separate tensors. If all modules have the same A, it is stored once.
    fn read_unfused_weights(&self, spec: &LinearSpec) -> Result<Option<LoraWeights>> {
        let modules = (0..spec.modules.len()).map(|index| self.read_module(spec, index)).collect::<Result<Vec<_>>>()?;
        if modules.iter().all(|module| module.rank_config.rank == 0) {
            return Ok(None);
        }
        let first = &modules[0];
        let shares_a =
            modules.iter().all(|module| module.rank_config == first.rank_config && module.lora_a == first.lora_a);
        let distinct_modules = if shares_a { &modules[..1] } else { &modules[..] };
        let rank_configs = distinct_modules.iter().map(|module| module.rank_config).collect();
        let mut weights = LoraWeights { rank_configs, shared_outer: false, lora_a: vec![], lora_b: vec![] };
        let total_rank = weights.total_rank();
        let mut lora_b = vec![0.0; spec.group_count() * spec.output_size() * total_rank];
        let mut b_rows = lora_b.chunks_mut(total_rank);
        for group_index in 0..spec.group_count() {
            for module in distinct_modules {
                let matrix_size = module.rank_config.rank * spec.input_size;
                weights.lora_a.extend_from_slice(&module.lora_a[group_index * matrix_size..][..matrix_size]);
            }
            for (module_index, module) in modules.iter().enumerate() {
                let row_count = spec.modules[module_index].output_size;
                let rank = module.rank_config.rank;
                let rank_offset = weights.get_module_rank_offset(module_index);
                for (row, destination) in b_rows.by_ref().take(row_count).enumerate() {
                    let source = &module.lora_b[(group_index * row_count + row) * rank..][..rank];
                    destination[rank_offset..][..rank].copy_from_slice(source);
                }
            }
        }
        Ok(Some(LoraWeights { lora_b, ..weights }))
    }

    /// Returns the name under which the weights of a module are stacked over the experts, if they are.
    fn find_stacked_name(&self, spec: &LinearSpec, module_index: usize) -> Option<String> {
        list_stacked_names(spec, module_index).into_iter().find(|name| self.has_module(name))
    }

    /// Reads one module from the stacked or the per-expert layout.
    fn read_module(&self, spec: &LinearSpec, module_index: usize) -> Result<StackedModule> {
        let group_count = spec.group_count();
        let output_size = spec.modules[module_index].output_size;
        if let Some(name) = self.find_stacked_name(spec, module_index) {
            let read_stack = |matrix, row_count, column_count| -> Result<_> {
                let stored_count = if self.has_one_group(&name, matrix) { 1 } else { group_count };
                let values = self.read_matrix(&name, matrix, &[stored_count, row_count, column_count])?;
                Ok(values.repeat(group_count / stored_count))
            };
            let rank_config = self.config.get_rank_config(&name);
            let lora_a = read_stack(LoraMatrix::A, rank_config.rank, spec.input_size)?;
            let lora_b = read_stack(LoraMatrix::B, output_size, rank_config.rank)?;
            return Ok(StackedModule { rank_config, lora_a, lora_b });
        }
        let mut module =
            StackedModule { rank_config: LoraRankConfig { rank: 0, alpha: 0.0 }, lora_a: vec![], lora_b: vec![] };
        let first_name = spec.get_module_name(0, module_index);
        if !self.has_module(&first_name) {
            return Ok(module);
        }
        module.rank_config = self.config.get_rank_config(&first_name);
        let rank = module.rank_config.rank;
        for name in (0..group_count).map(|group_index| spec.get_module_name(group_index, module_index)) {
            if self.config.get_rank_config(&name) != module.rank_config {
                return Err(self.wrap_error(AdapterError::RankConfigMismatch { module: name }));
            }
            module.lora_a.extend(self.read_matrix(&name, LoraMatrix::A, &[rank, spec.input_size])?);
            module.lora_b.extend(self.read_matrix(&name, LoraMatrix::B, &[output_size, rank])?);
        }
        Ok(module)
    }

    fn read_matrix(&self, module_name: &str, matrix: LoraMatrix, shape: &[usize]) -> Result<Vec<f32>> {
        self.tensors.read_tensor(&get_tensor_name(module_name, matrix), shape)
    }

    fn is_targeted(&self, spec: &LinearSpec) -> bool {
        self.config.iter_targets().any(|target| matches_target(spec, target))
    }

    fn has_module(&self, module_name: &str) -> bool {
        self.tensors.get_shape(&get_tensor_name(module_name, LoraMatrix::A)).is_some()
    }

    fn has_one_group(&self, module_name: &str, matrix: LoraMatrix) -> bool {
        self.tensors.get_shape(&get_tensor_name(module_name, matrix)).is_some_and(|shape| shape.starts_with(&[1]))
    }

    fn wrap_error(&self, error: AdapterError) -> Error {
        error.with_path(self.tensors.path())
    }
}

/// Applies PEFT's rule for a listed target: it equals a module's name, or the last dotted components of that name.
fn matches_target(spec: &LinearSpec, target: &str) -> bool {
    let ends_with_target =
        |name: &str| name.strip_suffix(target).is_some_and(|prefix| prefix.is_empty() || prefix.ends_with('.'));
    // A target names at most one expert.
    let expert_index = target.rsplit('.').nth(1).and_then(|component| component.parse().ok());
    let group_index = expert_index.filter(|&index| index < spec.group_count()).unwrap_or(0);
    let matches_module = |module_index: usize| {
        list_stacked_names(spec, module_index).iter().any(|name| ends_with_target(name))
            || ends_with_target(&spec.get_module_name(group_index, module_index))
    };
    ends_with_target(&spec.qualified_name()) || (0..spec.modules.len()).any(matches_module)
}
