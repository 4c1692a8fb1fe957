//! What the scheduler knows about each request.

use std::sync::Arc;

use super::fair_queue::RequestSize;
use crate::adapter_id::AdapterId;
use crate::cache::NodeId;
use crate::request::{GroupId, RequestId};

pub struct RequestState {
    pub group: GroupId,
    pub adapter: AdapterId,
    pub prompt: Arc<[u32]>,
    /// The prompt, followed by the sampled tokens. It is empty until the first admission, so that waiting requests
    /// share the memory of their prompt.
    pub tokens: Vec<u32>,
    /// The number of tokens that the model reads if the request runs to `max_tokens`.
    pub final_length: usize,
    /// See [`RequestSize::shared_length`].
    pub shared_length: usize,
}

impl RequestState {
    pub fn get_tokens(&self) -> &[u32] {
        if self.tokens.is_empty() { &self.prompt } else { &self.tokens }
    }

    pub fn get_size(&self) -> RequestSize {
        RequestSize { length: self.get_tokens().len(), shared_length: self.shared_length }
    }
}

pub struct RunningRequest {
    pub id: RequestId,
    /// Increases with each admission.
    pub admission_index: u64,
    /// The slot of each position, up to the end of the last allocated page.
    pub slots: Vec<u32>,
    /// The slots before this position came from the radix cache. The request holds the pages of the others.
    pub cached_length: usize,
    /// The end of the locked prefix.
    pub locked_node: NodeId,
    /// The positions before this one are known to be written.
    pub computed_length: usize,
    /// The length that counts toward the usage of its group. It is updated with each new page.
    pub accounted_length: usize,
    pub table_row: usize,
    /// The `admission_index` of the request before it in its last batch, and the number of slots that both share.
    pub shared_prefix: Option<(u64, usize)>,
}
