//! Rows from CSV and TSV. Every cell is text.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use csv::StringRecord;

use super::dialect::{Dialect, filled_width};
use super::{Bounded, Place, Row, Rows};
use crate::data::settings::Settings;

pub(super) struct Delimited {
    reader: csv::Reader<Bounded>,
    header: StringRecord,
    /// The columns up to the last that has a name.
    width: usize,
    /// Whether the header has a space after each separator, as a table typed by hand may. Cells then lose that space.
    is_spaced: bool,
    cells: StringRecord,
}

impl Delimited {
    pub fn open(file: &Path, settings: &Settings) -> Result<Self> {
        let dialect = Dialect::of(file, settings)?;
        let reader = dialect.reader(Bounded { text: settings.open_text(file)?, since_record: 0 });
        let mut table = Self {
            reader,
            header: StringRecord::new(),
            width: 0,
            is_spaced: false,
            cells: StringRecord::new(),
        };
        for _ in 0..=dialect.rows_above {
            table.advance()?;
        }
        table.header = table.cells.clone();
        table.width = filled_width(&table.header);
        table.is_spaced = table.header.iter().take(table.width).skip(1).all(|name| name.starts_with(' '));
        Ok(table)
    }

    fn advance(&mut self) -> Result<bool> {
        self.reader.get_mut().since_record = 0;
        self.reader.read_record(&mut self.cells).map_err(|error| anyhow!("{error}"))
    }

    fn text(&self, column: usize) -> Result<String> {
        let cell = &self.cells[column];
        let text = cell.strip_prefix(' ').filter(|_| self.is_spaced && column > 0).unwrap_or(cell);
        ensure!(
            text == cell || !text.starts_with('"'),
            "a space stands between a separator and a cell's opening quote; remove the spaces after the separators"
        );
        // Whatever changed the file's line ends changed those within its cells too.
        Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
    }

    /// Files that were joined repeat their header, perhaps with a byte-order mark.
    fn repeats_header(&self) -> bool {
        self.cells.iter().map(|cell| cell.trim_start_matches('\u{FEFF}')).eq(&self.header)
    }
}

impl Rows for Delimited {
    fn next_row(&mut self) -> Result<Option<(Row, Place)>> {
        while self.advance()? {
            if filled_width(&self.cells) == 0 || self.repeats_header() {
                continue;
            }
            let place =
                Place::Row(self.cells.position().map_or(0, |position| position.record() as usize) + 1);
            ensure!(
                self.cells.len() >= self.width && filled_width(&self.cells) <= self.width,
                "{place} has {} cells, and the header has {}; put quotes around a cell that holds \
                 the separator or a line break, and remove any row that is no record",
                self.cells.len(),
                self.width
            );
            let cell = |column| Ok((self.header[column].into(), self.text(column).context(place)?.into()));
            return Ok(Some(((0..self.width).map(cell).collect::<Result<_>>()?, place)));
        }
        Ok(None)
    }

    fn position(&self) -> u64 {
        self.reader.get_ref().text.position()
    }
}
