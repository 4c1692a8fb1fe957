//! The tokenizer files and chat templates of a model, which an adapter or a user's template can replace.

use std::path::{Path, PathBuf};
use std::{fs, io};

use common::{FileError, read_json, read_text_with_limit, write_atomically};
use serde_json::{Map, Value, json};

use crate::error::Result;
use crate::repository::ModelRepository;

/// The file of the template for chats with tools.
pub const TOOL_TEMPLATE_FILE: &str = "additional_chat_templates/tool_use.jinja";
/// The files that transformers reads if `tokenizer_config.json` has no `added_tokens_decoder`.
pub const LEGACY_TOKEN_FILES: [&str; 2] = ["special_tokens_map.json", "added_tokens.json"];
/// The limit on the size of each JSON file of a tokenizer.
pub const MAX_TOKENIZER_MEGABYTES: u64 = 256;
const MAX_TEMPLATE_MEGABYTES: u64 = 4;
const TEMPLATE_FILE: &str = "chat_template.jinja";
const TOKENIZER_FILE: &str = "tokenizer.json";
const CONFIG_FILE: &str = "tokenizer_config.json";

/// The source code of chat templates. transformers selects no other named template by itself.
#[derive(Clone, Default, PartialEq)]
pub struct ChatTemplateSources {
    /// The template named `default`.
    pub default: Option<String>,
    /// The template named `tool_use`, for chats with tools.
    pub tool_use: Option<String>,
}

impl ChatTemplateSources {
    /// Reads the templates that were saved with an adapter, if there are any.
    pub fn from_adapter(directory: &Path) -> Result<Option<Self>> {
        Ok(Some(FileSource::Adapter(directory).read_templates()?).filter(|templates| *templates != Self::default()))
    }
}

/// Locates the tokenizer files and chat templates of a policy.
#[derive(Clone, Copy)]
pub struct TokenizerFiles<'a> {
    /// The base model.
    pub repository: &'a ModelRepository,
    /// An adapter whose tokenizer files and chat templates, if it has any, replace the model's.
    pub adapter_directory: Option<&'a Path>,
    /// A Jinja file that replaces all chat templates.
    pub chat_template: Option<&'a Path>,
}

impl<'a> TokenizerFiles<'a> {
    /// Returns the model's own files.
    pub fn from_model(repository: &'a ModelRepository) -> Self {
        Self { repository, adapter_directory: None, chat_template: None }
    }

    /// Returns the path of `tokenizer.json`, if there is one.
    pub fn find_definition(self) -> Result<Option<PathBuf>> {
        self.select_source(TOKENIZER_FILE).find_file(TOKENIZER_FILE)
    }

    /// Reads `tokenizer_config.json`, which is empty if there is none.
    pub fn read_config(self) -> Result<Map<String, Value>> {
        self.read_config_file(CONFIG_FILE)
    }

    /// Reads the JSON object `file_name` beside `tokenizer_config.json`, which is empty if there is no such file.
    pub fn read_config_file(self, file_name: &str) -> Result<Map<String, Value>> {
        self.select_source(CONFIG_FILE).read_object(file_name)
    }

    /// Reads the chat templates.
    pub fn read_templates(self) -> Result<ChatTemplateSources> {
        self.read_template_override()?.map_or_else(|| FileSource::Model(self.repository).read_templates(), Ok)
    }

    /// Returns the files with which a saved adapter tokenizes like this policy. There are none if the model does.
    pub fn read_overrides(self) -> Result<TokenizerOverrides> {
        let is_overridden =
            [TOKENIZER_FILE, CONFIG_FILE].into_iter().any(|file_name| self.find_adapter_source(file_name).is_some());
        match is_overridden || self.read_template_override()?.is_some() {
            true => self.collect_files(),
            false => Ok(TokenizerOverrides::default()),
        }
    }

    /// Like [`Self::read_overrides`], for a copy of the model's top-level files, which lacks [`TOOL_TEMPLATE_FILE`].
    pub fn read_model_overrides(self) -> Result<TokenizerOverrides> {
        match self.repository.path().join(TOOL_TEMPLATE_FILE).exists() {
            true => self.collect_files(),
            false => self.read_overrides(),
        }
    }

