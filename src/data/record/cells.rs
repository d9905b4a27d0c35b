//! The cells of a row or of a message, found by the part that they play.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use crate::data::table::Row;

/// The config's `data.columns`: for each part, its column, or `None` to ignore that part.
pub(super) type Columns = BTreeMap<String, Option<String>>;

/// Names are taken in any letter case, and without the spaces around them.
pub(in crate::data) fn is_named(name: &str, wanted: &str) -> bool {
    name.trim().eq_ignore_ascii_case(wanted.trim())
}

/// Spreadsheets and Parquet have every column in every row, so an empty cell is as good as none.
fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => matches!(text.trim(), "" | "[]"),
        Value::Array(list) => list.is_empty(),
        Value::Object(entries) => entries.is_empty(),
        Value::Bool(_) | Value::Number(_) => false,
    }
}

/// The option that makes mila ignore `part`, for error messages.
pub(super) fn leave_out(part: &str) -> String {
    format!("`--set data.columns.{part}=null`")
}

/// The cells of one row. Taking a cell leaves null in it, so what remains at the end is unused.
#[derive(Clone)]
pub(super) struct Cells<'a> {
    row: Row,
    columns: &'a Columns,
    /// Whether the cells are the keys of a message. Only the nulls of `columns` apply to those.
    is_message: bool,
}

impl<'a> Cells<'a> {
    pub fn of_row(row: Row, columns: &'a Columns) -> Self {
        Self { row, columns, is_message: false }
    }

    pub fn of_message(&self, row: Row) -> Self {
        Self { row, columns: self.columns, is_message: true }
    }

    /// The name of the column that plays `part`: the one that is given it, or else the one of that name, unless that
    /// is given another part.
    pub fn column<'s>(&'s self, part: &'s str) -> Option<&'s str> {
        match self.columns.get(part) {
            Some(None) => None,
            _ if self.is_message => Some(part),
            Some(Some(column)) => Some(column),
            None => (!self.columns.values().flatten().any(|column| is_named(column, part))).then_some(part),
        }
    }

