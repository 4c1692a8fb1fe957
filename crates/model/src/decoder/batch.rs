//! A batch on the device.

use ops::{Batch, Device, Result, Tensor};

use super::model::Model;

/// The metadata of a [`Batch`] on the device, once for each attention layout of a model.
pub struct DeviceBatch<D: Device> {
    /// Parallel to `Model::attention_layouts`.
    pub(super) layouts: Vec<D::BatchMetadata>,
}

/// The input of a forward or backward pass.
pub struct ModelBatch<'a, D: Device> {
    /// The batch of this data-parallel rank.
    pub metadata: &'a DeviceBatch<D>,
    /// The KV slot of every position, at each segment's `table_offset`.
    pub page_table: &'a Tensor<D, u32>,
    /// The token count of every data-parallel rank's batch. Only expert parallelism reads it.
    pub dp_token_counts: &'a [usize],
}

impl<D: Device> Clone for ModelBatch<'_, D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<D: Device> Copy for ModelBatch<'_, D> {}

impl<D: Device> Model<D> {
    /// Copies `batch` to the device, with capacity for each sequence to grow to `max_sequence_length`.
    pub fn upload_batch(&self, batch: &Batch, max_sequence_length: usize) -> Result<DeviceBatch<D>> {
        let upload_layout = |&layout| self.device.upload_batch(batch, layout, max_sequence_length);
        Ok(DeviceBatch { layouts: self.attention_layouts.iter().map(upload_layout).collect::<Result<_>>()? })
    }

    /// Overwrites `device_batch` in place with `batch`, whose segments must have the same rows.
    pub fn update_batch(&self, device_batch: &mut DeviceBatch<D>, batch: &Batch) -> Result<()> {
        device_batch.layouts.iter_mut().try_for_each(|metadata| self.device.update_batch(metadata, batch))
    }
}
