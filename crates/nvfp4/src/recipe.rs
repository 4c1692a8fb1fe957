//! Quantization recipes, as Transformer Engine defines them.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The algorithm that selects block scales. Every recipe produces the same format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", tag = "scaling")]
pub enum Recipe {
    /// Each block's amax maps to 6.
    Plain,
    /// Each block's amax maps to 4 or to 6, whichever gives the lower error.
    FourOverSix(FourOverSix),
}

impl Recipe {
    /// Returns the value to which the tensor's amax is scaled: the maximum code times the maximum block scale.
    pub fn max_scaled_value(self) -> f32 {
        match self {
            Self::FourOverSix(FourOverSix { scale_max: ScaleMax::M256, .. }) => 6.0 * 256.0,
            _ => 6.0 * 448.0,
        }
    }
}

impl Default for Recipe {
    fn default() -> Self {
        Self::FourOverSix(FourOverSix::default())
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self::FourOverSix(options) = self else { return formatter.write_str("plain") };
        let error = if options.error == ErrorMetric::Mse { "mse" } else { "mae" };
        let scale_max = if options.scale_max == ScaleMax::M256 { 256 } else { 448 };
        let arithmetic = if options.fast_error { "fast" } else { "exact" };
        write!(formatter, "four-over-six ({arithmetic} {error}, scale-max {scale_max})")
    }
}

/// The options of [`Recipe::FourOverSix`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FourOverSix {
    /// The metric that compares the map-to-4 and map-to-6 candidates.
    pub error: ErrorMetric,
    /// The map-to-6 scale of the block that contains the tensor's amax.
    pub scale_max: ScaleMax,
    /// Whether errors are computed in the scaled domain, which saves a division per value.
    pub fast_error: bool,
}

/// The error metric that is summed over a block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ErrorMetric {
    /// The squared error.
    #[default]
    Mse,
    /// The absolute error.
    Mae,
}

/// The maximum map-to-6 block scale.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ScaleMax {
    /// The limit 256 leaves headroom for the map-to-4 scale, which is 1.5 times larger.
    #[default]
    #[serde(rename = "256")]
    M256,
    /// The limit 448 is the maximum E4M3 value.
    #[serde(rename = "448")]
    M448,
}
