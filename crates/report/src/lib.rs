//! Visualizations of a run directory: TensorBoard event files and a self-contained HTML report.

mod chart;
mod error;
mod example_counts;
mod jsonl;
mod metrics;
mod number_format;
mod page;
mod rollouts;
mod run;
mod samples;
mod tensorboard;

pub use error::{Error, Result};
pub use example_counts::{EXAMPLE_COUNTS_FILE_NAME, ExampleCounts, SplitCounts};
pub use metrics::{METRICS_FILE_NAME, MetricsByStep, iter_scalars, read_metrics};
pub use page::render_html;
pub use rollouts::{ROLLOUTS_DIRECTORY_NAME, RolloutFileName};
pub use tensorboard::TensorBoardWriter;
