//! A copy of a model on the shape-only device, on which the engine measures memory.

use checkpoint::peft::AdapterMetadata;
use ops::Device;
use ops::meta::MetaDevice;

use super::model::Model;
use crate::error::Result;

impl<D: Device> Model<D> {
    /// Loads a model with the same shard, weight formats and master copies on `device`, which must have this model's
    /// global rank.
    pub fn create_meta_twin(&self, device: MetaDevice) -> Result<Model<MetaDevice>> {
        // The recorded encodings determine the formats, so the exclusions need not be resolved again.
        let metadata = AdapterMetadata { recipe: None, ..self.metadata.clone() };
        let mut twin = Model::load(device, self.rank.config, self.config.clone(), &self.encodings, metadata)?;
        twin.metadata.recipe = self.metadata.recipe;
        if let Some(backward_mode) = self.backward_mode() {
            twin.unfreeze_weights(&self.encodings, backward_mode)?;
        }
        Ok(twin)
    }
}
