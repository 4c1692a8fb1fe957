//! `/v1/completions` and `/v1/chat/completions`.

use engine::SampledToken;
use protocol::openai::{
    ChatLogprob, ChatMessage, Choice, ChoiceContent, CompletionResponse, FinishReason, Logprobs, TokenIds, Usage,
};
use serde_json::{Map, Value, json};
use tokenizer::{Chat, parse_messages};

use super::api_protocol::ApiProtocol;
use crate::api_error::{ApiError, Result};
use crate::generation::Generation;
use crate::request_fields::RequestFields;
use crate::request_parser::{ParsedRequest, PromptRequest, RequestParser};
use crate::response_body::format_json;
use crate::sample_output::{SampleOutput, StopCondition};

/// OpenAI's default for text completions. A chat completion is limited by the context and `max_new_tokens`.
const DEFAULT_TEXT_MAX_TOKENS: usize = 16;

pub type TextCompletions = OpenAiCompletions<false>;
pub type ChatCompletions = OpenAiCompletions<true>;

pub struct OpenAiCompletions<const IS_CHAT: bool> {
    return_logprobs: bool,
    /// An extension of vLLM.
    return_token_ids: bool,
    stream_usage: bool,
}

/// The fields that differ between the two endpoints.
struct EndpointFields {
    prompts: Vec<Vec<u32>>,
    /// `None` if the response has no log-probabilities.
    top_logprob_count: Option<usize>,
    max_tokens: Option<usize>,
    default_max_tokens: usize,
}

impl<const IS_CHAT: bool> ApiProtocol for OpenAiCompletions<IS_CHAT> {
    fn parse_request(
        parser: &RequestParser,
        max_sequence_length: usize,
        mut fields: RequestFields,
    ) -> Result<(ParsedRequest, Self)> {
        parser.require_tokenizer()?;
        let adapter_name = parse_adapter_name(&mut fields, &parser.model_name)?;
        let EndpointFields { prompts, top_logprob_count, max_tokens, default_max_tokens } = match IS_CHAT {
            true => parse_chat_fields(parser, adapter_name.as_deref(), &mut fields)?,
            false => parse_text_fields(parser, &mut fields)?,
        };
        parser.generation_config.apply_defaults(&mut fields);
        let mut options =
            parser.parse_sampling_options(&mut fields, "seed", default_max_tokens, top_logprob_count.unwrap_or(0))?;
        options.max_tokens = max_tokens;
        let protocol = Self {
            return_logprobs: top_logprob_count.is_some(),
            return_token_ids: fields.take_flag("return_token_ids")?,
            stream_usage: parse_include_usage(&mut fields)?,
        };
        let is_streaming = fields.take_flag("stream")?;
        fields.ignore_keys(&["user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"]);
        fields.reject_unknown_keys()?;
        let prompts = prompts.into_iter().enumerate().map(|(seed_index, tokens)| PromptRequest {
            tokens,
            options: options.clone(),
            seed_index,
        });
        Ok((parser.build_request(prompts, max_sequence_length, adapter_name, is_streaming)?, protocol))
    }

    fn needs_text_offsets(&self) -> bool {
        !IS_CHAT && self.return_logprobs
    }

    fn format_envelope(&self, generation: &Generation) -> (String, String) {
        let mut prefix = Self::format_completion(generation, false, Vec::new(), Some(compute_usage(generation)));
        // The only field after `choices` is `usage`, which has no array.
        let suffix = prefix.split_off(prefix.rfind(']').expect("`choices` is an array"));
        (prefix, suffix)
    }

    fn format_sample(&self, generation: &Generation, sample_index: usize) -> String {
        format_json(&self.create_choice(generation, sample_index, false))
    }

    fn format_chunk(&self, generation: &Generation, sample_index: usize) -> String {
        Self::format_completion(generation, true, vec![self.create_choice(generation, sample_index, true)], None)
    }

    fn format_final_chunk(&self, generation: &Generation) -> Option<String> {
        self.stream_usage
            .then(|| Self::format_completion(generation, true, Vec::new(), Some(compute_usage(generation))))
    }
}

