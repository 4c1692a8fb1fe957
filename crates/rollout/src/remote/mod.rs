//! Generation on rollout servers, halfbyte's or SGLang's.

mod client;
mod policy_version;
mod prefetch;
mod server_pool;
mod server_url;
mod source;
mod weight_sync;

pub use policy_version::PolicyVersion;
pub use prefetch::RolloutPrefetcher;
pub use server_pool::{ServerPool, ServerPoolConfig};
pub use server_url::parse_server_urls;
pub use source::RemoteSource;
