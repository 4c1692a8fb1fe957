//! The named chat templates of a policy.

use std::sync::Arc;

use checkpoint::ChatTemplateSources;
use jiff::civil::Date;
use serde_json::{Map, Value};

use crate::chat_template::ChatTemplate;
use crate::error::{Error, Result};
use crate::special_tokens::DeclaredTokens;

/// A missing or invalid template is an error only when it is selected.
type CompiledTemplate = Option<Result<ChatTemplate, Arc<minijinja::Error>>>;

/// Compiled chat templates.
pub struct TemplateSet {
    default_template: CompiledTemplate,
    tool_template: CompiledTemplate,
}

impl TemplateSet {
    pub fn new(sources: &ChatTemplateSources, declared_tokens: &DeclaredTokens, date: Date) -> Self {
        let compile_template =
            |source: &str| ChatTemplate::new(source, declared_tokens.iter_named_tokens(), date).map_err(Arc::new);
        Self {
            default_template: sources.default.as_deref().map(compile_template),
            tool_template: sources.tool_use.as_deref().map(compile_template),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.default_template.is_none() && self.tool_template.is_none()
    }

    /// Returns the template for a chat with `variables`, as transformers selects it.
    pub fn select_template(&self, variables: &Map<String, Value>) -> Result<&ChatTemplate> {
        let tool_template = self.tool_template.as_ref().filter(|_| variables.contains_key("tools"));
        let template = tool_template.or(self.default_template.as_ref()).ok_or(Error::MissingTemplate)?;
        template.as_ref().map_err(|error| Error::InvalidTemplate(error.clone()))
    }
}
