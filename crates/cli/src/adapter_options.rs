//! The options that select the trainable parameters, for commands without a run file.

use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use model::BackwardMode;
use train::config::{LoraConfig, LoraSharing, LoraTarget};

#[derive(Args)]
pub struct AdapterOptions {
    /// The LoRA rank; 0 selects full-weight training
    #[arg(long, default_value_t = 16, value_parser = value_parser!(u8).range(0..=128))]
    pub rank: u8,
    /// With --rank 0, backpropagate through the master weights in bf16 instead of their NVFP4 copy
    #[arg(long)]
    high_precision: bool,
    /// The target modules of the adapter [default: mlp]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    targets: Option<Vec<LoraTarget>>,
    /// Whether the experts of a layer share LoRA matrices [default: per-expert]
    #[arg(long = "lora-layout", value_name = "LORA_LAYOUT", ignore_case = true)]
    lora_sharing: Option<LoraSharing>,
}

impl AdapterOptions {
    pub fn validate_flags(&self) -> Result<()> {
        ensure!(self.rank == 0 || !self.high_precision, "--high-precision needs --rank 0");
        Ok(())
    }

    pub fn to_lora_config(&self) -> LoraConfig {
        LoraConfig {
            rank: Some(self.rank.into()),
            alpha: None,
            targets: self.targets.clone(),
            sharing: self.lora_sharing,
        }
    }

    /// Returns the backward mode of full-weight training, or `None` with LoRA.
    pub fn get_backward_mode(&self) -> Option<BackwardMode> {
        let mode = if self.high_precision { BackwardMode::HighPrecision } else { BackwardMode::Dequantized };
        (self.rank == 0).then_some(mode)
    }
}
