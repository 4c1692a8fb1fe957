//! SGLang's `/generate`.

use common::RngKey;
use engine::SampledToken;
use protocol::sglang::{FinishReason, GenerateResponse, MetaInfo, TokenLogprob};
use serde_json::{Value, json};

use super::api_protocol::ApiProtocol;
use crate::api_error::{ApiError, Result};
use crate::generation::Generation;
use crate::request_fields::RequestFields;
use crate::request_parser::{ParsedRequest, PromptList, PromptRequest, RequestParser, SamplingOptions};
use crate::response_body::format_json;
use crate::sample_output::StopCondition;

const DEFAULT_MAX_TOKENS: usize = 128;
const MAX_REQUEST_ID_BYTES: usize = 256;

pub struct SglangGenerate {
    /// Whether the response is a list.
    is_batch: bool,
    return_logprobs: bool,
    return_token_texts: bool,
    /// The client's `rid`: one per sample, one for all samples, or none.
    request_ids: Vec<String>,
}

impl ApiProtocol for SglangGenerate {
    fn parse_request(
        parser: &RequestParser,
        max_sequence_length: usize,
        mut fields: RequestFields,
    ) -> Result<(ParsedRequest, Self)> {
        let PromptList { prompts, is_batch } = match (fields.take_value("input_ids"), fields.take_value("text")) {
            (Some(token_ids), None) => parser.parse_prompts("input_ids", token_ids)?,
            (None, Some(text)) => parser.parse_prompts("text", text)?,
            _ => return Err(ApiError::AmbiguousPrompt),
        };
        let return_logprobs = fields.take_flag("return_logprob")?;
        let top_logprob_count = fields.take_optional("top_logprobs_num")?.filter(|_| return_logprobs).unwrap_or(0);
        let sampling_params = fields.take_value("sampling_params").unwrap_or(json!({}));
        let prompts = attach_sampling_options(parser, prompts, sampling_params, top_logprob_count)?;
        fields.require_disabled("logprob_start_len", -1)?;
        fields.require_disabled("return_routed_experts", false)?;
        fields.require_disabled("return_hidden_states", false)?;
        let adapter_name = fields.take_optional("lora_path")?;
        let is_streaming = fields.take_flag("stream")?;
        let request_ids = fields.take_strings("rid", parser.max_sample_count, MAX_REQUEST_ID_BYTES)?;
        let return_token_texts = fields.take_flag("return_text_in_logprobs")?;
        fields.ignore_keys(&["log_metrics", "priority"]);
        fields.reject_unknown_keys()?;

        let request = parser.build_request(prompts, max_sequence_length, adapter_name, is_streaming)?;
        if request_ids.len() > 1 && request_ids.len() != request.samples.len() {
            return Err(ApiError::InvalidFieldValue {
                key: "rid",
                expected: "a string, or a list with one per sample",
            });
        }
        let is_batch = is_batch || request.samples.len() > 1;
        Ok((request, Self { is_batch, return_logprobs, return_token_texts, request_ids }))
    }

    fn format_envelope(&self, _generation: &Generation) -> (String, String) {
        if self.is_batch { ("[".into(), "]".into()) } else { Default::default() }
    }

    fn format_sample(&self, generation: &Generation, sample_index: usize) -> String {
        format_json(&self.create_response(generation, sample_index))
    }

    fn format_chunk(&self, generation: &Generation, sample_index: usize) -> String {
        format_json(&GenerateResponse { index: Some(sample_index), ..self.create_response(generation, sample_index) })
    }
}

impl SglangGenerate {
    /// Returns all output of the sample at `sample_index` so far; SGLang's streams are cumulative.
    fn create_response(&self, generation: &Generation, sample_index: usize) -> GenerateResponse {
        let sample = &generation.samples[sample_index];
        let version = &generation.policy_version;
        let create_logprob = |token_id: u32, logprob: f32| {
            let get_text = || String::from_utf8_lossy(&generation.parser().get_token_bytes(token_id)).into_owned();
            TokenLogprob(logprob, token_id, self.return_token_texts.then(get_text))
        };
        let collect_top_logprobs = |token: &SampledToken| {
            token.top_logprobs.iter().map(|&(id, logprob)| create_logprob(id, logprob)).collect()
        };
        let has_top_logprobs = sample.tokens.first().is_some_and(|token| !token.top_logprobs.is_empty());
        let meta_info = MetaInfo {
            id: self.request_ids.get(sample_index).or(self.request_ids.first()).unwrap_or(&generation.id).clone(),
            finish_reason: sample.stop_condition.as_ref().map(|condition| match condition {
                StopCondition::Token(token_id) => FinishReason::Stop { matched: json!(token_id) },
                StopCondition::String(stop_string) => FinishReason::Stop { matched: json!(stop_string) },
                StopCondition::Length => FinishReason::Length { length: sample.tokens.len() },
            }),
            prompt_tokens: sample.prompt.len(),
            completion_tokens: sample.tokens.len(),
            weight_version: Some(version.weight_version.clone()),
            lora_name: version.adapter_name.clone(),
            checksum: version.checksum.clone(),
            output_token_logprobs: self
                .return_logprobs
                .then(|| sample.tokens.iter().map(|token| create_logprob(token.id, token.logprob)).collect()),
            output_top_logprobs: has_top_logprobs.then(|| sample.tokens.iter().map(collect_top_logprobs).collect()),
        };
        let output_ids = sample.tokens.iter().map(|token| token.id).collect();
        GenerateResponse { text: sample.get_text().to_owned(), output_ids, meta_info, index: None }
    }
}

/// Pairs `prompts` with `sampling_params`, which is one object for all prompts or a list with one per prompt.
fn attach_sampling_options(
    parser: &RequestParser,
    prompts: Vec<Vec<u32>>,
    sampling_params: Value,
    top_logprob_count: usize,
) -> Result<Vec<PromptRequest>> {
    let parse_options = |value| {
        let fields = RequestFields::from_value("`sampling_params`", value)?;
        parse_sampling_options(parser, fields, top_logprob_count)
            .map_err(|error| error.with_parent_key("sampling_params"))
    };
    match sampling_params {
        Value::Array(values) if values.len() == prompts.len() => prompts
            .into_iter()
            .zip(values)
            .map(|(tokens, value)| Ok(PromptRequest { tokens, options: parse_options(value)?, seed_index: 0 }))
            .collect(),
        Value::Array(_) => Err(ApiError::InvalidFieldValue {
            key: "sampling_params",
            expected: "an object, or a list with one per prompt",
        }),
        value => {
            let options = parse_options(value)?;
            let create_request = |(seed_index, tokens)| PromptRequest { tokens, options: options.clone(), seed_index };
            Ok(prompts.into_iter().enumerate().map(create_request).collect())
        }
    }
}

fn parse_sampling_options(
    parser: &RequestParser,
    mut fields: RequestFields,
    top_logprob_count: usize,
) -> Result<SamplingOptions> {
    let mut options =
        parser.parse_sampling_options(&mut fields, "sampling_seed", DEFAULT_MAX_TOKENS, top_logprob_count)?;
    options.max_tokens = fields.take_optional("max_new_tokens")?;
    options.sample_key = fields.take_optional("sampling_key")?.map(RngKey::from_bits);
    if options.sample_key.is_some() && options.seed_key.is_some() {
        return Err(ApiError::ConflictingFields { first: "sampling_key", second: "sampling_seed" });
    }
    fields.require_disabled("min_new_tokens", 0)?;
    fields.ignore_keys(&["spaces_between_special_tokens", "stream_interval"]);
    fields.reject_unknown_keys()?;
    Ok(options)
}
