//! Weight sync: loading a [`PolicyVersion`] on one server, whatever that server held before.

use checkpoint::peft::LinearSpec;
use common::FileError;
use protocol::checksum::list_weight_files;
use protocol::openai::{MODELS_PATH, ModelList};
use protocol::sglang::ModelInfo;
use protocol::weight_update::{
    LOAD_ADAPTER_PATH, LoadAdapterRequest, ModelFingerprint, UNLOAD_ADAPTER_PATH, UPDATE_WEIGHTS_PATH,
    UPLOAD_ADAPTER_PATH, UPLOAD_WEIGHTS_PATH, UnloadAdapterRequest, UpdateWeightsRequest,
};
use reqwest::multipart::Form;

use super::client::ServerClient;
use super::policy_version::PolicyVersion;
use crate::error::ServerError;

/// What weight sync needs to know about the run and its base model.
pub(super) struct WeightSync {
    /// The prefix of the names of the run's adapters.
    pub version_name_prefix: String,
    pub model_name: String,
    pub model_fingerprint: ModelFingerprint,
    pub linears: Vec<LinearSpec>,
}

impl WeightSync {
    /// Loads `version` on the server, whose current state is `info`, unless it is already loaded.
    pub async fn load_version(
        &self,
        client: &ServerClient,
        info: ModelInfo,
        version: &PolicyVersion,
    ) -> Result<(), ServerError> {
        let has_other_model = info.fingerprint.is_some_and(|actual| actual.conflicts_with(&self.model_fingerprint));
        if version.is_adapter && has_other_model {
            return Err(ServerError::BaseModelMismatch { model_name: self.model_name.clone() });
        }
        // A server closes the connection of an upload that is too large, so its error message would not arrive.
        if info.max_upload_bytes.is_some_and(|max_bytes| version.byte_count > max_bytes) {
            return Err(ServerError::UploadTooLarge { mebibytes: version.byte_count.div_ceil(1 << 20) });
        }
        match version.is_adapter {
            true => self.load_adapter(client, version).await,
            false if info.weight_version.as_ref() == Some(&version.name) => Ok(()),
            false => load_full_weights(client, version).await,
        }
    }

    /// Unloads all adapters of the run except `retained_name`. Returns whether that one is loaded.
    pub async fn unload_adapters(
        &self,
        client: &ServerClient,
        retained_name: Option<&str>,
    ) -> Result<bool, ServerError> {
        let mut is_retained_loaded = false;
        for model in client.get_json::<ModelList>(MODELS_PATH).await?.data {
            if Some(model.id.as_str()) == retained_name {
                is_retained_loaded = true;
            } else if model.id.starts_with(&self.version_name_prefix) {
                // An error means that the server has restarted, in which case the adapter is unloaded too.
                _ = client.post_json(UNLOAD_ADAPTER_PATH, &UnloadAdapterRequest { lora_name: model.id }).await;
            }
        }
        Ok(is_retained_loaded)
    }

    async fn load_adapter(&self, client: &ServerClient, version: &PolicyVersion) -> Result<(), ServerError> {
        if self.unload_adapters(client, Some(&version.name)).await? {
            return Ok(());
        }
        if client.is_halfbyte() {
            return upload_files(client, &format!("{UPLOAD_ADAPTER_PATH}?lora_name={}", version.name), version).await;
        }
        // SGLang reads the adapter from a shared file system.
        let directory = tokio::task::block_in_place(|| version.export_per_expert(&self.linears))?;
        let request =
            LoadAdapterRequest { lora_name: version.name.clone(), lora_path: directory.to_string_lossy().into() };
        client.post_json(LOAD_ADAPTER_PATH, &request).await
    }
}

async fn load_full_weights(client: &ServerClient, version: &PolicyVersion) -> Result<(), ServerError> {
    if client.is_halfbyte() {
        return upload_files(client, &format!("{UPLOAD_WEIGHTS_PATH}?weight_version={}", version.name), version).await;
    }
    let model_path = version.directory.to_string_lossy().into();
    client
        .post_json(UPDATE_WEIGHTS_PATH, &UpdateWeightsRequest { model_path, weight_version: version.name.clone() })
        .await
}

async fn upload_files(client: &ServerClient, path_and_query: &str, version: &PolicyVersion) -> Result<(), ServerError> {
    let mut form = Form::new();
    for file_name in list_weight_files(&version.directory)? {
        let path = version.directory.join(file_name);
        form = form.file("file", &path).await.map_err(|error| FileError::from_io(&path, error))?;
    }
    client.post_form(&format!("{path_and_query}&checksum={}", version.checksum), form).await
}
