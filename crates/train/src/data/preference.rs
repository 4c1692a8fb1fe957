//! The conventions of preference datasets that matter when SFT reads them.

use serde_json::Value;
use tokenizer::get_content;

use super::column::Column;
use super::column_names::{COMPLETION_COLUMNS, ColumnMapping, DESIRABILITY_COLUMNS, PROMPT_COLUMN_TIERS};
use super::error::{DataError, Result};
use super::row::Row;

/// Returns whether `row` marks its completion as undesirable, as KTO's datasets do with `label: false`.
pub fn is_undesirable(mapping: &ColumnMapping, row: &Row) -> Result<bool> {
    let Some(column) = DESIRABILITY_COLUMNS.iter().find_map(|name| Column::find_non_null(row, name)) else {
        return Ok(false);
    };
    // A CSV cell is a string.
    let text = column.value.as_str().map(str::trim);
    let is_false = column.value == false || text.is_some_and(|text| text.eq_ignore_ascii_case("false"));
    let is_zero = column.value.as_f64() == Some(0.0) || text == Some("0");
    if !is_false && !is_zero || mapping.has_explicit_role(column.name) {
        return Ok(false);
    }
    let prompt_names = PROMPT_COLUMN_TIERS.into_iter().flatten().copied().chain(mapping.prompt.as_deref());
    let has_complete_chat =
        prompt_names.filter_map(|name| Column::find_non_null(row, name)).any(Column::ends_with_assistant_message);
    let completion = Column::find_mapped(row, mapping.completion.as_deref(), &COMPLETION_COLUMNS)?;
    if is_false {
        // Without another completion, `label` is the completion, or the class of a text.
        return Ok(has_complete_chat || completion.is_some_and(|completion| completion.name != column.name));
    }
    // Files that serve both SFT and RL have numeric answers in `label`, usually as strings.
    if completion.is_some_and(|completion| completion.name == "completion") || has_complete_chat && text.is_none() {
        return Err(DataError::AmbiguousDesirability { name: column.name.into() });
    }
    Ok(false)
}

/// Handles a `completion` that is a whole conversation, as `chosen` often is: its messages up to the end of `prompt`
/// replace `prompt`. Returns the remaining messages.
pub fn remove_repeated_prompt(prompt: &mut Vec<Value>, mut completion: Vec<Value>) -> Result<Vec<Value>> {
    let is_system = |message: &&Value| message["role"] == "system";
    if !completion.first().is_some_and(|message| message["role"] == "user" || is_system(&message)) {
        return Ok(completion);
    }
    let (system_messages, turns) = prompt.split_at(prompt.iter().take_while(is_system).count());
    let is_equal = |(left, right): (&Value, &Value)| {
        left["role"] == right["role"] && get_content(left).trim() == get_content(right).trim()
    };
    let Some(last_turn) = turns.last() else { return Ok(completion) };
    let Some(start) = completion.windows(turns.len()).position(|window| window.iter().zip(turns).all(is_equal)) else {
        return if last_turn["role"] == "user" { Err(DataError::CompletionHasOtherPrompt) } else { Ok(completion) };
    };
    let remaining_messages = completion.split_off(start + turns.len());
    if !is_system(&&completion[0]) {
        completion.splice(..0, system_messages.iter().cloned());
    } else if !completion.iter().zip(system_messages).all(is_equal) {
        return Err(DataError::CompletionHasOtherPrompt);
    }
    *prompt = completion;
    Ok(remaining_messages)
}
