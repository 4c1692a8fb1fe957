//! The chat templates of the adapters that requests load.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, PoisonError, RwLock};

use checkpoint::{ChatTemplateSources, TokenizerFiles};
use tokenizer::ChatTokenizer;

/// The tokenizer of each loaded adapter: the server's, with the adapter's chat templates or else the model's.
#[derive(Default)]
pub struct AdapterTokenizers {
    /// `None` if `--chat-template` applies to all adapters.
    model_templates: Option<ChatTemplateSources>,
    by_name: RwLock<HashMap<String, Arc<ChatTokenizer>>>,
}

impl AdapterTokenizers {
    /// Creates an empty set for a server that started with `files`.
    pub fn new(files: TokenizerFiles) -> tokenizer::Result<Self> {
        let read_templates = || TokenizerFiles::from_model(files.repository).read_templates();
        Ok(Self { model_templates: files.chat_template.is_none().then(read_templates).transpose()?, ..Self::default() })
    }

    /// Returns the tokenizer for the adapter in `directory`, or `None` if `server_tokenizer` applies.
    pub fn create_tokenizer(
        &self,
        server_tokenizer: Option<&ChatTokenizer>,
        directory: &Path,
    ) -> tokenizer::Result<Option<ChatTokenizer>> {
        let Some((tokenizer, model_templates)) = server_tokenizer.zip(self.model_templates.as_ref()) else {
            return Ok(None);
        };
        let adapter_templates = ChatTemplateSources::from_adapter(directory)?;
        Ok(Some(tokenizer.with_templates(adapter_templates.as_ref().unwrap_or(model_templates))))
    }

    /// Sets the tokenizer of the adapter `name`, and removes those of the adapters that `is_loaded` rejects.
    pub fn insert_tokenizer(&self, name: String, tokenizer: ChatTokenizer, is_loaded: impl Fn(&str) -> bool) {
        let mut by_name = self.by_name.write().unwrap_or_else(PoisonError::into_inner);
        by_name.retain(|name, _| is_loaded(name));
        by_name.insert(name, tokenizer.into());
    }

    pub fn get_tokenizer(&self, name: &str) -> Option<Arc<ChatTokenizer>> {
        self.by_name.read().unwrap_or_else(PoisonError::into_inner).get(name).cloned()
    }
}
