//! The settings of a merge. They are stored in its manifest.

use nvfp4::Recipe;
use serde::Serialize;

/// The format of the experts of a merged model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum MergedFormat {
    /// No tensor is quantized.
    Bf16,
    /// The experts have the base model's layout if that is NVFP4, and otherwise that of [`crate::QuantizationJob`].
    Nvfp4,
}

/// The rounding mode for a merged value that the output format cannot represent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Rounding {
    /// Rounds to the nearest value, which erases an update of less than half a quantization step.
    Nearest,
    /// Rounds up or down at random, so that any update is retained in expectation. The random numbers are keyed by
    /// module name and element index.
    Stochastic,
}

/// The settings of a [`crate::MergeJob`].
#[derive(Clone, Copy, Debug, Serialize)]
pub struct MergeSettings {
    /// The output format.
    pub format: MergedFormat,
    /// The recipe of the routed experts in training, or `None` if they stayed in bf16 or another tool quantized them.
    pub recipe: Option<Recipe>,
    /// The rounding mode for the sum of a weight and its update.
    pub rounding: Rounding,
}
