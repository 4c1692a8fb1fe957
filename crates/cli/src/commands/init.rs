//! `halfbyte init`: writes the quick start, whose files are embedded in the executable.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use common::{FileError, write_atomically};
use tracing::info;

const RUN_FILE: &str = include_str!("../../../../examples/quickstart.toml");
const TRAIN_EXAMPLES: &str = include_str!("../../../../examples/quickstart/train.jsonl");
const EVAL_EXAMPLES: &str = include_str!("../../../../examples/quickstart/eval.jsonl");

#[derive(Args)]
pub struct InitArgs {
    /// The directory in which to write run.toml and data/
    #[arg(default_value = ".")]
    directory: PathBuf,
}

impl InitArgs {
    pub fn run_command(&self) -> Result<()> {
        let run_file = RUN_FILE.replace("\"../runs/", "\"runs/").replace("\"quickstart/", "\"data/");
        let run_file_path = self.directory.join("run.toml");
        let data_directory = self.directory.join("data");
        let files = [
            (run_file_path.clone(), run_file.as_str()),
            (data_directory.join("train.jsonl"), TRAIN_EXAMPLES),
            (data_directory.join("eval.jsonl"), EVAL_EXAMPLES),
        ];
        for (path, content) in &files {
            ensure!(
                !path.exists() || fs::read(path).is_ok_and(|existing| existing == content.as_bytes()),
                "{} already exists, so nothing was written; choose another directory",
                path.display()
            );
        }
        fs::create_dir_all(&data_directory).map_err(|error| FileError::from_io(&data_directory, error))?;
        for (path, content) in &files {
            write_atomically(path, |temporary_path| fs::write(temporary_path, content))?;
        }
        info!("wrote a run file and its dataset; start it with `halfbyte train`");
        Ok(writeln!(io::stdout(), "{}", run_file_path.display())?)
    }
}
