//! The columns of pre-tokenized rows: token ids, padding and loss masks.

use serde::de::DeserializeOwned;
use tokenizer::MaskedSequence;

use super::column::Column;
use super::column_names::LOSS_MASK_COLUMNS;
use super::error::{DataError, Result};
use super::row::Row;

/// The value in `labels` of a token that is not trained, as in transformers.
const IGNORE_INDEX: i64 = -100;
const TOKEN_LIST: &str = "a list of token ids";
const FLAG_LIST: &str = "a list of 0 and 1";

/// Parses the `input_ids` in `column`, without padding.
pub fn parse_input_ids(row: &Row, column: Column) -> Result<Vec<u32>> {
    parse_unpadded(row, column, TOKEN_LIST)
}

/// Parses the column `output_ids`, if `row` has it.
pub fn parse_output_ids(row: &Row) -> Result<Option<Vec<u32>>> {
    Column::find_non_null(row, "output_ids").map(|column| column.parse_json(TOKEN_LIST)).transpose()
}

/// Applies the `output_ids`, `labels` or mask columns of `row` to its `input_ids`, given as `tokens`. Without any of
/// those columns, every token but the first is trained.
pub fn apply_loss_mask(row: &Row, mut tokens: Vec<u32>) -> Result<MaskedSequence> {
    let mut loss_mask = vec![true; tokens.len()];
    if let Some(column) = Column::find_non_null(row, "labels") {
        let labels: Vec<i64> = parse_unpadded(row, column, TOKEN_LIST)?;
        let is_valid = |(&label, &token): (&i64, &u32)| label == IGNORE_INDEX || label == i64::from(token);
        if labels.len() != tokens.len() || !labels.iter().zip(&tokens).all(is_valid) {
            return Err(DataError::InvalidLabels { ignore_index: IGNORE_INDEX });
        }
        loss_mask = labels.iter().map(|&label| label != IGNORE_INDEX).collect();
    }
    for column in LOSS_MASK_COLUMNS.iter().filter_map(|name| Column::find_non_null(row, name)) {
        let flags: Vec<u8> = parse_unpadded(row, column, FLAG_LIST)?;
        if flags.len() != tokens.len() {
            let name = column.name.into();
            return Err(DataError::MaskLengthMismatch { name, entry_count: flags.len(), token_count: tokens.len() });
        }
        for (is_trained, flag) in loss_mask.iter_mut().zip(flags) {
            *is_trained &= flag != 0;
        }
    }
    if let Some(output_ids) = parse_output_ids(row)? {
        loss_mask = [vec![false; tokens.len()], vec![true; output_ids.len()]].concat();
        tokens.extend(output_ids);
    }
    let targets: Vec<usize> = (1..tokens.len()).filter(|&position| loss_mask[position]).collect();
    if targets.is_empty() {
        return Err(DataError::NoTrainedTokens);
    }
    Ok(MaskedSequence { tokens, targets })
}

/// Parses a `column` with one entry per token, and removes the entries at which the row's `attention_mask` is 0.
fn parse_unpadded<T: DeserializeOwned>(row: &Row, column: Column, expected: &'static str) -> Result<Vec<T>> {
    let entries: Vec<T> = column.parse_json(expected)?;
    let Some(mask_column) = Column::find_non_null(row, "attention_mask") else { return Ok(entries) };
    let attention_mask: Vec<u8> = mask_column.parse_json(FLAG_LIST)?;
    if attention_mask.len() != entries.len() || attention_mask.iter().any(|&flag| flag > 1) {
        return Err(DataError::InvalidAttentionMask { name: column.name.into() });
    }
    Ok(entries.into_iter().zip(attention_mask).filter_map(|(entry, flag)| (flag == 1).then_some(entry)).collect())
}
