//! Decides which columns of a file are read, so that memory use follows the columns in use.

use serde_json::Value;

use super::column_names::{
    COMPLETION_COLUMNS, CONTEXT_COLUMNS, ColumnMapping, DESIRABILITY_COLUMNS, LOSS_MASK_COLUMNS, MEDIA_COLUMNS,
    PROMPT_COLUMN_TIERS, PROMPT_MODIFIER_COLUMNS, REQUEST_COLUMNS, SYSTEM_COLUMNS, TOOL_COLUMNS, is_path_in_column,
};
use super::row::Row;

/// The value that replaces that of an unused column. The column stays in the row, so that errors can list its name.
pub const UNUSED_VALUE: Value = Value::String(String::new());

/// How a column is used.
#[derive(Clone, Copy, PartialEq)]
pub enum ColumnUsage {
    /// It can become part of the model's input.
    ModelInput,
    /// Only the reward or the environment receives it.
    RewardInput,
    /// Nothing reads its values.
    Unused,
    /// `data.columns.ignore` names it. Rows do not contain it.
    Ignored,
}

/// The usage of each column name.
#[derive(Clone, Copy)]
pub struct ColumnSelection<'a> {
    pub mapping: &'a ColumnMapping,
    /// Whether a reward or an environment receives the rows.
    pub has_reward: bool,
}

impl ColumnSelection<'_> {
    pub fn get_usage(&self, name: &str) -> ColumnUsage {
        let name = name.trim();
        let is_name = |candidate: &str| candidate.eq_ignore_ascii_case(name);
        let is_in_any = |lists: &[&[&str]]| lists.iter().copied().flatten().any(|candidate| is_name(candidate));
        let input_lists: [&[&str]; 5] =
            [&SYSTEM_COLUMNS, &TOOL_COLUMNS, &LOSS_MASK_COLUMNS, &PROMPT_MODIFIER_COLUMNS, &COMPLETION_COLUMNS];
        if self.mapping.ignore.iter().any(|ignored| is_name(ignored)) {
            ColumnUsage::Ignored
        } else if is_in_any(&PROMPT_COLUMN_TIERS)
            || is_in_any(&input_lists)
            || self.mapping.iter_mapped_paths().any(|path| is_path_in_column(path, name))
        {
            ColumnUsage::ModelInput
        } else if self.has_reward {
            ColumnUsage::RewardInput
        } else if !self.mapping.has_explicit_role(name)
            && is_in_any(&[&DESIRABILITY_COLUMNS, &REQUEST_COLUMNS, &CONTEXT_COLUMNS, &MEDIA_COLUMNS])
        {
            ColumnUsage::ModelInput
        } else {
            ColumnUsage::Unused
        }
    }

    /// Removes the ignored columns of `row`, and frees the values of its unused columns.
    pub fn filter_row(&self, mut row: Row) -> Row {
        row.retain(|name, value| {
            let usage = self.get_usage(name);
            if usage == ColumnUsage::Unused && !value.is_null() {
                *value = UNUSED_VALUE;
            }
            usage != ColumnUsage::Ignored
        });
        row
    }
}