impl<const IS_CHAT: bool> OpenAiCompletions<IS_CHAT> {
    fn format_completion(
        generation: &Generation,
        is_chunk: bool,
        choices: Vec<Choice>,
        usage: Option<Usage>,
    ) -> String {
        let version = &generation.policy_version;
        format_json(&CompletionResponse {
            id: format!("{}-{}", if IS_CHAT { "chatcmpl" } else { "cmpl" }, generation.id),
            object: match (IS_CHAT, is_chunk) {
                (true, true) => "chat.completion.chunk",
                (true, false) => "chat.completion",
                (false, _) => "text_completion",
            },
            created: generation.created_timestamp,
            model: version.adapter_name.as_ref().unwrap_or(&generation.parser().model_name),
            system_fingerprint: version.checksum.as_deref(),
            choices,
            usage,
        })
    }

    /// Creates a choice from the unsent part of the sample at `index`.
    fn create_choice<'a>(&self, generation: &'a Generation, index: usize, is_chunk: bool) -> Choice<'a> {
        let sample = &generation.samples[index];
        let is_first_chunk = sample.sent_token_count == 0;
        let text = sample.get_unsent_text();
        let message = ChatMessage { role: is_first_chunk.then_some("assistant"), content: text };
        let create_logprobs = if IS_CHAT { create_chat_logprobs } else { create_text_logprobs };
        Choice {
            index,
            finish_reason: sample.stop_condition.as_ref().map(|condition| match condition {
                StopCondition::Token(_) | StopCondition::String(_) => FinishReason::Stop,
                StopCondition::Length => FinishReason::Length,
            }),
            content: match (IS_CHAT, is_chunk) {
                (true, true) => ChoiceContent::Delta(message),
                (true, false) => ChoiceContent::Message(message),
                (false, _) => ChoiceContent::Text(text),
            },
            logprobs: self.return_logprobs.then(|| create_logprobs(generation.parser(), sample)),
            token_ids: self.return_token_ids.then(|| TokenIds {
                token_ids: sample.get_unsent_tokens().iter().map(|token| token.id).collect(),
                prompt_token_ids: is_first_chunk.then_some(&sample.prompt),
            }),
        }
    }
}

fn parse_text_fields(parser: &RequestParser, fields: &mut RequestFields) -> Result<EndpointFields> {
    fields.require_disabled("echo", false)?;
    fields.require_disabled("best_of", 1)?;
    fields.require_disabled("suffix", "")?;
    let prompt = fields.take_value("prompt").ok_or(ApiError::MissingField { key: "prompt" })?;
    Ok(EndpointFields {
        prompts: parser.parse_prompts("prompt", prompt)?.prompts,
        top_logprob_count: fields.take_optional("logprobs")?,
        max_tokens: fields.take_optional("max_tokens")?,
        default_max_tokens: DEFAULT_TEXT_MAX_TOKENS,
    })
}

fn parse_chat_fields(
    parser: &RequestParser,
    adapter_name: Option<&str>,
    fields: &mut RequestFields,
) -> Result<EndpointFields> {
    fields.require_disabled("response_format", json!({"type": "text"}))?;
    fields.require_disabled("tool_choice", "auto")?;
    fields.require_disabled("function_call", "auto")?;
    fields.require_disabled("parallel_tool_calls", true)?;
    let max_tokens = fields.take_optional("max_completion_tokens")?.or(fields.take_optional("max_tokens")?);
    let return_logprobs = fields.take_flag("logprobs")?;
    let top_logprob_count = fields.take_optional("top_logprobs")?.unwrap_or(0);
    if top_logprob_count > 0 && !return_logprobs {
        return Err(ApiError::InvalidFieldValue { key: "logprobs", expected: "true if `top_logprobs` is set" });
    }

    let messages: Vec<Value> = fields.take_required("messages")?;
    if messages.is_empty() {
        return Err(ApiError::InvalidFieldValue { key: "messages", expected: "a non-empty list" });
    }
    let mut chat = Chat { messages: parse_messages(&messages)?, variables: Map::new() };
    if let Some(variables) = fields.take_value("chat_template_kwargs") {
        chat.add_variables("chat_template_kwargs", &variables)?;
    }
    if let Some(tools) = fields.take_value("tools") {
        chat.set_tools("tools", &tools)?;
    }
    if let Some(functions) = fields.take_value("functions") {
        chat.add_functions("functions", &functions)?;
    }
    let adapter_tokenizer = adapter_name.and_then(|name| parser.adapter_tokenizers.get_tokenizer(name));
    let tokenizer = adapter_tokenizer.as_deref().unwrap_or(parser.require_tokenizer()?);
    Ok(EndpointFields {
        prompts: vec![tokenizer.encode_chat(&chat.messages, &chat.variables, true)?],
        top_logprob_count: return_logprobs.then_some(top_logprob_count),
        max_tokens,
        default_max_tokens: parser.generation_config.max_new_tokens.unwrap_or(usize::MAX),
    })
}

