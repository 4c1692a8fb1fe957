//! The `[parallel]` table of a run file, which is also a group of command-line options.

use clap::Args;
use distributed::{ParallelConfig, ParallelSizes};
use model::ModelConfig;
use serde::{Deserialize, Serialize};

use crate::settings_error::SettingsError;

const MAX_WORLD_SIZE: usize = 4096;

/// The requested parallel sizes. An unspecified size is the largest that the model supports.
#[derive(Args, Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ParallelOptions {
    /// The world size, with one GPU per rank [default: the launcher's, else the minimum for --tp, --ep and --etp]
    #[arg(long, value_name = "N")]
    pub gpus: Option<usize>,
    /// Tensor-parallel size of attention and dense MLPs [default: the largest that divides the model, up to 8]
    #[arg(long, value_name = "N")]
    pub tp: Option<usize>,
    /// Expert-parallel size [default: the largest that divides the number of experts]
    #[arg(long, value_name = "N")]
    pub ep: Option<usize>,
    /// Tensor-parallel size of each expert [default: the ranks that --ep leaves]
    #[arg(long, value_name = "N")]
    pub etp: Option<usize>,
}

impl ParallelOptions {
    /// Returns whether no option is set.
    pub fn is_unspecified(&self) -> bool {
        *self == Self::default()
    }

    /// Returns the world size to use if no launcher determines it: `gpus`, or else the minimum for the other sizes.
    pub fn get_world_size(self) -> Result<usize, SettingsError> {
        for (key, size) in [("gpus", self.gpus), ("tp", self.tp), ("ep", self.ep), ("etp", self.etp)] {
            if let Some(size) = size.filter(|size| !(1..=MAX_WORLD_SIZE).contains(size)) {
                return Err(SettingsError::ParallelSizeOutOfRange { key, size, max_size: MAX_WORLD_SIZE });
            }
        }
        let tp_size = self.tp.unwrap_or(1);
        let expert_group_size = self.ep.unwrap_or(1) * self.etp.unwrap_or(1);
        let min_world_size =
            (1..=tp_size).map(|group_count| group_count * expert_group_size).find(|size| size.is_multiple_of(tp_size));
        let world_size = self.gpus.or(min_world_size).filter(|&size| size <= MAX_WORLD_SIZE);
        world_size.ok_or(SettingsError::WorldSizeTooLarge { max_world_size: MAX_WORLD_SIZE })
    }

    /// Selects the parallel configuration of `model_config` on `world_size` ranks.
    pub fn select_parallel_config(
        self,
        model_config: &ModelConfig,
        world_size: usize,
    ) -> Result<ParallelConfig, SettingsError> {
        let gpus = self.get_world_size()?;
        if self.gpus.is_some() && gpus != world_size {
            return Err(SettingsError::WorldSizeMismatch { gpus, world_size });
        }
        Ok(model_config
            .select_parallel_config(world_size, ParallelSizes { tp: self.tp, ep: self.ep, etp: self.etp })?)
    }
}
