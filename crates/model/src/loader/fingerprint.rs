//! Sampling the rows from which a [`WeightsFingerprint`] is computed. Adapters store it, so the selection is fixed.

use checkpoint::{
    Dtype, MERGE_MANIFEST_FILE, ModelRepository, SampleFingerprint, TensorReader, WeightFormat, WeightsFingerprint,
};
use distributed::{ShardedTensorSpec, TensorSlice};
use rayon::prelude::*;

use super::weight_spec::{WeightRole, WeightSpec, select_router_name, select_stacked_name};
use crate::config::{ModelConfig, NormConfig};
use crate::error::Result;
use crate::weights::read_slice_rows;

/// The number of rows that are read from each module. Those of routed experts are spread over the experts.
const SAMPLED_ROW_COUNT: usize = 8;

/// Fingerprints the embedding, the LM head, and the layer norms, router and linear layers of every layer.
pub fn compute_fingerprint(
    repository: &ModelRepository,
    config: &ModelConfig,
    reader: &TensorReader,
) -> Result<WeightsFingerprint> {
    let contains_tensor = |name: &str| reader.contains_weight(name);
    let describe_matrix = |name: &str, row_count| {
        WeightSpec::new_replicated(WeightRole::Other, name, row_count, config.hidden_size).tensor
    };
    let describe_norm = |norm: &NormConfig| {
        let slice = TensorSlice::from_vector(format!("{}.weight", norm.name), norm.size);
        (norm.name.clone(), ShardedTensorSpec::new_replicated(vec![slice]))
    };
    // A tied LM head is compared too, so that it differs from one that has trained separately.
    let stored_head_name =
        if contains_tensor(&config.lm_head_name) { &config.lm_head_name } else { &config.embedding_name };
    let mut weights = vec![
        (config.embedding_name.clone(), describe_matrix(&config.embedding_name, config.vocab_size)),
        (config.lm_head_name.clone(), describe_matrix(stored_head_name, config.vocab_size)),
        describe_norm(&config.final_norm),
    ];
    weights.extend(
        config.layers.iter().flat_map(|layer| [&layer.mixer_norm, &layer.feed_forward_norm]).map(describe_norm),
    );
    weights.extend(config.get_moe_configs().map(|moe| {
        let stored_name = select_router_name(&moe.router, contains_tensor);
        (moe.router.weight_name.clone(), describe_matrix(stored_name, moe.router.routing.expert_count))
    }));
    weights.extend(config.get_linear_configs().into_iter().map(|linear| {
        let spec = WeightSpec::from_linear(linear, select_stacked_name(linear, contains_tensor));
        (linear.spec.qualified_name(), spec.tensor)
    }));
    let samples: Vec<_> = weights.par_iter().map(|(_, spec)| sample_rows(reader, spec)).collect();
    let entries = weights.into_iter().zip(samples).map(|((name, _), sample)| Ok((name, sample?)));
    entries.chain(describe_merge(repository, reader).transpose()).collect()
}

/// Returns an entry that distinguishes an NVFP4 merge from a model without a merge, because the merged update is as small
/// as quantization error. A bf16 merge gets none: its samples show the update, and `quantize` drops its manifest.
fn describe_merge(repository: &ModelRepository, reader: &TensorReader) -> Result<Option<(String, SampleFingerprint)>> {
    let is_merged = match reader.weight_format() {
        WeightFormat::Nvfp4(_) => repository.get_optional_file(MERGE_MANIFEST_FILE)?.is_some(),
        _ if repository.path().join(MERGE_MANIFEST_FILE).exists() => return Ok(None),
        _ => false,
    };
    Ok(Some(("the merged update".to_owned(), SampleFingerprint::from_values(&[is_merged.into()], true))))
}

fn sample_rows(reader: &TensorReader, spec: &ShardedTensorSpec) -> Result<SampleFingerprint> {
    let mut values = Vec::new();
    let mut is_exact = true;
    for sample_index in 0..SAMPLED_ROW_COUNT {
        let select_index = |count: usize| sample_index * count / SAMPLED_ROW_COUNT;
        for slice in spec.get_group_slices(select_index(spec.group_count())) {
            let row = select_index(slice.rows.len());
            values.extend(read_slice_rows(reader, &slice, row..row + 1)?);
            is_exact &=
                reader.get_info(&slice.tensor_name).is_some_and(|info| matches!(info.dtype, Dtype::BF16 | Dtype::F32));
        }
    }
    Ok(SampleFingerprint::from_values(&values, is_exact))
}