    fn cells_of<'s>(&'s self, part: &'s str) -> impl Iterator<Item = (usize, &'s Value)> {
        let column = self.column(part);
        let named = self
            .row
            .iter()
            .enumerate()
            .filter(move |(_, cell)| column.is_some_and(|column| is_named(&cell.0, column)));
        named.map(|(index, cell)| (index, &cell.1))
    }

    /// Whether there is such a column, even if it is null here.
    pub fn has_column(&self, part: &str) -> bool {
        self.cells_of(part).next().is_some()
    }

    pub fn has(&self, part: &str) -> bool {
        self.cells_of(part).any(|(_, value)| !value.is_null())
    }

    pub fn is_filled(&self, part: &str) -> bool {
        self.cells_of(part).any(|(_, value)| !is_empty(value))
    }

    pub fn is_list(&self, part: &str) -> bool {
        self.cells_of(part).any(|(_, value)| value.is_array())
    }

    /// The first of `parts` that holds anything.
    pub fn first_filled(&self, parts: &[&'static str]) -> Option<&'static str> {
        parts.iter().copied().find(|part| self.is_filled(part))
    }

    /// Takes the value of `part`, or null if the row has none.
    pub fn take(&mut self, part: &str) -> Result<Value> {
        let places = Vec::from_iter(self.cells_of(part).filter(|cell| !cell.1.is_null()).map(|cell| cell.0));
        ensure!(places.len() < 2, "it has `{}` twice; keep one", self.row[places[0]].0);
        Ok(places.first().map_or(Value::Null, |&place| self.row[place].1.take()))
    }

    /// Takes `part` as text. A number or a boolean, such as a class label, becomes the text that spells it.
    pub fn take_text(&mut self, part: &str) -> Result<String> {
        let value = self.take(part)?;
        self.as_text(part, value)
    }

    pub fn as_text(&self, part: &str, value: Value) -> Result<String> {
        match value {
            Value::Null => Ok(String::new()),
            Value::String(text) => Ok(text),
            Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
            _ => bail!("its `{}` must be a string in quotes", self.column(part).unwrap_or(part)),
        }
    }

    /// The text of the first of `parts` that has any.
    pub fn take_first_text(&mut self, parts: &[&'static str]) -> Result<String> {
        match self.first_filled(parts) {
            Some(part) => self.take_text(part),
            None => Ok(String::new()),
        }
    }

    /// Takes `part` as a list or an object, parsing it if the cell holds JSON text. An empty cell gives null.
    pub fn take_nested(&mut self, part: &str) -> Result<Value> {
        Ok(match self.take(part)? {
            value if is_empty(&value) => Value::Null,
            Value::String(text) => serde_json::from_str(&text).unwrap_or(Value::String(text)),
            value => value,
        })
    }

    pub fn take_list(&mut self, part: &str) -> Result<Vec<Value>> {
        match self.take_nested(part)? {
            Value::Null => Ok(Vec::new()),
            Value::Array(list) => Ok(list),
            _ => bail!(
                "its `{}` must be a list, written as JSON and not as Python prints one",
                self.column(part).unwrap_or(part)
            ),
        }
    }

    /// Takes the cells of `parts` that are true, false, 1 or 0. Returns a part whose value excludes this record or
    /// message from the loss.
    pub fn take_unwanted(&mut self, parts: &[&'static str]) -> Result<Option<&'static str>> {
        let mut unwanted = None;
        for &part in parts {
            let Some((place, value)) = self.cells_of(part).find(|cell| !is_empty(cell.1)) else { continue };
            let written =
                value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_ascii_lowercase());
            match (&*written, written.parse::<f64>()) {
                ("true", _) | (_, Ok(1.0)) => {}
                // A class may be numbered 0 too.
                (_, Ok(0.0)) if part == "label" => bail!(
                    "its `label` is 0, which may mark an unwanted answer or be a class; skip such answers with \
                     `--set data.columns.weight=label`, or learn them with {}",
                    leave_out(part)
                ),
                ("false", _) | (_, Ok(0.0)) => unwanted = Some(part),
                (_, Ok(_)) if part.ends_with("weight") => bail!(
                    "its `{part}` is {written}, but an answer is either learnt (1) or not (0); to learn all alike, add {}",
                    leave_out(part)
                ),
                _ => continue,
            }
            self.row[place].1.take();
        }
        Ok(unwanted)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.row.iter().map(|cell| cell.0.trim())
    }

    /// The names of the cells that hold something and have not been taken.
    pub fn unused(&self) -> impl Iterator<Item = &str> {
        self.row
            .iter()
            .filter(|cell| !is_empty(&cell.1))
            .map(|cell| cell.0.trim())
            .filter(|name| !name.is_empty())
    }

    /// Whether the row is a whole table as pandas writes it, in any `orient` but `records`.
    pub fn is_whole_table(&self) -> bool {
        let has = |name| self.row.iter().any(|cell| cell.0 == name);
        (self.row.len() > 1 && self.row.iter().all(|cell| cell.1.is_object()))
            || (has("data") && (has("columns") || has("schema")))
    }

    /// The two columns that most look like a prompt and its answer: by a word of their names, or else the longest text
    /// and the last of the others.
    pub fn likely_pair(&self) -> Option<[&str; 2]> {
        const ANSWERS: [&str; 7] =
            ["answer", "reply", "response", "solution", "output", "completion", "label"];
        const PROMPTS: [&str; 7] = ["question", "message", "body", "description", "text", "prompt", "input"];
        let says = |cell: &(String, Value), words: &[&str]| {
            words.iter().any(|word| cell.0.to_ascii_lowercase().contains(word))
        };
        let named = || self.row.iter().filter(|cell| !cell.0.trim().is_empty());
        let text = |cell: &(String, Value)| cell.1.as_str().unwrap_or_default().to_owned();
        let prompt = named()
            .rev()
            .max_by_key(|cell| (!says(cell, &ANSWERS), says(cell, &PROMPTS), text(cell).len()))?;
        let others = named().filter(|cell| cell.0 != prompt.0);
        let answer =
            others.max_by_key(|cell| (says(cell, &ANSWERS), text(cell).contains(char::is_alphabetic)))?;
        Some([prompt.0.trim(), answer.0.trim()])
    }

    /// A column that `data.columns` names and this row lacks.
    pub fn absent_column(&self) -> Option<&str> {
        let mut given = self.columns.values().flatten().map(String::as_str);
        given.find(|column| !self.names().any(|name| is_named(name, column)))
    }
}
