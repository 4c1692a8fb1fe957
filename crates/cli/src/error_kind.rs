//! Recovering the [`ErrorKind`] of a type-erased error.

use std::error::Error;

use common::{ErrorKind, HasErrorKind};

type KindGetter = fn(&(dyn Error + 'static)) -> Option<ErrorKind>;

/// One entry for each error type that the libraries return to a command.
const KIND_GETTERS: &[KindGetter] = &[
    get_kind::<train::Error>,
    get_kind::<train::config::ConfigError>,
    get_kind::<train::data::DataError>,
    get_kind::<rollout::Error>,
    get_kind::<server::ServerError>,
    get_kind::<engine::Error>,
    get_kind::<engine::SettingsError>,
    get_kind::<model::Error>,
    get_kind::<tokenizer::Error>,
    get_kind::<convert::Error>,
    get_kind::<checkpoint::Error>,
    get_kind::<distributed::RpcError>,
    get_kind::<distributed::LauncherError>,
    get_kind::<ops::Error>,
    get_kind::<games::Error>,
    get_kind::<report::Error>,
    get_kind::<common::FileError>,
];

fn get_kind<E: HasErrorKind + 'static>(error: &(dyn Error + 'static)) -> Option<ErrorKind> {
    error.downcast_ref::<E>().map(E::kind)
}

/// Returns the kind of the first library error in the chain of `error`. The command line's validation errors have none.
pub fn find_error_kind(error: &anyhow::Error) -> Option<ErrorKind> {
    error.chain().find_map(|cause| KIND_GETTERS.iter().find_map(|get_kind| get_kind(cause)))
}
