//! The files of a model, in a local directory or on the Hugging Face Hub.

use std::path::{Component, Path, PathBuf};

use crate::error::{Error, HubError, RepositoryError, Result};
use crate::hub::{HubModelId, HubSettings, HubSnapshot};

/// A model on disk or on the Hub. Hub files are downloaded on first use, into the cache that Python uses.
pub struct ModelRepository {
    name: String,
    path: PathBuf,
    snapshot: Option<HubSnapshot>,
}

impl ModelRepository {
    /// The name of the file that marks a directory as still being written.
    pub const UNFINISHED_MARKER: &str = "UNFINISHED.json";

    /// Opens the directory `name`, or else the Hub id `name`: `owner/model` or `owner/model@REVISION`.
    pub fn open(name: &str) -> Result<Self> {
        let path = PathBuf::from(name);
        if path.join(Self::UNFINISHED_MARKER).exists() {
            return Err(RepositoryError::Unfinished.with_path(&path));
        }
        if path.is_dir() {
            return Ok(Self { name: name.to_owned(), path, snapshot: None });
        }
        let id = HubModelId::parse(name).ok_or(HubError::InvalidId);
        let snapshot = id.and_then(|id| HubSnapshot::open(id, HubSettings::from_environment()));
        let snapshot = snapshot.map_err(|source| Error::Hub { name: name.to_owned(), source })?;
        Ok(Self { name: name.to_owned(), path: snapshot.get_path(), snapshot: Some(snapshot) })
    }

    /// Returns the directory or Hub id that was passed to [`Self::open`].
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the directory, or the Hub id without its revision.
    pub fn unpinned_name(&self) -> &str {
        self.snapshot.as_ref().map_or(&self.name, |snapshot| &snapshot.repository_id)
    }

    /// Returns the commit of a Hub model.
    pub fn commit(&self) -> Option<&str> {
        self.snapshot.as_ref().map(|snapshot| snapshot.commit.as_str())
    }

    /// Returns the local directory. For a Hub model, it contains only the files downloaded so far.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the local path of `file_name`, or `None` if the model has no such file.
    pub fn get_optional_file(&self, file_name: &str) -> Result<Option<PathBuf>> {
        let path = self.resolve_path(file_name)?;
        if let Some(snapshot) = self.snapshot.as_ref().filter(|_| !path.exists()) {
            snapshot.download_optional_file(file_name).map_err(|error| self.wrap_hub_error(error))?;
        }
        Ok(path.exists().then_some(path))
    }

    /// Returns the local path of `file_name`, or an error if the model has no such file.
    pub fn get_required_file(&self, file_name: &str) -> Result<PathBuf> {
        Ok(self.get_required_files(&[file_name])?.remove(0))
    }

    /// Like [`Self::get_required_file`] for each of `file_names`. Hub files are downloaded concurrently.
    pub fn get_required_files(&self, file_names: &[&str]) -> Result<Vec<PathBuf>> {
        let paths: Vec<_> = file_names.iter().map(|name| self.resolve_path(name)).collect::<Result<_>>()?;
        if let Some(snapshot) = &self.snapshot {
            snapshot.download_files(file_names).map_err(|error| self.wrap_hub_error(error))?;
        }
        match file_names.iter().zip(&paths).find(|(_, path)| !path.exists()) {
            Some((name, _)) => Err(RepositoryError::MissingFile { file_name: name.to_string() }.with_path(&self.path)),
            None => Ok(paths),
        }
    }

    /// Rejects a name outside the directory, and a pipe or device, which could block or have no end.
    fn resolve_path(&self, file_name: &str) -> Result<PathBuf> {
        if !Path::new(file_name).components().all(|component| matches!(component, Component::Normal(_))) {
            return Err(RepositoryError::PathTraversal { file_name: file_name.to_owned() }.with_path(&self.path));
        }
        let path = self.path.join(file_name);
        if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
            return Err(RepositoryError::NotRegularFile.with_path(&path));
        }
        Ok(path)
    }

    fn wrap_hub_error(&self, source: HubError) -> Error {
        Error::Hub { name: self.name.clone(), source }
    }
}