/// Takes `stream_options`, and returns its `include_usage`.
fn parse_include_usage(fields: &mut RequestFields) -> Result<bool> {
    let Some(value) = fields.take_value("stream_options") else { return Ok(false) };
    let mut stream_options = RequestFields::from_value("`stream_options`", value)?;
    let include_usage = stream_options.take_flag("include_usage")?;
    stream_options.ignore_keys(&["include_obfuscation"]);
    stream_options.reject_unknown_keys()?;
    Ok(include_usage)
}

/// Takes `model`, which is `model_name`, an adapter's name, or as in SGLang both joined by a colon.
fn parse_adapter_name(fields: &mut RequestFields, model_name: &str) -> Result<Option<String>> {
    let name = fields.take_optional::<String>("model")?.filter(|name| name != model_name);
    Ok(name.map(|name| name.strip_prefix(&format!("{model_name}:")).unwrap_or(&name).to_owned()))
}

fn create_chat_logprobs(parser: &RequestParser, sample: &SampleOutput) -> Logprobs {
    let create_entry = |token_id: u32, logprob: f32, top_logprobs| {
        let bytes = parser.get_token_bytes(token_id);
        ChatLogprob { token: String::from_utf8_lossy(&bytes).into_owned(), logprob, bytes, top_logprobs }
    };
    let convert_token = |token: &SampledToken| {
        let top_logprobs = token.top_logprobs.iter().map(|&(id, logprob)| create_entry(id, logprob, None)).collect();
        create_entry(token.id, token.logprob, Some(top_logprobs))
    };
    Logprobs::Chat { content: sample.get_unsent_tokens().iter().map(convert_token).collect() }
}

fn create_text_logprobs(parser: &RequestParser, sample: &SampleOutput) -> Logprobs {
    // Token texts are keys, so those of incomplete characters must be distinct. This is OpenAI's notation.
    let format_token = |token_id: u32| {
        String::from_utf8(parser.get_token_bytes(token_id))
            .unwrap_or_else(|error| format!("bytes:{}", error.as_bytes().escape_ascii()))
    };
    let collect_top_logprobs = |token: &SampledToken| {
        let entries = token.top_logprobs.iter().copied().chain([(token.id, token.logprob)]);
        entries.map(|(id, logprob)| (format_token(id), logprob.into())).collect()
    };
    let tokens = sample.get_unsent_tokens();
    Logprobs::Text {
        tokens: tokens.iter().map(|token| format_token(token.id)).collect(),
        token_logprobs: tokens.iter().map(|token| token.logprob).collect(),
        top_logprobs: tokens.iter().map(collect_top_logprobs).collect(),
        text_offset: sample.text_offsets[sample.sent_token_count..].to_vec(),
    }
}

fn compute_usage(generation: &Generation) -> Usage {
    let prompt_tokens = generation.prompt_token_count;
    let completion_tokens = generation.count_completion_tokens();
    Usage { prompt_tokens, completion_tokens, total_tokens: prompt_tokens + completion_tokens }
}
