//! Maps paths to handlers.

use std::sync::Arc;

use axum::extract::Request;
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use protocol::openai::MODELS_PATH;
use protocol::sglang::{GENERATE_PATH, HEALTH_PATH, MODEL_INFO_PATH};
use protocol::weight_update::{
    LOAD_ADAPTER_PATH, UNLOAD_ADAPTER_PATH, UPDATE_WEIGHTS_PATH, UPLOAD_ADAPTER_PATH, UPLOAD_WEIGHTS_PATH,
};
use serde_json::{Value, json};

use super::api_protocol::handle_generation;
use super::openai::{ChatCompletions, TextCompletions};
use super::sglang::SglangGenerate;
use super::{models, upload, weight_update};
use crate::api_error::ApiError;
use crate::authentication::authenticate_request;
use crate::request_body::drain_body;
use crate::request_log::log_request;
use crate::state::ServerState;

pub fn create_router(state: Arc<ServerState>) -> Router {
    Router::new()
        .route("/v1/completions", post(handle_generation::<TextCompletions>))
        .route("/v1/chat/completions", post(handle_generation::<ChatCompletions>))
        .route(MODELS_PATH, get(models::list_models))
        .route("/v1/models/{*id}", get(models::get_model))
        .route(GENERATE_PATH, post(handle_generation::<SglangGenerate>))
        .route(MODEL_INFO_PATH, get(models::get_model_info))
        .route("/get_model_info", get(models::get_model_info))
        .route(LOAD_ADAPTER_PATH, post(weight_update::load_adapter))
        .route(UNLOAD_ADAPTER_PATH, post(weight_update::unload_adapter))
        .route(UPDATE_WEIGHTS_PATH, post(weight_update::update_weights))
        .route(UPLOAD_ADAPTER_PATH, post(upload::upload_adapter))
        .route(UPLOAD_WEIGHTS_PATH, post(upload::upload_weights))
        .fallback(reject_unknown_path)
        .method_not_allowed_fallback(reject_unknown_method)
        // A layer applies only to the routes above it, so the health checks need no token.
        .layer(middleware::from_fn_with_state(state.clone(), authenticate_request))
        .route(HEALTH_PATH, get(get_health))
        .route("/health_generate", get(get_health))
        .layer(middleware::from_fn(log_request))
        .with_state(state)
}

async fn get_health() -> Json<Value> {
    Json(json!({"status": "ok"}))
}

async fn reject_unknown_path(request: Request) -> ApiError {
    let (head, body) = request.into_parts();
    drain_body(body.into_data_stream()).await;
    ApiError::UnknownEndpoint { method: head.method, path: head.uri.path().into() }
}

async fn reject_unknown_method(request: Request) -> ApiError {
    let (head, body) = request.into_parts();
    drain_body(body.into_data_stream()).await;
    ApiError::MethodNotAllowed { method: head.method, path: head.uri.path().into() }
}
