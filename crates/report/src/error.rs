//! Errors in reading run directories and rendering the report.

use std::path::PathBuf;

use common::{ErrorKind, FileError, HasErrorKind};

/// The result type of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error in reading a run directory, writing its event file or rendering its report.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages document the variants")]
pub enum Error {
    #[error(transparent)]
    File(#[from] FileError),
    #[error("{}, line {line_number}: {}", path.display(), format_without_position(parse_error))]
    InvalidJsonLine { path: PathBuf, line_number: usize, parse_error: serde_json::Error },
    #[error("at least one run directory is required")]
    NoRunDirectory,
    #[error("{}: expected a run directory, but the path is a file", path.display())]
    NotADirectory { path: PathBuf },
    #[error("{}: there is no {file_name} in the directory or its subdirectories", path.display())]
    MissingMetricsFile { path: PathBuf, file_name: &'static str },
    #[error("cannot render the HTML template")]
    Template(#[from] minijinja::Error),
}

/// Omits the parser's position, which is relative to the line and not to the file.
fn format_without_position(error: &serde_json::Error) -> String {
    error.to_string().split(" at line ").next().unwrap_or_default().to_owned()
}

impl HasErrorKind for Error {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::File(error) => error.kind(),
            Self::Template(_) => ErrorKind::Internal,
            _ => ErrorKind::InvalidInput,
        }
    }
}
