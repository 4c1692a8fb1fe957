//! Tokenizes texts with a common prefix, such as the renderings of one chat, in time proportional to their suffixes.
//!
//! A tokenizer first splits a text at its special tokens, so the text after one cannot change any token before it.

use std::collections::BTreeSet;

use common::common_prefix_length;

use crate::error::Result;
use crate::tokenizer::ChatTokenizer;

/// An occurrence of a special token, at which tokenization can restart.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Boundary {
    start_byte: usize,
    token_index: usize,
    end_byte: usize,
}

struct SpecialToken {
    id: u32,
    text: String,
}

/// A tokenizer that reuses the tokens of the previous text.
pub struct PrefixCachedEncoder<'a> {
    tokenizer: &'a ChatTokenizer,
    special_tokens: Vec<SpecialToken>,
    cached_text: String,
    cached_tokens: Vec<u32>,
    /// The boundaries in `cached_text`, in ascending order.
    boundaries: Vec<Boundary>,
}

impl<'a> PrefixCachedEncoder<'a> {
    /// Creates an encoder that restarts at those of `candidate_ids` that are special tokens.
    pub fn new(tokenizer: &'a ChatTokenizer, candidate_ids: &[u32]) -> Result<Self> {
        let mut special_tokens = Vec::new();
        for &id in BTreeSet::from_iter(candidate_ids) {
            if tokenizer.decode_tokens(&[id], true)?.is_empty() {
                special_tokens.push(SpecialToken { id, text: tokenizer.decode_tokens(&[id], false)? });
            }
        }
        Ok(Self {
            tokenizer,
            special_tokens,
            cached_text: String::new(),
            cached_tokens: Vec::new(),
            boundaries: Vec::new(),
        })
    }

    /// Returns the same tokens as [`ChatTokenizer::encode_text`] without `add_special_tokens`.
    pub fn encode_text(&mut self, text: &str) -> Result<Vec<u32>> {
        // Whether a special token matches can depend on the next character, so that must be in the common prefix too.
        let prefix_length = common_prefix_length(self.cached_text.as_bytes(), text.as_bytes());
        let is_reusable = |boundary: &Boundary| boundary.end_byte + char::MAX_LEN_UTF8 <= prefix_length;
        self.boundaries.truncate(self.boundaries.partition_point(is_reusable));
        let restart = self.boundaries.pop().unwrap_or_default();
        let suffix = &text[restart.start_byte..];
        let suffix_tokens = self.tokenizer.encode_text(suffix, false)?;

        let reused_count = self.boundaries.len();
        for special_token in &self.special_tokens {
            let start_bytes: Vec<usize> =
                suffix.match_indices(&special_token.text).map(|(offset, _)| restart.start_byte + offset).collect();
            let token_indices: Vec<usize> = (restart.token_index..)
                .zip(&suffix_tokens)
                .filter_map(|(index, &id)| (id == special_token.id).then_some(index))
                .collect();
            // If the counts differ, it is unknown which occurrence in the text became which token.
            if start_bytes.len() == token_indices.len() {
                self.boundaries.extend(start_bytes.into_iter().zip(token_indices).map(|(start_byte, token_index)| {
                    Boundary { start_byte, token_index, end_byte: start_byte + special_token.text.len() }
                }));
            }
        }
        self.boundaries[reused_count..].sort();
        self.cached_text.replace_range(restart.start_byte.., suffix);
        self.cached_tokens.splice(restart.token_index.., suffix_tokens);
        Ok(self.cached_tokens.clone())
    }
}

#[cfg(test)]
mod tests {
    use checkpoint::ModelRepository;
    use common::RngKey;
    use serde_json::json;

    use super::*;

    /// Creates a tokenizer that prepends a space to the first word, strips the whitespace around `<a>`, and matches
    /// `END` only as a separate word.
    fn create_tokenizer() -> ChatTokenizer {
        let create_special_token = |id, content, strips_whitespace, single_word| {
            json!({"id": id, "content": content, "special": true, "normalized": false, "lstrip": strips_whitespace,
                   "rstrip": strips_whitespace, "single_word": single_word})
        };
        let entries = ["<a>", "<b>", "END", "▁", "x", "é", "<", ">", "a", "b", "E", "N", "D", "▁x", "xx"];
        let vocabulary: serde_json::Map<_, _> =
            entries.iter().zip(0..).map(|(&entry, id)| (entry.into(), id.into())).collect();
        let definition = json!({
            "version": "1.0",
            "added_tokens": [
                create_special_token(0, "<a>", true, false),
                create_special_token(1, "<b>", false, false),
                create_special_token(2, "END", false, true),
            ],
            "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
            "model": {"type": "BPE", "vocab": vocabulary, "merges": [["▁", "x"], ["x", "x"]]},
        });
        let model_directory = testkit::create_model("llama");
        std::fs::write(model_directory.path().join("tokenizer.json"), definition.to_string()).unwrap();
        let repository = ModelRepository::open(model_directory.path().to_str().unwrap()).unwrap();
        ChatTokenizer::open(&repository, None).unwrap().unwrap()
    }

    #[test]
    fn cached_encoding_matches_uncached_encoding_after_random_edits() {
        let tokenizer = create_tokenizer();
        let alphabet = ["<a>", "<b>", "END", " ", "x", "x", "é", "<", "b>"];
        let mut encoder = PrefixCachedEncoder::new(&tokenizer, &[0, 0, 1, 2, 4]).unwrap();
        let mut fragments = Vec::new();
        let mut cache_hit_count = 0;
        for iteration in 0..3000 {
            let key = RngKey::new(0).fold_in(iteration);
            let removed_count = key.fold_in_name("cut").sample_below(14) as usize;
            fragments.truncate(fragments.len().saturating_sub(removed_count));
            for index in 0..key.fold_in_name("added").sample_below(12) {
                fragments.push(alphabet[key.fold_in(index).sample_below(alphabet.len() as u64) as usize]);
            }
            let text = fragments.concat();
            assert_eq!(encoder.encode_text(&text).unwrap(), tokenizer.encode_text(&text, false).unwrap(), "{text:?}");
            cache_hit_count += usize::from(encoder.boundaries.len() > 1);
        }
        assert!(cache_hit_count > 1000, "{cache_hit_count}");
    }
}
