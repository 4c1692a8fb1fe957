//! The `[data]` table.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use serde_with::formats::PreferMany;
use serde_with::{OneOrMany, serde_as};

use crate::data::{ColumnConsumer, ColumnMapping, DatasetFiles};

/// The data files of a run, and how their rows become prompts.
#[serde_as]
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[expect(missing_docs, reason = "docs/run-file.md documents the keys")]
pub struct DataConfig {
    #[serde_as(as = "OneOrMany<_, PreferMany>")]
    pub train: Vec<PathBuf>,
    #[serde_as(as = "OneOrMany<_, PreferMany>")]
    #[serde(default)]
    pub eval: Vec<PathBuf>,
    #[serde(default, rename = "chat")]
    pub is_chat: bool,
    #[serde(rename = "system")]
    pub system_prompt: Option<String>,
    pub max_length: Option<usize>,
    #[serde(default)]
    pub columns: ColumnMapping,
    #[serde(default)]
    pub chat_template_kwargs: Map<String, Value>,
}

impl DataConfig {
    pub(crate) fn get_files(&self, column_consumer: ColumnConsumer) -> DatasetFiles<'_> {
        DatasetFiles { train: &self.train, eval: &self.eval, columns: &self.columns, column_consumer }
    }
}
