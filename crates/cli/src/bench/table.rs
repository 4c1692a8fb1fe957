//! The two-column table that `bench` prints.

use std::io::{self, Write};

use anyhow::Result;

pub struct TableRow {
    pub label: String,
    pub value: String,
}

impl TableRow {
    pub fn new(label: impl Into<String>, value: impl Into<String>) -> Self {
        Self { label: label.into(), value: value.into() }
    }
}

pub fn print_row(label: &str, value: &str) -> Result<()> {
    Ok(writeln!(io::stdout(), "{label:<56} {value}")?)
}

pub fn print_rows(rows: &[TableRow]) -> Result<()> {
    rows.iter().try_for_each(|row| print_row(&row.label, &row.value))
}

pub fn format_gigabytes(byte_count: usize) -> String {
    format!("{:.2} GB", byte_count as f64 / 1e9)
}
