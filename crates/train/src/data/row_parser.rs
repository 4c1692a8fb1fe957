//! Parses rows in the schemas of TRL, Miles, verl, ShareGPT, Alpaca and GSM8K.

use serde_json::{Map, Value};
use tokenizer::{Chat, create_message, get_content, is_assistant_message, is_trained_message};

use super::column::Column;
use super::column_names::{
    COMPLETION_COLUMNS, ColumnMapping, LABEL_COLUMNS, PROMPT_COLUMN_TIERS, SYSTEM_COLUMNS, TOOL_COLUMNS,
    USER_MESSAGE_COLUMNS,
};
use super::error::{DataError, Result};
use super::example::{EpisodeExample, Prompt, PromptExample, SftExample};
use super::input_columns::{append_context, format_context, validate_inputs_included};
use super::preference::{is_undesirable, remove_repeated_prompt};
use super::row::{Row, list_column_names};
use super::token_columns::{apply_loss_mask, parse_input_ids};

/// Converts rows to examples.
#[derive(Default)]
pub struct RowParser<'a> {
    /// The columns that the user named.
    pub columns: ColumnMapping,
    /// Whether a string prompt is a user message instead of raw text.
    pub is_chat: bool,
    /// The system message of chats that have none. It implies `is_chat`.
    pub system_prompt: Option<&'a str>,
    /// Whether the model has a chat template. If so, questions and instructions are user messages regardless of
    /// `is_chat`.
    pub has_chat_template: bool,
    /// The variables of the chat template, which a row can override.
    pub template_variables: Map<String, Value>,
}

