//! Parsers of option values: bounded counts, workload sizes and memory sizes.

use anyhow::{Context, Result, anyhow};
use engine::Workload;

/// The size of a batch of equally long sequences.
#[derive(Clone, Copy)]
pub struct BatchShape {
    pub sequence_count: usize,
    pub sequence_length: usize,
}

impl BatchShape {
    pub fn token_count(self) -> usize {
        self.sequence_count * self.sequence_length
    }

    pub fn to_sft_workload(self) -> Workload {
        Workload::for_sft(self.sequence_count, self.sequence_length)
    }
}

/// Parses an integer in `1..=MAX`.
pub fn parse_count<const MAX: usize>(text: &str) -> Result<usize> {
    text.trim().parse().ok().filter(|count| (1..=MAX).contains(count)).with_context(|| format!("expected 1 to {MAX}"))
}

/// Parses `SEQUENCESxTOKENS`, such as `8x1024`.
pub fn parse_batch_shape<const MAX: usize>(text: &str) -> Result<BatchShape> {
    let [sequence_count, sequence_length] = parse_dimensions::<2, MAX>(text)?;
    Ok(BatchShape { sequence_count, sequence_length })
}

/// Parses `PROMPTSxSAMPLESxPROMPT_TOKENSxCOMPLETION_TOKENS`, such as `8x16x512x256`.
pub fn parse_rl_workload<const MAX: usize>(text: &str) -> Result<Workload> {
    let [prompt_count, samples_per_prompt, prompt_tokens, completion_tokens] = parse_dimensions::<4, MAX>(text)?;
    Ok(Workload::for_rl(prompt_count, samples_per_prompt, prompt_tokens, completion_tokens))
}

fn parse_dimensions<const COUNT: usize, const MAX: usize>(text: &str) -> Result<[usize; COUNT]> {
    let dimensions: Vec<usize> = text.split(['x', 'X']).map(parse_count::<MAX>).collect::<Result<_>>()?;
    dimensions.try_into().map_err(|_| anyhow!("expected {COUNT} numbers joined by x"))
}

/// Parses a size from 1 MB to 100 TB, such as `141GB` or `80GiB`, into bytes. A number without a unit is in gigabytes.
pub fn parse_memory_size(text: &str) -> Result<usize> {
    let text = text.trim().to_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit_bytes = match unit {
        "" | "g" | "gb" => Some(1e9),
        "gib" => Some(f64::from(1 << 30)),
        "mb" => Some(1e6),
        "mib" => Some(f64::from(1 << 20)),
        _ => None,
    };
    let byte_count = number.trim().parse::<f64>().ok().zip(unit_bytes).map(|(number, unit_bytes)| number * unit_bytes);
    let byte_count = byte_count.filter(|byte_count| (1e6..=1e14).contains(byte_count));
    Ok(byte_count.context("expected up to 100000 gigabytes, or a size in GB, GiB, MB or MiB")?.round() as usize)
}
