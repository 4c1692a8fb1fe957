//! The syntax `owner/name@REVISION`, and the names that become paths in the cache.

const DEFAULT_REVISION: &str = "main";
const COMMIT_LENGTH: usize = 40;

/// A model on the Hub, at a branch, tag or commit.
pub(crate) struct HubModelId {
    /// `owner/name`.
    pub repository_id: String,
    pub revision: String,
}

impl HubModelId {
    /// Parses `owner/name` or `owner/name@REVISION`.
    pub fn parse(text: &str) -> Option<Self> {
        let (repository_id, revision) = text.split_once('@').unwrap_or((text, DEFAULT_REVISION));
        let (owner, name) = repository_id.split_once('/')?;
        let is_valid =
            is_path_component(owner) && is_path_component(name) && revision.split('/').all(is_path_component);
        is_valid.then(|| Self { repository_id: repository_id.to_owned(), revision: revision.to_owned() })
    }

    pub fn has_default_revision(&self) -> bool {
        self.revision == DEFAULT_REVISION
    }
}

/// Returns whether `text` is a full commit hash.
pub(super) fn is_commit(text: &str) -> bool {
    text.len() == COMMIT_LENGTH && is_hexadecimal(text)
}

pub(super) fn is_hexadecimal(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Returns whether `text` can name a file without leaving its directory.
pub(super) fn is_path_component(text: &str) -> bool {
    text.starts_with(|character: char| character.is_alphanumeric() || character == '_')
        && text.chars().all(|character| character.is_alphanumeric() || "-_.+=".contains(character))
}