impl RowParser<'_> {
    /// Parses the prompt of `row`, with all of its messages.
    pub fn parse_prompt(&self, row: &Row) -> Result<Prompt> {
        let column = self.select_prompt_column(row, |_| true)?;
        let prompt = self.parse_prompt_column(row, column)?;
        validate_inputs_included(&self.columns, row, column.name, &prompt)?;
        Ok(prompt)
    }

    /// Parses `row` for RL. The last assistant message of a conversation is removed, and is the default label.
    pub fn parse_prompt_example(&self, row: &Row) -> Result<PromptExample> {
        let (example, prompt_name) = self.split_prompt_and_label(row)?;
        validate_inputs_included(&self.columns, row, prompt_name, &example.prompt)?;
        Ok(example)
    }

    /// Returns the RL example of `row`, and the name of its prompt column.
    fn split_prompt_and_label<'r>(&'r self, row: &'r Row) -> Result<(PromptExample, &'r str)> {
        // Datasets often repeat the first message of a conversation as `prompt`.
        let column = self
            .select_prompt_column(row, |column| !column.is_conversation() || !column.ends_with_assistant_message())?;
        column.validate_not_blank()?;
        let mut prompt = self.parse_prompt_column(row, column)?;
        let mut label = self.find_label(row)?;
        if let Prompt::Chat(chat) = &mut prompt
            && let Some(assistant_message) = chat.messages.pop_if(|message| is_assistant_message(message))
        {
            if column.name == "prompt" {
                return Err(DataError::PromptEndsWithAssistantMessage);
            }
            if chat.messages.is_empty() {
                return Err(DataError::ChatHasNoPrompt);
            }
            label = label.or(Some(get_content(&assistant_message).into()));
        }
        let is_omitted = |name: &str, value: &Value| {
            name.trim().eq_ignore_ascii_case("prompt") || name == "label" && value.is_null()
        };
        let columns = row
            .iter()
            .filter(|(name, value)| !is_omitted(name, value))
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect();
        Ok((PromptExample { prompt, label: label.unwrap_or_default(), columns }, column.name))
    }

    /// Parses `row` for an environment. The row need not have a prompt.
    pub fn parse_episode_example(&self, row: &Row) -> Result<EpisodeExample> {
        if self.columns.prompt.is_none() && detect_schema(row).is_none() {
            let label = self.find_label(row)?.unwrap_or_default();
            return Ok(EpisodeExample { chat: self.build_chat(row, Vec::new())?, label, columns: row.clone() });
        }
        // The environment can show any column to the model, so none counts as omitted.
        let (PromptExample { prompt, label, columns }, _) = self.split_prompt_and_label(row)?;
        let chat = match prompt {
            Prompt::Chat(chat) => chat,
            Prompt::Text(text) => self.build_chat(row, vec![create_message("user", &text)])?,
            Prompt::Tokens(_) => return Err(DataError::EpisodeWithTokenIds),
        };
        Ok(EpisodeExample { chat, label, columns })
    }

    /// Returns whether `row` marks its completion as one that SFT must not train on.
    pub fn is_undesirable(&self, row: &Row) -> Result<bool> {
        is_undesirable(&self.columns, row)
    }

    /// Parses `row` for SFT.
    pub fn parse_sft_example(&self, row: &Row) -> Result<SftExample> {
        let mapped_completion = self.columns.completion.as_deref();
        let explicit_completion = Column::find_mapped(row, mapped_completion, &["completion"])?;
        let column =
            self.select_prompt_column(row, |column| column.name != "prompt" || explicit_completion.is_some())?;
        // `chosen` can be both the prompt column and the completion column.
        let is_other_column = |completion: &Column| !std::ptr::eq(completion.value, column.value);
        let has_explicit_completion = explicit_completion.as_ref().is_some_and(is_other_column);
        column.validate_not_blank()?;
        if column.name == "text" && !has_explicit_completion {
            let completion = column.parse_text()? + &format_context(&self.columns, row)?;
            validate_inputs_included(&self.columns, row, column.name, &Prompt::Text(completion.clone()))?;
            return Ok(SftExample::Text { prompt: String::new(), completion });
        }
        let completion = Column::find_mapped(row, mapped_completion, &COMPLETION_COLUMNS)?.filter(is_other_column);
        let require_completion =
            || completion.ok_or_else(|| DataError::MissingCompletion { available: list_column_names(row) });
        let prompt = match self.parse_prompt_column(row, column)? {
            Prompt::Text(text) if require_completion()?.parse_messages()?.is_some() => {
                Prompt::Chat(self.build_chat(row, vec![create_message("user", &text)])?)
            }
            prompt => prompt,
        };
        validate_inputs_included(&self.columns, row, column.name, &prompt)?;
        let mut chat = match prompt {
            Prompt::Tokens(tokens) => return apply_loss_mask(row, tokens).map(SftExample::Tokens),
            Prompt::Text(prompt) => {
                return Ok(SftExample::Text { prompt, completion: require_completion()?.parse_text()? });
            }
            Prompt::Chat(chat) => chat,
        };
        let is_complete = chat.messages.last().is_some_and(is_assistant_message)
            || completion.is_none() && chat.messages.iter().any(is_assistant_message);
        let messages = if is_complete && !has_explicit_completion {
            std::mem::take(&mut chat.messages)
        } else {
            let completion = require_completion().map_err(|error| DataError::MissingAssistantMessage(error.into()))?;
            match completion.parse_messages()? {
                Some(messages) => remove_repeated_prompt(&mut chat.messages, messages)?,
                None => vec![create_message("assistant", &completion.parse_text()?)],
            }
        };
        append_trained_messages(chat, messages)
    }

    /// Selects the column that holds the prompt. If a tier has several, exactly one must satisfy `is_preferred`.
    fn select_prompt_column<'r>(&'r self, row: &'r Row, is_preferred: impl Fn(Column) -> bool) -> Result<Column<'r>> {
        if let Some(name) = &self.columns.prompt {
            let column = Column::find_mapped(row, Some(name), &[])?;
            return column.ok_or_else(|| DataError::EmptyColumn { name: name.clone() });
        }
        let Some(schema) = detect_schema(row) else {
            return Err(DataError::MissingPrompt { available: list_column_names(row) });
        };
        let candidates: Vec<Column> =
            PROMPT_COLUMN_TIERS[schema.tier].iter().filter_map(|name| Column::find_non_null(row, name)).collect();
        match candidates[..] {
            [] => Err(DataError::EmptyColumn { name: schema.prompt_column.into() }),
            [column] => Ok(column),
            [first, second, ..] => {
                let mut preferred = candidates.iter().filter(|column| !column.is_blank() && is_preferred(**column));
                match (preferred.next(), preferred.next()) {
                    (Some(&column), None) => Ok(column),
                    _ => Err(DataError::AmbiguousPrompt { first: first.name.into(), second: second.name.into() }),
                }
            }
        }
    }

    fn parse_prompt_column(&self, row: &Row, column: Column) -> Result<Prompt> {
        let context = format_context(&self.columns, row)?;
        if column.name == "input_ids" {
            append_context(&mut [], &context)?;
            return parse_input_ids(row, column).map(Prompt::Tokens);
        }
        if let Some(mut messages) = column.parse_messages()? {
            append_context(&mut messages, &context)?;
            return self.build_chat(row, messages).map(Prompt::Chat);
        }
        if column.name == "chosen" && self.columns.prompt.is_none() {
            return Err(DataError::MissingPrompt { available: list_column_names(row) });
        }
        let mut text = column.parse_text()?;
        let mut messages = Vec::new();
        if column.name == "instruction" {
            if let Some(input) = self.find_default_column(row, &["input"]) {
                text = format!("{text}\n{}", input.parse_text()?);
            }
            if let Some(history) = self.find_default_column(row, &["history"]) {
                for [user_text, assistant_text] in
                    history.parse_json::<Vec<[String; 2]>>("a list of pairs of strings")?
                {
                    messages.extend([create_message("user", &user_text), create_message("assistant", &assistant_text)]);
                }
            }
        }
        text += &context;
        let is_chat = self.is_chat
            || self.has_chat_template && USER_MESSAGE_COLUMNS.contains(&column.name)
            || self.find_system_prompt(row)?.is_some()
            || !messages.is_empty();
        if !is_chat {
            return Ok(Prompt::Text(text));
        }
        messages.push(create_message("user", &text));
        self.build_chat(row, messages).map(Prompt::Chat)
    }

    /// Combines `messages` with the system prompt, the tools and the template variables.
    fn build_chat(&self, row: &Row, mut messages: Vec<Value>) -> Result<Chat> {
        if let Some(system_prompt) = self.find_system_prompt(row)?
            && messages.first().is_none_or(|message| !tokenizer::is_system_message(message))
        {
            messages.insert(0, create_message("system", &system_prompt));
        }
        let mut chat = Chat { messages, variables: self.template_variables.clone() };
        if let Some(column) = Column::find_non_null(row, "chat_template_kwargs") {
            chat.add_variables(column.name, column.value)?;
        }
        if let Some(column) = self.find_optional_column(row, self.columns.tools.as_deref(), &TOOL_COLUMNS)? {
            match column.name {
                "functions" => chat.add_functions(column.name, column.value)?,
                _ => chat.set_tools(column.name, column.value)?,
            }
        }
        Ok(chat)
    }

    fn find_system_prompt(&self, row: &Row) -> Result<Option<String>> {
        match self.find_optional_column(row, self.columns.system.as_deref(), &SYSTEM_COLUMNS)? {
            Some(column) if column.value[0].is_object() => Ok(Some(tokenizer::parse_text_content(column.value)?)),
            Some(column) if !column.is_blank() => column.parse_text().map(Some),
            _ => Ok(self.system_prompt.map(str::to_owned)),
        }
    }

    /// Finds the column `mapped_name`, which must exist, or without one a column of `default_names`.
    fn find_optional_column<'r>(
        &self,
        row: &'r Row,
        mapped_name: Option<&'r str>,
        default_names: &[&'r str],
    ) -> Result<Option<Column<'r>>> {
        match mapped_name {
            Some(_) => Column::find_mapped(row, mapped_name, &[]),
            None => Ok(self.find_default_column(row, default_names)),
        }
    }

    /// Finds the first column of `names` that is not blank, and to which `data.columns` assigns no other role.
    fn find_default_column<'r>(&self, row: &'r Row, names: &[&'r str]) -> Option<Column<'r>> {
        let mut columns = names.iter().filter_map(|name| Column::find_non_blank(row, name));
        columns.find(|column| !self.columns.has_explicit_role(column.name))
    }

    fn find_label(&self, row: &Row) -> Result<Option<Value>> {
        Column::find_mapped(row, self.columns.label.as_deref(), &LABEL_COLUMNS)?.map(parse_label).transpose()
    }
}

