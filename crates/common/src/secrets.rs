//! Keeps credentials out of logs and errors, including the messages of user code and of servers.

use std::sync::Mutex;

use crate::format::escape_control_characters;

/// Redacting a shorter value would also replace unrelated text.
const MIN_SECRET_BYTES: usize = 6;

static SECRETS: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Makes [`sanitize_message`] redact `value`, also in its quoted form, for the lifetime of the process.
pub fn register_secret(value: &str) {
    let mut secrets = SECRETS.lock().expect("no thread panics while it holds the lock");
    for form in [value.to_owned(), value.replace('\\', "\\\\").replace('"', "\\\"")] {
        if value.len() >= MIN_SECRET_BYTES && !secrets.contains(&form) {
            // One secret may contain another, so longer ones are replaced first.
            let index = secrets.partition_point(|secret| secret.len() > form.len());
            secrets.insert(index, form);
        }
    }
}

/// Returns `message` with registered secrets redacted and control characters escaped.
pub fn sanitize_message(message: &str) -> String {
    let secrets = SECRETS.lock().expect("no thread panics while it holds the lock");
    let redact = |text: String, secret: &String| text.replace(secret, "(redacted)");
    escape_control_characters(&secrets.iter().fold(message.to_owned(), redact))
}
