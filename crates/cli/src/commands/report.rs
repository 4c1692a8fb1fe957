//! `halfbyte report`: writes the HTML report of runs.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use crate::output_file::write_output_file;

const TITLE_SUFFIX: &str = " · halfbyte</title>";

#[derive(Args)]
pub struct ReportArgs {
    /// Run directories, or directories that contain them
    #[arg(value_name = "RUN_DIR", required = true)]
    run_directories: Vec<PathBuf>,
    /// The output file [default: report.html in the first directory]
    #[arg(long = "out", short = 'o', value_name = "FILE", alias = "output")]
    output_path: Option<PathBuf>,
}

impl ReportArgs {
    pub fn run_command(self) -> Result<()> {
        let html = report::render_html(&self.run_directories)?;
        let path = self.output_path.unwrap_or_else(|| self.run_directories[0].join("report.html"));
        write_output_file(&path, html.as_bytes(), |header| {
            header.starts_with(b"<") && String::from_utf8_lossy(header).contains(TITLE_SUFFIX)
        })?;
        Ok(writeln!(io::stdout(), "{}", path.display())?)
    }
}
