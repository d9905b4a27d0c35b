//! What decides how files are read and split.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use encoding_rs::{Encoding, UTF_8};
use serde_json::{Value, json};

use super::DataConfig;
use super::record::UNREADABLE;
use crate::io::files::TextReader;

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(super) field: Option<String>,
    pub(super) columns: BTreeMap<String, Option<String>>,
    encoding: &'static Encoding,
    /// Decides which records are held out.
    pub(super) seed: u64,
    /// Whether the run began before mila had examples, and so must find the data that it began on. Only JSON Lines
    /// are then records, no key of theirs is refused, files have no roles, and validation comes from the end.
    pub(super) legacy: bool,
}

impl Settings {
    pub fn of(data: &DataConfig, seed: u64) -> Result<Self> {
        data.check()?;
        let label = data.encoding.as_deref().unwrap_or_default();
        Ok(Self {
            field: data.field.clone(),
            columns: data.columns.clone(),
            encoding: Encoding::for_label_no_replacement(label.as_bytes()).unwrap_or(UTF_8),
            seed,
            legacy: false,
        })
    }

    pub fn with_legacy(mut self, legacy: bool) -> Self {
        for part in UNREADABLE.into_iter().filter(|_| legacy) {
            self.columns.entry(part.into()).or_default();
        }
        Self { legacy, ..self }
    }

    pub(super) fn open_text(&self, file: &Path) -> Result<TextReader> {
        TextReader::open_in(file, self.encoding)
    }

    /// Tells them from any that would give other tokens, the seed aside.
    pub(super) fn identity(&self) -> Value {
        json!([self.field, self.columns, self.encoding.name(), self.legacy])
    }
}
