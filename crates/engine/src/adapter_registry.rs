//! One rank's shards of all loaded adapters.

use std::collections::BTreeMap;

use model::{AdapterMode, LoraAdapter, Model, Parameter, WeightSnapshot};
use ops::Device;

use crate::adapter_id::AdapterId;
use crate::error::{Error, Result};

pub struct AdapterEntry<D: Device> {
    /// It is empty for the base model and for snapshots. If it trains, its parameters hold their optimizer state.
    pub lora: LoraAdapter<D>,
    /// Frozen weights that replace the model's while this entry is in use.
    snapshot: Option<WeightSnapshot<D>>,
    /// The number of optimizer steps, including those before a checkpoint was loaded.
    pub optimizer_step_count: u64,
}

impl<D: Device> AdapterEntry<D> {
    pub fn from_lora(lora: LoraAdapter<D>) -> Self {
        Self { lora, snapshot: None, optimizer_step_count: 0 }
    }

    pub fn from_snapshot(model: &Model<D>) -> Result<Self> {
        Ok(Self { snapshot: Some(model.create_snapshot()?), ..Self::from_lora(LoraAdapter::empty(model)) })
    }

    pub fn is_trainable(&self, model: &Model<D>) -> bool {
        match self.lora.is_empty() {
            true => self.snapshot.is_none() && model.is_trainable(),
            false => self.lora.mode() == AdapterMode::Training,
        }
    }

    /// Returns the device and all that trains: the model's master weights, if it has any, and then the LoRA weights.
    pub fn get_parameters_mut<'a>(&'a mut self, model: &'a mut Model<D>) -> (&'a D, Vec<&'a mut Parameter<D>>) {
        let (device, masters) = model.get_parameters_mut();
        (device, masters.iter_mut().chain(self.lora.iter_parameters_mut()).collect())
    }

    /// Makes forward passes use the present values of the parameters.
    pub fn copy_master_to_model_weights(&mut self, model: &mut Model<D>) -> Result<()> {
        model.copy_master_to_model_weights()?;
        Ok(self.lora.copy_master_to_model_weights(model.device())?)
    }

    /// Calls `work` with the weights of this entry in `model`.
    pub fn run_with_weights<T>(
        &mut self,
        model: &mut Model<D>,
        work: impl FnOnce(&Model<D>, &mut LoraAdapter<D>) -> T,
    ) -> T {
        self.snapshot.iter_mut().for_each(|snapshot| model.swap_weights(snapshot));
        let result = work(model, &mut self.lora);
        self.snapshot.iter_mut().for_each(|snapshot| model.swap_weights(snapshot));
        result
    }
}

pub struct AdapterRegistry<D: Device> {
    entries: BTreeMap<AdapterId, AdapterEntry<D>>,
}

impl<D: Device> AdapterRegistry<D> {
    /// Creates a registry that holds [`AdapterId::BASE`].
    pub fn new(model: &Model<D>) -> Self {
        Self { entries: BTreeMap::from([(AdapterId::BASE, AdapterEntry::from_lora(LoraAdapter::empty(model)))]) }
    }

    pub fn insert(&mut self, id: AdapterId, entry: AdapterEntry<D>) {
        self.entries.insert(id, entry);
    }

    pub fn remove(&mut self, id: AdapterId) -> Option<AdapterEntry<D>> {
        self.entries.remove(&id)
    }

    pub fn get(&self, id: AdapterId) -> Result<&AdapterEntry<D>> {
        self.entries.get(&id).ok_or(Error::UnknownAdapter(id))
    }

    pub fn get_mut(&mut self, id: AdapterId) -> Result<&mut AdapterEntry<D>> {
        self.entries.get_mut(&id).ok_or(Error::UnknownAdapter(id))
    }

    pub fn list_ids(&self) -> Vec<AdapterId> {
        self.entries.keys().copied().collect()
    }
}