    /// Named templates are stored in the config, because saved directories are flat.
    fn collect_files(self) -> Result<TokenizerOverrides> {
        let ChatTemplateSources { default, tool_use } = self.read_templates()?;
        let mut files = vec![(TEMPLATE_FILE, default.clone().filter(|_| tool_use.is_none()))];
        if let Some(adapter) = self.find_adapter_source(TOKENIZER_FILE) {
            files.push((TOKENIZER_FILE, adapter.read_text(TOKENIZER_FILE, MAX_TOKENIZER_MEGABYTES)?));
        }
        if tool_use.is_some() || self.find_adapter_source(CONFIG_FILE).is_some() {
            let mut config = self.read_config()?;
            config.shift_remove("chat_template");
            if tool_use.is_some() {
                let templates = [("default", default), ("tool_use", tool_use)].into_iter();
                let entries = templates.filter_map(|(name, source)| Some(json!({"name": name, "template": source?})));
                config.insert("chat_template".into(), entries.collect());
            }
            files.push((CONFIG_FILE, Some(format!("{:#}\n", Value::Object(config)))));
            for file_name in LEGACY_TOKEN_FILES {
                files.push((file_name, self.select_source(CONFIG_FILE).read_text(file_name, MAX_TOKENIZER_MEGABYTES)?));
            }
        }
        Ok(TokenizerOverrides { files })
    }

    fn read_template_override(self) -> Result<Option<ChatTemplateSources>> {
        match (self.chat_template, self.adapter_directory) {
            (Some(path), _) => {
                let source = read_text_with_limit(path, MAX_TEMPLATE_MEGABYTES)?;
                Ok(Some(ChatTemplateSources { default: Some(source), tool_use: None }))
            }
            (None, Some(directory)) => ChatTemplateSources::from_adapter(directory),
            (None, None) => Ok(None),
        }
    }

    fn find_adapter_source(self, file_name: &str) -> Option<FileSource<'a>> {
        self.adapter_directory.filter(|directory| directory.join(file_name).exists()).map(FileSource::Adapter)
    }

    fn select_source(self, file_name: &str) -> FileSource<'a> {
        self.find_adapter_source(file_name).unwrap_or(FileSource::Model(self.repository))
    }
}

/// The tokenizer files in which a policy differs from its base model.
#[derive(Clone, Default)]
pub struct TokenizerOverrides {
    /// The name and content of each file. `None` means that the file must not exist.
    files: Vec<(&'static str, Option<String>)>,
}

impl TokenizerOverrides {
    /// Writes the files into the `directory` of an adapter or a model.
    pub fn write_files(&self, directory: &Path) -> Result<(), FileError> {
        for (file_name, content) in &self.files {
            let path = directory.join(file_name);
            match content {
                Some(content) => write_atomically(&path, |temporary_path| fs::write(temporary_path, content))?,
                None => match fs::remove_file(&path) {
                    Err(error) if error.kind() != io::ErrorKind::NotFound => Err(FileError::from_io(&path, error))?,
                    _ => {}
                },
            }
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
enum FileSource<'a> {
    Model(&'a ModelRepository),
    Adapter(&'a Path),
}

impl FileSource<'_> {
    fn find_file(self, file_name: &str) -> Result<Option<PathBuf>> {
        match self {
            Self::Model(repository) => repository.get_optional_file(file_name),
            Self::Adapter(directory) => Ok(Some(directory.join(file_name)).filter(|path| path.exists())),
        }
    }

    fn read_text(self, file_name: &str, max_megabytes: u64) -> Result<Option<String>> {
        Ok(self.find_file(file_name)?.map(|path| read_text_with_limit(&path, max_megabytes)).transpose()?)
    }

    fn read_object(self, file_name: &str) -> Result<Map<String, Value>> {
        Ok(self.find_file(file_name)?.map(|path| read_json(&path)).transpose()?.unwrap_or_default())
    }

    /// Reads the Jinja files, or if there are none, the `chat_template` of `tokenizer_config.json`.
    fn read_templates(self) -> Result<ChatTemplateSources> {
        let default = self.read_text(TEMPLATE_FILE, MAX_TEMPLATE_MEGABYTES)?;
        let tool_use = self.read_text(TOOL_TEMPLATE_FILE, MAX_TEMPLATE_MEGABYTES)?;
        if default.is_some() || tool_use.is_some() {
            return Ok(ChatTemplateSources { default, tool_use });
        }
        let templates = self.read_object(CONFIG_FILE)?.shift_remove("chat_template").unwrap_or_default();
        let get_source = |name: &str| {
            let source = match &templates {
                Value::Array(entries) => &entries.iter().find(|entry| entry["name"] == name)?["template"],
                Value::String(_) if name == "default" => &templates,
                _ => &templates[name],
            };
            source.as_str().map(str::to_owned)
        };
        Ok(ChatTemplateSources { default: get_source("default"), tool_use: get_source("tool_use") })
    }
}
