//! One module per subcommand, with its arguments and its implementation. `bench` is [`crate::bench`].

pub mod eval;
pub mod export;
pub mod generate;
pub mod init;
pub mod plan;
pub mod play;
pub mod quantize;
pub mod report;
pub mod score;
pub mod serve;
pub mod train;
