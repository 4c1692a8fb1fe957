//! Sampling from logits on the device. Every parameter is per row, so one CUDA graph serves any mix of requests.

use common::RngKey;
use model::Model;
use ops::{Device, Logits, SamplingRow, Tensor, TokenScore};
use serde::{Deserialize, Serialize};

use crate::request::{SampledToken, SamplingParams};

/// One token to sample.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct SampleSpec {
    /// The row of the batch that predicts it.
    pub row: u32,
    pub sampling_row: SamplingRow,
    pub temperature: f32,
    pub top_logprob_count: usize,
}

impl SampleSpec {
    pub fn new(row: u32, params: &SamplingParams, key: RngKey) -> Self {
        let top_k = match params.top_k {
            _ if params.temperature == 0.0 => 1,
            0 => u32::MAX,
            top_k => top_k.try_into().unwrap_or(u32::MAX),
        };
        let sampling_row = SamplingRow { random_bits: key.random_bits(), top_k, top_p: params.top_p };
        Self { row, sampling_row, temperature: params.temperature, top_logprob_count: params.top_logprob_count }
    }
}

/// Returns the multiplier of the logits. The sampler and the trainer both use it, so they round alike.
pub fn compute_logit_scale<D: Device>(model: &Model<D>, temperature: f32) -> f32 {
    model.config().logit_scale / if temperature == 0.0 { 1.0 } else { temperature }
}

/// The sampling parameters of a batch, on the device.
pub struct SamplerInputs<D: Device> {
    sampling_rows: Tensor<D, SamplingRow>,
    logit_scales: Tensor<D, f32>,
    /// The contents of `logit_scales`, which rarely change between steps.
    host_scales: Vec<f32>,
}

pub struct SamplerOutputs<D: Device> {
    logits: Tensor<D, f32>,
    token_ids: Tensor<D, u32>,
    scores: Tensor<D, TokenScore>,
}

impl<D: Device> SamplerInputs<D> {
    /// Uploads `samples`, padded to `row_count` rows.
    pub fn new(model: &Model<D>, samples: &[SampleSpec], row_count: usize) -> ops::Result<Self> {
        let mut inputs = Self {
            sampling_rows: model.device().allocate_uninitialized(row_count, 1)?,
            logit_scales: model.device().allocate_uninitialized(row_count, 1)?,
            host_scales: Vec::new(),
        };
        inputs.update_samples(model, samples)?;
        Ok(inputs)
    }

    /// Overwrites the parameters in place.
    pub fn update_samples(&mut self, model: &Model<D>, samples: &[SampleSpec]) -> ops::Result<()> {
        let row_count = self.sampling_rows.row_count();
        let mut sampling_rows: Vec<_> = samples.iter().map(|sample| sample.sampling_row).collect();
        sampling_rows.resize(row_count, SamplingRow::GREEDY);
        model.device().write_tensor(&mut self.sampling_rows, &sampling_rows)?;
        let mut scales: Vec<_> = samples.iter().map(|sample| compute_logit_scale(model, sample.temperature)).collect();
        scales.resize(row_count, 1.0);
        if scales != self.host_scales {
            model.device().write_tensor(&mut self.logit_scales, &scales)?;
            self.host_scales = scales;
        }
        Ok(())
    }

    /// Samples a token from each row of `logits`, and scores it.
    pub fn sample_tokens(&self, model: &Model<D>, logits: Tensor<D, f32>) -> ops::Result<SamplerOutputs<D>> {
        let scaled_logits =
            Logits { values: &logits, vocab_size: model.config().vocab_size, scales: &self.logit_scales };
        let token_ids = model.device().sample_tokens(&scaled_logits, &self.sampling_rows)?;
        let scores = model.device().compute_logprobs(&scaled_logits, &token_ids)?;
        Ok(SamplerOutputs { logits, token_ids, scores })
    }
}

impl<D: Device> SamplerOutputs<D> {
    /// Downloads the token of each of `samples`.
    pub fn download_tokens(&self, model: &Model<D>, samples: &[SampleSpec]) -> ops::Result<Vec<SampledToken>> {
        let token_ids = model.device().download(&self.token_ids)?;
        let scores = model.device().download(&self.scores)?;
        let create_token =
            |(&id, score): (&u32, TokenScore)| SampledToken { id, logprob: score.logprob, top_logprobs: vec![] };
        let mut tokens: Vec<_> = token_ids[..samples.len()].iter().zip(scores).map(create_token).collect();
        self.add_top_logprobs(model, samples, &mut tokens)?;
        Ok(tokens)
    }

    fn add_top_logprobs(
        &self,
        model: &Model<D>,
        samples: &[SampleSpec],
        tokens: &mut [SampledToken],
    ) -> ops::Result<()> {
        let selected: Vec<_> = (0u32..).zip(samples).filter(|(_, sample)| sample.top_logprob_count > 0).collect();
        if selected.is_empty() {
            return Ok(());
        }
        let device = model.device();
        let vocab_size = model.config().vocab_size;
        let (rows, scales): (Vec<_>, Vec<_>) =
            selected.iter().map(|&(row, sample)| (row, compute_logit_scale(model, sample.temperature))).unzip();
        let values = device.gather_rows(&self.logits, &device.upload(&rows, 1)?)?;
        let host_values = device.download(&values)?;
        let top_ids: Vec<_> = (host_values.chunks(values.column_count()).zip(&selected))
            .map(|(row, (_, sample))| select_top_ids(&row[..vocab_size], sample.top_logprob_count))
            .collect();
        // The kernel that scores sampled tokens scores these too, so that they have the same bits as in `score`.
        let logits = Logits { values: &values, vocab_size, scales: &device.upload(&scales, 1)? };
        for rank in 0..top_ids.iter().map(Vec::len).max().unwrap_or(0) {
            let target_ids: Vec<_> = top_ids.iter().map(|ids| ids.get(rank).copied().unwrap_or(0)).collect();
            let scores = device.download(&device.compute_logprobs(&logits, &device.upload(&target_ids, 1)?)?)?;
            for ((&row, ids), score) in rows.iter().zip(&top_ids).zip(scores) {
                tokens[row as usize].top_logprobs.extend(ids.get(rank).map(|&id| (id, score.logprob)));
            }
        }
        Ok(())
    }
}

/// Returns the ids of the `count` largest logits in descending order. Ties go to the lowest id.
fn select_top_ids(logits: &[f32], count: usize) -> Vec<u32> {
    let mut top_ids: Vec<u32> = Vec::new();
    for (id, &logit) in (0..).zip(logits) {
        if top_ids.len() < count || logit > logits[top_ids[count - 1] as usize] {
            top_ids.insert(top_ids.partition_point(|&other| logits[other as usize] >= logit), id);
            top_ids.truncate(count);
        }
    }
    top_ids
}
