//! The bearer token that a server requires and a trainer sends.

use common::{ErrorKind, HasErrorKind};

/// The environment variable that holds the token.
pub const TOKEN_VARIABLE: &str = "HALFBYTE_TOKEN";

/// The value of [`TOKEN_VARIABLE`] cannot be sent in an HTTP header.
#[derive(Debug, thiserror::Error)]
#[error("{TOKEN_VARIABLE} must be ASCII, without spaces")]
pub struct InvalidTokenError;

impl HasErrorKind for InvalidTokenError {
    fn kind(&self) -> ErrorKind {
        ErrorKind::InvalidInput
    }
}

/// Returns the trimmed value of [`TOKEN_VARIABLE`], or `None` if it is unset or blank.
pub fn read_bearer_token() -> Result<Option<String>, InvalidTokenError> {
    let token = std::env::var_os(TOKEN_VARIABLE).unwrap_or_default().to_string_lossy().trim().to_owned();
    if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(InvalidTokenError);
    }
    Ok(Some(token).filter(|token| !token.is_empty()))
}
