//! The files of a training checkpoint, and how one rank reads its shards of them.

use std::path::{Path, PathBuf};

use checkpoint::TensorReader;
use model::{Parameter, ParameterPart};
use ops::Device;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

pub const MODEL_DIRECTORY: &str = "model";
pub const STATE_FILE: &str = "optimizer.json";
/// The parts that an adapter's checkpoint stores beside its PEFT directory.
pub const MOMENT_PARTS: &[ParameterPart] = &[ParameterPart::FirstMoment, ParameterPart::SecondMoment];
/// The parts that a full-weight checkpoint stores.
pub const ALL_PARTS: &[ParameterPart] =
    &[ParameterPart::Values, ParameterPart::FirstMoment, ParameterPart::SecondMoment];

/// The content of [`STATE_FILE`].
#[derive(Serialize, Deserialize)]
pub struct OptimizerProgress {
    #[serde(rename = "updates")]
    pub step_count: u64,
}

/// Returns the PEFT directory within the checkpoint `directory`.
pub fn get_checkpoint_adapter_path(directory: &Path) -> PathBuf {
    directory.join("adapter")
}

/// Returns the file that holds `part` of every parameter, unsharded.
pub fn get_part_path(directory: &Path, part: ParameterPart) -> PathBuf {
    directory.join(match part {
        ParameterPart::Values => "master_weights.safetensors",
        ParameterPart::FirstMoment => "first_moment.safetensors",
        ParameterPart::SecondMoment => "second_moment.safetensors",
    })
}

/// Checks that the file `path` holds exactly `parameters`, and that this rank's shards can be read.
pub fn validate_part<D: Device>(path: &Path, parameters: Vec<&mut Parameter<D>>) -> Result<()> {
    let reader = TensorReader::open(path)?;
    parameters.iter().try_for_each(|parameter| parameter.read_shard(&reader).map(drop))?;
    match reader.iter_unread_names().next() {
        Some(name) => Err(Error::UnexpectedTensor { path: path.to_owned(), name: name.to_owned() }),
        None => Ok(()),
    }
}

/// Overwrites `part` of each of `parameters` with this rank's shard from the file `path`.
pub fn restore_part<D: Device>(
    device: &D,
    path: &Path,
    part: ParameterPart,
    parameters: Vec<&mut Parameter<D>>,
) -> Result<()> {
    let reader = TensorReader::open(path)?;
    for parameter in parameters {
        let values = parameter.read_shard(&reader)?;
        parameter.write_part(device, part, &values)?;
    }
    Ok(())
}
