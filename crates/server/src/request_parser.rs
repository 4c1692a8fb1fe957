//! The parts of a generation request that all endpoints share: prompts, sampling options and their validation.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use common::RngKey;
use engine::{AdapterId, GenerationRequest, SamplingParams, validate_tokens};
use model::ModelConfig;
use serde_json::{Number, Value, json};
use tokenizer::{ChatTokenizer, get_stop_token_ids};

use crate::adapter_tokenizers::AdapterTokenizers;
use crate::api_error::{ApiError, Result};
use crate::generation_config::GenerationConfig;
use crate::request_fields::{RequestFields, deserialize_field};
use crate::sample_output::DetokenizationOptions;

const MAX_TOP_LOGPROBS: usize = 20;
const MAX_STOP_STRINGS: usize = 32;
const MAX_STOP_STRING_BYTES: usize = 256;
const MAX_STOP_TOKEN_IDS: usize = 256;

/// A validated generation request of any endpoint.
pub struct ParsedRequest {
    /// `None` selects the model that the server started with.
    pub adapter_name: Option<String>,
    /// The samples of all prompts, grouped by prompt.
    pub samples: Vec<SampleRequest>,
    /// The total length of the prompts, each counted once.
    pub prompt_token_count: usize,
    pub is_streaming: bool,
}

pub struct SampleRequest {
    /// The request for the engine. The engine loop sets its `adapter`.
    pub generation: GenerationRequest,
    pub detokenization: DetokenizationOptions,
}

/// The options for the samples of one prompt.
#[derive(Clone)]
pub struct SamplingOptions {
    sample_count: usize,
    sampling_params: Arc<SamplingParams>,
    detokenization: DetokenizationOptions,
    /// The root of the RNG keys, as in `halfbyte generate`.
    pub seed_key: Option<RngKey>,
    /// The RNG key of a single sample, instead of `seed_key`.
    pub sample_key: Option<RngKey>,
    pub max_tokens: Option<usize>,
    /// The fallback for `max_tokens`. Unlike an explicit value, it is clamped to the remaining context.
    default_max_tokens: usize,
}

/// A prompt with its options.
pub struct PromptRequest {
    pub tokens: Vec<u32>,
    pub options: SamplingOptions,
    /// The index among the prompts that share `options`, which is folded into the seed.
    pub seed_index: usize,
}

/// The prompts in one field of a request.
pub struct PromptList {
    pub prompts: Vec<Vec<u32>>,
    /// Whether the field is a list of prompts instead of a single one.
    pub is_batch: bool,
}

/// Tokenizes and validates requests for one model.
pub struct RequestParser {
    pub model_name: String,
    pub model_config: ModelConfig,
    pub tokenizer: Option<ChatTokenizer>,
    pub adapter_tokenizers: AdapterTokenizers,
    pub generation_config: GenerationConfig,
    /// The maximum number of samples in one request.
    pub max_sample_count: usize,
}

impl RequestParser {
    pub fn require_tokenizer(&self) -> Result<&ChatTokenizer> {
        self.tokenizer.as_ref().ok_or(ApiError::MissingTokenizer)
    }

    /// Returns the bytes of `token`, or none if the tokenizer does not know it.
    pub fn get_token_bytes(&self, token: u32) -> Vec<u8> {
        self.tokenizer.as_ref().map(|tokenizer| tokenizer.get_token_bytes(token)).unwrap_or_default()
    }

    /// Parses the `value` of the field `key`: a text, a list of token ids, or a list of either.
    pub fn parse_prompts(&self, key: &'static str, value: Value) -> Result<PromptList> {
        let parse_prompt = |value: Value| match value {
            Value::String(text) => Ok(self.require_tokenizer()?.encode_text(&text, true)?),
            token_ids => deserialize_field(key, token_ids),
        };
        match value {
            Value::Array(prompts) if prompts.first().is_some_and(|first| !first.is_number()) => {
                self.validate_sample_count(prompts.len())?;
                Ok(PromptList {
                    prompts: prompts.into_iter().map(parse_prompt).collect::<Result<_>>()?,
                    is_batch: true,
                })
            }
            prompt => Ok(PromptList { prompts: vec![parse_prompt(prompt)?], is_batch: false }),
        }
    }

    /// Takes the fields that have the same key in OpenAI's and SGLang's API, and the seed in the field `seed_field`.
    pub fn parse_sampling_options(
        &self,
        fields: &mut RequestFields,
        seed_field: &'static str,
        default_max_tokens: usize,
        top_logprob_count: usize,
    ) -> Result<SamplingOptions> {
        let sample_count = fields.take_optional("n")?.unwrap_or(1);
        if sample_count == 0 {
            return Err(ApiError::InvalidFieldValue { key: "n", expected: "at least 1" });
        }
        let convert_seed = |seed: Number| {
            let bits = seed.as_u64().or(seed.as_i64().map(i64::cast_unsigned));
            bits.map(RngKey::new).ok_or(ApiError::InvalidFieldValue { key: seed_field, expected: "an integer" })
        };
        Ok(SamplingOptions {
            sample_count,
            sampling_params: self.parse_sampling_params(fields, top_logprob_count)?.into(),
            detokenization: self.parse_detokenization_options(fields)?,
            seed_key: fields.take_optional(seed_field)?.map(convert_seed).transpose()?,
            sample_key: None,
            max_tokens: None,
            default_max_tokens,
        })
    }

