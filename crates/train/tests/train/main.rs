//! Tests of data files, loss masks and losses through the public API.

mod columnar_formats;
mod data_paths;
mod file_formats;
mod fixtures;
mod input_columns;
mod loss_masks;
mod losses;
mod schemas;
