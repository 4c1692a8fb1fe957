//! The package's exceptions. An error's kind selects the subclass of `halfbyte.Error`.

use common::ErrorKind;
use pyo3::create_exception;
use pyo3::exceptions::{PyKeyboardInterrupt, PyRuntimeError};
use pyo3::prelude::*;

create_exception!(halfbyte, Error, PyRuntimeError, "A failure. The message is what the command prints after `error:`.");
create_exception!(halfbyte, Terminated, PyKeyboardInterrupt, "A termination signal that is not from the keyboard.");
create_exception!(halfbyte, InvalidInputError, Error, "An argument, a setting or the content of a file is invalid.");
create_exception!(halfbyte, FileError, Error, "A file could not be read, written or downloaded.");
create_exception!(halfbyte, OutOfMemoryError, Error, "The device does not have enough free memory.");
create_exception!(halfbyte, NonFiniteError, Error, "A log-probability or a gradient is NaN or infinite.");
create_exception!(halfbyte, ExternalError, Error, "A reward, an environment or a rollout server failed.");
// Only `KeyboardInterrupt` and `SystemExit` propagate out of an asyncio task.
create_exception!(halfbyte, RewardTimeout, PyKeyboardInterrupt, "Interrupts a reward that has exceeded its timeout.");

pub fn convert_to_exception(error: anyhow::Error) -> PyErr {
    error.downcast().unwrap_or_else(|error| {
        let message = common::sanitize_message(&format!("{error:#}"));
        // An error without a kind comes from the argument checks of this crate.
        match halfbyte::find_error_kind(&error).unwrap_or(ErrorKind::InvalidInput) {
            ErrorKind::InvalidInput => InvalidInputError::new_err(message),
            ErrorKind::Io => FileError::new_err(message),
            ErrorKind::OutOfMemory => OutOfMemoryError::new_err(message),
            ErrorKind::NonFinite => NonFiniteError::new_err(message),
            ErrorKind::External => ExternalError::new_err(message),
            ErrorKind::Cancelled | ErrorKind::Internal => Error::new_err(message),
        }
    })
}