    /// Validates `prompts` and expands each into its samples.
    pub fn build_request(
        &self,
        prompts: impl IntoIterator<Item = PromptRequest>,
        max_sequence_length: usize,
        adapter_name: Option<String>,
        is_streaming: bool,
    ) -> Result<ParsedRequest> {
        let mut samples = Vec::new();
        let mut prompt_token_count = 0;
        for PromptRequest { tokens, options, seed_index } in prompts {
            self.validate_sample_count(samples.len().saturating_add(options.sample_count))?;
            if options.sample_key.is_some() && (options.sample_count > 1 || seed_index > 0) {
                return Err(ApiError::InvalidFieldValue { key: "sampling_key", expected: "used for one sample only" });
            }
            validate_tokens(&self.model_config, &tokens, 1).map_err(ApiError::InvalidPrompt)?;
            let max_tokens = resolve_max_tokens(&options, tokens.len(), max_sequence_length)?;
            let seed_key = options.seed_key.unwrap_or_else(|| RngKey::new(RandomState::new().hash_one(())));
            let group_key = seed_key.fold_in(seed_index as u64);
            prompt_token_count += tokens.len();
            let prompt: Arc<[u32]> = tokens.into();
            samples.extend((0..options.sample_count).map(|sample_index| SampleRequest {
                generation: GenerationRequest {
                    adapter: AdapterId::BASE,
                    prompt: prompt.clone(),
                    max_tokens,
                    sampling_params: options.sampling_params.clone(),
                    rng_key: options.sample_key.unwrap_or(group_key.fold_in_sample(sample_index, 0)),
                },
                detokenization: options.detokenization.clone(),
            }));
        }
        Ok(ParsedRequest { adapter_name, samples, prompt_token_count, is_streaming })
    }

    fn parse_sampling_params(&self, fields: &mut RequestFields, top_logprob_count: usize) -> Result<SamplingParams> {
        fields.require_disabled("frequency_penalty", 0)?;
        fields.require_disabled("presence_penalty", 0)?;
        fields.require_disabled("repetition_penalty", 1)?;
        fields.require_disabled("min_p", 0)?;
        fields.require_disabled("logit_bias", json!({}))?;
        if top_logprob_count > MAX_TOP_LOGPROBS {
            return Err(ApiError::TooManyTopLogprobs { count: top_logprob_count, max_count: MAX_TOP_LOGPROBS });
        }
        let top_k: i64 = fields.take_optional("top_k")?.unwrap_or(0);
        if top_k < -1 {
            return Err(ApiError::InvalidFieldValue { key: "top_k", expected: "at least 1, or -1 for all tokens" });
        }
        let mut stop_token_ids = fields.take_list("stop_token_ids", MAX_STOP_TOKEN_IDS)?;
        if !fields.take_flag("ignore_eos")? {
            stop_token_ids.extend(get_stop_token_ids(self.tokenizer.as_ref(), &self.model_config.eos_token_ids));
        }
        let sampling_params = SamplingParams {
            temperature: fields.take_optional("temperature")?.unwrap_or(1.0),
            top_p: fields.take_optional("top_p")?.unwrap_or(1.0),
            top_k: top_k.max(0) as usize,
            stop_token_ids,
            top_logprob_count,
        };
        sampling_params.validate_values()?;
        Ok(sampling_params)
    }

    fn parse_detokenization_options(&self, fields: &mut RequestFields) -> Result<DetokenizationOptions> {
        let mut stop_strings = fields.take_strings("stop", MAX_STOP_STRINGS, MAX_STOP_STRING_BYTES)?;
        stop_strings.retain(|stop_string| !stop_string.is_empty());
        if !stop_strings.is_empty() {
            self.require_tokenizer()?;
        }
        Ok(DetokenizationOptions {
            stop_strings: stop_strings.into(),
            include_stop: fields.take_flag("no_stop_trim")?,
            skip_special_tokens: fields.take_optional("skip_special_tokens")?.unwrap_or(true),
        })
    }

    fn validate_sample_count(&self, sample_count: usize) -> Result<()> {
        if sample_count > self.max_sample_count {
            return Err(ApiError::TooManySamples { capacity: self.max_sample_count });
        }
        Ok(())
    }
}

fn resolve_max_tokens(options: &SamplingOptions, prompt_length: usize, max_sequence_length: usize) -> Result<usize> {
    let remaining_length = max_sequence_length.saturating_sub(prompt_length);
    let max_tokens = options.max_tokens.unwrap_or(options.default_max_tokens.min(remaining_length).max(1));
    if max_tokens == 0 {
        return Err(ApiError::ZeroMaxTokens);
    }
    if max_tokens > remaining_length {
        return Err(ApiError::SequenceTooLong { prompt_length, max_tokens, max_sequence_length });
    }
    Ok(max_tokens)
}
