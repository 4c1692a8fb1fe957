//! Identifies the format of a data file, and decompresses and transcodes text.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use common::FileError;
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use crate::data::error::{DataError, Result};

/// The length of the longest magic number.
const MAGIC_BYTES: u64 = 23;
const TEXT_BUFFER_BYTES: usize = 1 << 16;
/// The extensions that may follow that of the format. Those that cannot be read are listed too, so that a directory's
/// shards are rejected instead of being overlooked.
const COMPRESSION_EXTENSIONS: [&str; 8] = ["gz", "gzip", "zst", "zstd", "xz", "bz2", "lz4", "zip"];

/// The formats that an extension can indicate.
#[derive(Clone, Copy, PartialEq)]
pub enum FileFormat {
    Json,
    Csv,
    Parquet,
    Arrow,
}

impl FileFormat {
    /// Returns the format of `path` by its extension, disregarding the extension of a compression format.
    pub fn from_extension(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy().to_lowercase();
        match name.split('.').skip(1).filter(|extension| !COMPRESSION_EXTENSIONS.contains(extension)).last()? {
            "json" | "jsonl" | "ndjson" => Some(Self::Json),
            "csv" | "tsv" => Some(Self::Csv),
            "parquet" | "pq" => Some(Self::Parquet),
            "arrow" | "arrows" | "feather" | "ipc" => Some(Self::Arrow),
            _ => None,
        }
    }
}

/// An open data file. Text is decompressed, and transcoded to UTF-8 if it is UTF-16; it is not yet validated.
pub enum DataFile {
    Parquet(File),
    ArrowFile(File),
    ArrowStream(File),
    Csv(Box<dyn BufRead>),
    Json(Box<dyn BufRead>),
}

/// Opens `path`. Magic numbers identify binary formats. Text is JSON unless its extension is that of CSV.
pub fn open_data_file(path: &Path) -> Result<DataFile> {
    let to_file_error = |error| FileError::from_io(path, error);
    let format = FileFormat::from_extension(path);
    let (magic, file) = File::open(path).and_then(read_magic).map_err(to_file_error)?;
    let bytes: Box<dyn Read> = match magic[..] {
        [b'P', b'A', b'R', b'1', ..] => return Ok(DataFile::Parquet(file)),
        [b'A', b'R', b'R', b'O', b'W', b'1', ..] => return Ok(DataFile::ArrowFile(file)),
        [0xff, 0xff, 0xff, 0xff, ..] => return Ok(DataFile::ArrowStream(file)),
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(Cursor::new(magic).chain(file))),
        // pzstd starts a file with a skippable frame.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50, 0x2a, 0x4d, 0x18, ..] => {
            let mut decoder = zstd::Decoder::new(Cursor::new(magic).chain(file)).map_err(to_file_error)?;
            // `zstd --long=31` writes windows of 2^31 bytes, which the decoder rejects by default.
            decoder.window_log_max(31).map_err(to_file_error)?;
            Box::new(decoder)
        }
        _ => Box::new(Cursor::new(magic).chain(file)),
    };
    let (magic, bytes) = read_magic(bytes).map_err(to_file_error)?;
    if let Some(description) = describe_unsupported_content(&magic, format) {
        return Err(DataError::UnsupportedFormat { path: path.to_owned(), description });
    }
    let text =
        DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(Cursor::new(magic).chain(bytes));
    let text = Box::new(BufReader::with_capacity(TEXT_BUFFER_BYTES, text));
    Ok(if format == Some(FileFormat::Csv) { DataFile::Csv(text) } else { DataFile::Json(text) })
}

/// Consumes and returns the first bytes of `reader`, which may be a pipe.
fn read_magic<R: Read>(mut reader: R) -> io::Result<(Vec<u8>, R)> {
    let mut magic = Vec::new();
    reader.by_ref().take(MAGIC_BYTES).read_to_end(&mut magic)?;
    Ok((magic, reader))
}

/// Describes a file that is not text, and how to convert it. `magic` is the start of its decompressed content.
fn describe_unsupported_content(magic: &[u8], format: Option<FileFormat>) -> Option<&'static str> {
    Some(match magic {
        b"version https://git-lfs" => "a Git LFS pointer; download its content with `git lfs pull`",
        [b'P', b'K', 3, 4, ..] => "a ZIP archive or an Excel workbook; extract it, or save it as CSV",
        [0xfd, b'7', b'z', b'X', b'Z', ..] | [b'B', b'Z', b'h', b'1'..=b'9', ..] | [4, 0x22, 0x4d, 0x18, ..] => {
            "compressed with xz, bzip2 or LZ4; decompress it, or use gzip or zstd"
        }
        [b'P', b'A', b'R', b'1', ..] | [b'A', b'R', b'R', b'O', b'W', b'1', ..] | [0xff, 0xff, 0xff, 0xff, ..] => {
            "Parquet or Arrow inside gzip or zstd; decompress it"
        }
        [0xff, 0xfe, 0, 0, ..] | [_, 0, _, 0, ..] | [0, _, 0, ..] | [0, 0, ..] => {
            "binary, UTF-32, or UTF-16 without a byte order mark; save it as UTF-8"
        }
        _ if matches!(format, Some(FileFormat::Parquet | FileFormat::Arrow)) => {
            "not in the format that its extension indicates; download it again, or rename it"
        }
        _ => return None,
    })
}
