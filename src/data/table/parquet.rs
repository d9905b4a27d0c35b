//! Rows from Parquet, a page at a time.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::record::reader::RowIter;
use serde_json::{Value, json};

use super::{Place, Row, Rows};
use crate::io::files::parse_guarded;

const DAMAGED: &str = "it is no Parquet file that mila can read; copy or export it again";

pub(super) struct Parquet {
    rows: RowIter<'static>,
    read: usize,
    bytes_per_row: f64,
}

impl Parquet {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        let bytes = file.metadata()?.len();
        let open = || {
            let reader = SerializedFileReader::new(file)?;
            let bytes_per_row = bytes as f64 / reader.metadata().file_metadata().num_rows().max(1) as f64;
            // Few rows at once, as one may be a book.
            let rows = RowIter::from_file_into(Box::new(reader)).with_batch_size(64);
            Ok(Self { rows, read: 0, bytes_per_row })
        };
        parse_guarded(open).context(DAMAGED)
    }
}

/// What the field would be in JSON.
fn value(field: &Field) -> Value {
    match field {
        Field::Null => Value::Null,
        Field::Bool(flag) => json!(flag),
        Field::Str(text) => json!(text),
        // Older writers do not mark their strings. Other bytes, such as an image's, are no text.
        Field::Bytes(bytes) => bytes.as_utf8().map_or_else(|_| json!({"bytes": bytes.len()}), Value::from),
        Field::ListInternal(list) => list.elements().iter().map(value).collect(),
        // A struct has the keys of every row's, with nulls for those that this row did not have.
        Field::Group(row) => {
            let given = row.get_column_iter().filter(|(_, field)| **field != Field::Null);
            given.map(|(name, field)| (name.clone(), value(field))).collect()
        }
        Field::MapInternal(map) => {
            let name = |key: &Field| if let Field::Str(text) = key { text.clone() } else { key.to_string() };
            map.entries().iter().map(|(key, field)| (name(key), value(field))).collect()
        }
        // A decimal becomes a string, which keeps its trailing zeros.
        Field::Decimal(_) => json!(field.to_string()),
        number_or_time => {
            let text = number_or_time.to_string();
            text.parse().map_or(Value::String(text), Value::Number)
        }
    }
}

impl Rows for Parquet {
    fn next_row(&mut self) -> Result<Option<(Row, Place)>> {
        self.read += 1;
        let place = Place::Row(self.read);
        let next = || {
            let Some(row) = self.rows.next().transpose()? else { return Ok(None) };
            Ok(Some((
                row.get_column_iter().map(|(name, field)| (name.clone(), value(field))).collect(),
                place,
            )))
        };
        parse_guarded(next).context(DAMAGED).context(place)
    }

    fn position(&self) -> u64 {
        (self.read as f64 * self.bytes_per_row) as u64
    }
}
