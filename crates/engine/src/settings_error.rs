//! Errors in the user's choice of model, number formats and parallel sizes.

use common::{ErrorKind, HasErrorKind};
use nvfp4::Recipe;

/// An error in opening a model's files, or in resolving the settings with which to load it.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages document the variants")]
pub enum SettingsError {
    #[error(transparent)]
    Checkpoint(#[from] checkpoint::Error),
    #[error(transparent)]
    Model(#[from] model::Error),

    #[error("scaling, error, scale-max and fast-error do not apply to bf16 experts")]
    RecipeOptionsWithBf16Experts,
    #[error("keep-first, keep-last, keep and shared-experts do not apply to bf16 experts")]
    ExclusionsWithBf16Experts,
    #[error("error, scale-max and fast-error apply only to four-over-six scaling")]
    FourOverSixOptionsWithPlainScaling,
    #[error("scale-max is {value}; it must be 256 or 448")]
    InvalidScaleMax { value: u32 },
    #[error("keep contains an empty text, which matches every tensor name")]
    EmptyExclusionPattern,
    #[error("nvfp4 activations need nvfp4 experts")]
    Nvfp4ActivationsWithBf16Experts,
    #[error("activation-scaling applies only to nvfp4 activations")]
    ActivationScalingWithBf16Activations,
    #[error(
        "{model} is already quantized, by {}, and is loaded unchanged; omit experts, scaling, error, scale-max and \
         fast-error, or use the unquantized model",
        describe_quantizer(*stored_recipe)
    )]
    RecipeConflictsWithCheckpoint { model: String, stored_recipe: Option<Recipe> },
    #[error(
        "{model} is already quantized, and is loaded unchanged; omit keep-first, keep-last, keep and shared-experts, \
         or use the unquantized model"
    )]
    ExclusionsConflictWithCheckpoint { model: String },

    #[error("{key} must be from 1 to {max_size}, but is {size}")]
    ParallelSizeOutOfRange { key: &'static str, size: usize, max_size: usize },
    #[error("tp, ep and etp require more than {max_world_size} GPUs")]
    WorldSizeTooLarge { max_world_size: usize },
    #[error("gpus is {gpus}, but the number of ranks is {world_size}")]
    WorldSizeMismatch { gpus: usize, world_size: usize },
}

impl HasErrorKind for SettingsError {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Checkpoint(error) => error.kind(),
            Self::Model(error) => error.kind(),
            _ => ErrorKind::InvalidInput,
        }
    }
}

/// Names what quantized an NVFP4 checkpoint. Only a checkpoint that halfbyte wrote has a `stored_recipe`.
pub(crate) fn describe_quantizer(stored_recipe: Option<Recipe>) -> String {
    stored_recipe.map_or_else(|| "another tool".into(), |recipe| recipe.to_string())
}
