//! The containers of records: JSON Lines, JSON lists, CSV, TSV and Parquet. Each gives one row at a time.

#[cfg(feature = "tables")]
mod delimited;
#[cfg(feature = "tables")]
mod dialect;
mod json;
mod lines;
#[cfg(feature = "tables")]
mod parquet;

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::Result;
#[cfg(test)]
pub(super) use json::parse_line;
pub(super) use lines::LineRows;
use serde_json::Value;

use super::settings::Settings;

use crate::io::files::TextReader;

/// The most text in one record: many times a long book.
const LONGEST_RECORD: usize = 64 << 20;

/// A record's cells with the names of their columns, in order. A name may come twice.
pub(super) type Row = Vec<(String, Value)>;

/// Where a record starts in its file, counted from 1.
#[derive(Clone, Copy, Debug)]
pub(super) enum Place {
    Line(usize),
    #[cfg(feature = "tables")]
    Row(usize),
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Line(number) => write!(f, "line {number}"),
            #[cfg(feature = "tables")]
            Self::Row(number) => write!(f, "row {number}"),
        }
    }
}

pub(super) trait Rows {
    fn next_row(&mut self) -> Result<Option<(Row, Place)>>;
    /// The columns of the latest row that were numbers, and are text so as to keep their spelling.
    fn numbers_as_text(&self) -> &[usize] {
        &[]
    }
    /// About how many bytes of the file have been read.
    fn position(&self) -> u64;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Format {
    JsonLines,
    /// Objects in a list, or one after another over any number of lines.
    Json,
    /// CSV or TSV.
    Delimited,
    Parquet,
}

/// What is known of a file's format before it is read.
pub(super) struct FormatHints<'a> {
    /// The extension in lower case, without `.gz` or `.zst`.
    pub extension: &'a str,
    /// Whether it was found in a folder or by a glob, and not named by the user.
    pub was_found: bool,
}

fn starts_with(file: &Path, magic: &[u8]) -> Result<bool> {
    let mut start = Vec::new();
    File::open(file)?.take(magic.len() as u64).read_to_end(&mut start)?;
    Ok(start == magic)
}

impl Format {
    /// The format of the records in `file`, or none if it is plain text. It goes by the name where that is plain,
    /// and otherwise by the first record.
    pub fn of(file: &Path, hints: &FormatHints<'_>, settings: &Settings) -> Result<Option<Self>> {
        let FormatHints { extension, was_found } = *hints;
        let reads_tables = !settings.legacy;
        if reads_tables && (matches!(extension, "parquet" | "pq") || starts_with(file, b"PAR1\x15")?) {
            return Ok(Some(Self::Parquet));
        }
        if reads_tables && matches!(extension, "csv" | "tsv" | "tab") {
            return Ok(Some(Self::Delimited));
        }
        let says_lines = matches!(extension, "jsonl" | "ndjson" | "jsonlines");
        let says_records = says_lines || (extension == "json" && !was_found);
        let head = match settings.open_text(file)?.next_block() {
            Ok(block) => block.unwrap_or_default().trim_start().to_owned(),
            Err(_) if says_records => return Ok(Some(Self::JsonLines)),
            Err(error) => return Err(error),
        };
        let is_list = head.starts_with('[') || (!says_lines && json::wrapper_length(&head).is_some());
        let first_row = |format: Self| format.open(file, settings).ok()?.next_row().ok()?;
        if is_list && reads_tables {
            let is_table = |(row, _)| {
                extension == "json" || (!matches!(extension, "txt" | "md") && settings.resembles(&row))
            };
            return Ok((says_records || first_row(Self::Json).is_some_and(is_table)).then_some(Self::Json));
        }
        if head.starts_with('{') {
            return Ok(match first_row(Self::JsonLines) {
                Some((row, _)) => {
                    let is_named = !was_found && extension != "txt";
                    (says_records || is_named || settings.resembles(&row)).then_some(Self::JsonLines)
                }
                None => match first_row(Self::Json) {
                    Some(_) if says_records => Some(Self::Json),
                    Some((row, _))
                        if reads_tables && extension == "json" && settings.is_surely_a_record(&row) =>
                    {
                        Some(Self::Json)
                    }
                    _ => says_records.then_some(Self::JsonLines),
                },
            });
        }
        // Excel saves "Unicode text" as .txt, in UTF-16 with tabs, and a pipe has no name.
        #[cfg(feature = "tables")]
        if reads_tables
            && matches!(extension, "txt" | "")
            && (dialect::starts_with_header(&head, settings)
                || (dialect::is_tabulated(&head) && starts_with(file, b"\xFF\xFE")?))
        {
            return Ok(Some(Self::Delimited));
        }
        Ok(says_records.then_some(Self::JsonLines))
    }

    pub fn open(self, file: &Path, settings: &Settings) -> Result<Box<dyn Rows>> {
        Ok(match self {
            Self::JsonLines => Box::new(json::JsonLines::new(settings.open_text(file)?)),
            Self::Json => Box::new(json::JsonList::new(settings.open_text(file)?)?),
            #[cfg(feature = "tables")]
            Self::Delimited => Box::new(delimited::Delimited::open(file, settings)?),
            #[cfg(feature = "tables")]
            Self::Parquet => Box::new(parquet::Parquet::open(file)?),
            #[cfg(not(feature = "tables"))]
            Self::Delimited | Self::Parquet => anyhow::bail!("mila was built without its `tables` feature"),
        })
    }
}

/// A reader that fails if one record takes more than [`LONGEST_RECORD`] bytes.
struct Bounded {
    text: TextReader,
    since_record: usize,
}

impl Read for Bounded {
    fn read(&mut self, out: &mut [u8]) -> std::io::Result<usize> {
        let count = self.text.read(out)?;
        self.since_record += count;
        if self.since_record > LONGEST_RECORD {
            let limit = LONGEST_RECORD >> 20;
            return Err(std::io::Error::other(format!(
                "a record is over the limit of {limit} MiB; divide it"
            )));
        }
        Ok(count)
    }
}
