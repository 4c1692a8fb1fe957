//! The endpoints that describe the server.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use protocol::openai::{ModelCard, ModelList};
use protocol::sglang::{ENGINE_NAME, ModelInfo};

use crate::api_error::{ApiError, Result};
use crate::options::BYTES_PER_MIB;
use crate::state::ServerState;

pub async fn list_models(State(state): State<Arc<ServerState>>) -> Json<ModelList> {
    Json(ModelList { object: "list".into(), data: create_model_cards(&state) })
}

pub async fn get_model(State(state): State<Arc<ServerState>>, Path(name): Path<String>) -> Result<Json<ModelCard>> {
    let card = create_model_cards(&state).into_iter().find(|card| card.id == name);
    card.map(Json).ok_or(ApiError::UnknownModel { name })
}

pub async fn get_model_info(State(state): State<Arc<ServerState>>) -> Json<ModelInfo> {
    let registry = state.registry.lock_read();
    Json(ModelInfo {
        engine: Some(ENGINE_NAME.into()),
        engine_version: Some(env!("CARGO_PKG_VERSION").into()),
        model_path: Some(state.parser.model_name.clone()),
        is_generation: true,
        max_model_len: Some(registry.max_sequence_length),
        weight_version: Some(registry.default_version.weight_version.clone()),
        checksum: registry.default_version.checksum.clone(),
        fingerprint: Some(registry.fingerprint.clone()),
        loaded_adapters: registry.get_adapter_checksums(),
        queue_capacity: state.options.queue_capacity,
        max_upload_bytes: Some((state.options.max_upload_mib * BYTES_PER_MIB) as u64),
        unfinished_sample_count: registry.unfinished_sample_count,
        sampled_token_count: registry.sampled_token_count,
    })
}

/// Returns the card of the base model, followed by those of the adapters.
fn create_model_cards(state: &ServerState) -> Vec<ModelCard> {
    let registry = state.registry.lock_read();
    let model_name = &state.parser.model_name;
    let create_card = |name: &String, parent: Option<&String>| ModelCard {
        id: name.clone(),
        object: "model".into(),
        created: state.start_timestamp,
        owned_by: ENGINE_NAME.into(),
        parent: parent.cloned(),
        max_model_len: Some(registry.max_sequence_length),
    };
    let adapter_cards = registry.adapters.keys().map(|name| create_card(name, Some(model_name)));
    std::iter::once(create_card(model_name, None)).chain(adapter_cards).collect()
}