/// The schema of a row, identified by its prompt column.
#[derive(Clone, Copy)]
pub struct RowSchema {
    /// The index in `PROMPT_COLUMN_TIERS`.
    pub tier: usize,
    pub prompt_column: &'static str,
}

/// Detects the schema of `row`. A row whose prompt column is missing can match a later tier than the others of its file.
pub fn detect_schema(row: &Row) -> Option<RowSchema> {
    PROMPT_COLUMN_TIERS.iter().enumerate().find_map(|(tier, names)| {
        let prompt_column = names.iter().find(|name| Column::find_nullable(row, name).is_some())?;
        Some(RowSchema { tier, prompt_column })
    })
}

/// Returns the content of the last message of a chat, the final result of a GSM8K solution, or else the value itself.
fn parse_label(column: Column) -> Result<Value> {
    if column.value[0]["role"].is_string()
        && let Some(message) = column.parse_messages()?.and_then(|mut messages| messages.pop())
    {
        return Ok(get_content(&message).into());
    }
    let solution = column.value.as_str().filter(|_| column.name == "answer");
    let Some((_, result)) = solution.and_then(|text| text.rsplit_once("#### ")) else {
        return Ok(column.value.clone());
    };
    let result = result.trim();
    let number = result.replace(',', "");
    Ok(if number.parse::<f64>().is_ok() { number.into() } else { result.into() })
}

/// Appends `messages` to `chat`. Only the assistant messages among `messages` are trained.
fn append_trained_messages(mut chat: Chat, messages: Vec<Value>) -> Result<SftExample> {
    let mut trained_indices = Vec::new();
    for message in messages {
        // An assistant message at the start of a chat has no prompt.
        if is_trained_message(&message)? && !chat.messages.is_empty() {
            trained_indices.push(chat.messages.len());
        }
        chat.messages.push(message);
    }
    if trained_indices.is_empty() {
        return Err(DataError::NoTrainedMessages);
    }
    Ok(SftExample::Chat { chat, trained_indices })
}
