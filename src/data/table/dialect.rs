//! How a spreadsheet saved a table: its separator, its quoting, and what stands above its header.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::path::Path;

use anyhow::{Result, bail};
use csv::StringRecord;

use crate::data::settings::Settings;

const SEPARATORS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// The separator of a table of one column, whose cells may hold any of the others. Text has no NUL.
const NO_SEPARATOR: u8 = 0;
/// How far down the header may be.
const ROWS_SEARCHED: usize = 32;

pub(super) struct Dialect {
    separator: u8,
    has_quoting: bool,
    /// The rows above the header, such as a title.
    pub rows_above: usize,
}

/// The first few rows, each up to its last cell that is not empty.
fn first_rows(head: &str, separator: u8) -> Vec<Vec<String>> {
    let mut reader = Dialect { separator, has_quoting: true, rows_above: 0 }.reader(head.as_bytes());
    let rows = reader.records().map_while(Result::ok).take(ROWS_SEARCHED);
    rows.map(|row| row.iter().take(filled_width(&row)).map(|cell| cell.trim().into()).collect()).collect()
}

/// The cells up to the last that is not empty.
pub(super) fn filled_width(cells: &StringRecord) -> usize {
    cells.len() - cells.iter().rev().take_while(|cell| cell.trim().is_empty()).count()
}

/// Whether the first line is a header with a prompt and an answer, for a file whose name does not give its format.
pub(super) fn starts_with_header(head: &str, settings: &Settings) -> bool {
    let line = head.lines().next().unwrap_or_default();
    let is_header = |names: &Vec<String>| names.len() > 1 && settings.knows_pairs_of(names);
    // A bar would take a table in Markdown for data.
    SEPARATORS[..3].iter().any(|&separator| first_rows(line, separator).first().is_some_and(is_header))
}

/// Whether the first rows all have the same number of tab-separated cells, and more than one.
pub(super) fn is_tabulated(head: &str) -> bool {
    let mut reader = Dialect { separator: b'\t', has_quoting: true, rows_above: 0 }.reader(head.as_bytes());
    let widths = Vec::from_iter(reader.records().map_while(Result::ok).take(4).map(|row| row.len()));
    widths.len() > 1 && widths.iter().all(|&width| width > 1 && width == widths[0])
}

impl Dialect {
    pub fn of(file: &Path, settings: &Settings) -> Result<Self> {
        let mut text = settings.open_text(file)?;
        let mut dialect = Self::of_head(text.next_block()?.unwrap_or_default(), settings);
        if let Some(line) = dialect.first_stray_quote(file, settings)? {
            // Plain TSV has no quoting, so its quotes are text.
            dialect.has_quoting = false;
            if ![b'\t', NO_SEPARATOR].contains(&dialect.separator) {
                bail!(
                    "line {line}: a cell opens with a quote that does not close at the cell's end; put the whole cell \
                     in quotes, and double each quote within it"
                );
            }
        }
        Ok(dialect)
    }

    fn of_head(head: &str, settings: &Settings) -> Self {
        // Excel's way of naming the separator.
        if let Some([separator, b'\r' | b'\n', ..]) = head.strip_prefix("sep=").map(str::as_bytes) {
            let below = Self::among(&[*separator], &head["sep=;".len()..], settings);
            return Self { rows_above: below.rows_above + 1, ..below };
        }
        Self::among(&SEPARATORS, head, settings)
    }

    /// The header is the first row that names a known layout and has more cells than any above it. Failing that, it is
    /// the first of the width that most rows have, so that a refusal can list its names.
    fn among(separators: &[u8], head: &str, settings: &Settings) -> Self {
        let candidate = |separator: u8| {
            let rows = first_rows(head, separator);
            let filled = |row: &[String]| row.iter().filter(|cell| !cell.is_empty()).count();
            let is_header = |&at: &usize| {
                rows[..at].iter().all(|above| filled(above) < filled(&rows[at]))
                    && settings.knows_layout_of(&rows[at])
            };
            let mut widths = HashMap::<usize, usize>::new();
            for row in rows.iter().filter(|row| row.len() > 1) {
                *widths.entry(row.len()).or_default() += 1;
            }
            let (count, usual) =
                widths.into_iter().map(|(width, count)| (count, width)).max().unwrap_or((0, 1));
            let known = (0..rows.len()).find(is_header);
            let at = known.or(rows.iter().position(|row| row.len() >= usual)).unwrap_or(0);
            let width = rows.get(at).map_or(0, Vec::len);
            let rank = if known.is_some() {
                (true, Reverse(at), width, count)
            } else {
                (false, Reverse(0), count, width)
            };
            let is_single =
                width == 1 && !head.lines().nth(at).unwrap_or_default().contains(char::from(separator));
            let separator = if is_single { NO_SEPARATOR } else { separator };
            ((rank, !is_single), Self { separator, has_quoting: true, rows_above: at })
        };
        // `max_by_key` takes the last of equals, so the reversal prefers the earlier separator.
        let best = separators.iter().copied().rev().map(candidate).max_by_key(|candidate| candidate.0);
        best.map_or(Self { separator: b',', has_quoting: true, rows_above: 0 }, |best| best.1)
    }

    pub fn reader<R: std::io::Read>(&self, text: R) -> csv::Reader<R> {
        let mut builder = csv::ReaderBuilder::new();
        builder.delimiter(self.separator).quoting(self.has_quoting).has_headers(false).flexible(true);
        builder.from_reader(text)
    }

    /// The line of the first cell that opens with a quote and does not end with its closing one. The `csv` crate
    /// would drop such quotes, or take all the rows up to the next quote for one cell.
    fn first_stray_quote(&self, file: &Path, settings: &Settings) -> Result<Option<usize>> {
        #[derive(Clone, Copy, PartialEq)]
        enum State {
            CellStart,
            Bare,
            Quoted,
            AfterQuote,
        }
        let mut text = settings.open_text(file)?;
        let mut state = State::CellStart;
        let mut line = 1;
        let mut cell_line = 1;
        while let Some(block) = text.next_block()? {
            for byte in block.bytes() {
                let ends_cell = byte == self.separator || byte == b'\n' || byte == b'\r';
                if state == State::CellStart {
                    cell_line = line;
                }
                state = match (state, byte) {
                    (State::Quoted, b'"') => State::AfterQuote,
                    (State::Quoted, _) | (State::CellStart | State::AfterQuote, b'"') => State::Quoted,
                    _ if ends_cell => State::CellStart,
                    (State::AfterQuote, _) => return Ok(Some(cell_line)),
                    _ => State::Bare,
                };
                line += usize::from(byte == b'\n');
            }
        }
        Ok((state == State::Quoted).then_some(cell_line))
    }
}
