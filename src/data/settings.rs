//! The settings for reading and splitting data files.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use encoding_rs::{Encoding, UTF_8};
use serde_json::{Value, json};

use super::DataConfig;
use super::parts::UNREADABLE;
use crate::io::files::TextReader;

/// What rows are read as.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Task {
    /// Texts, or prompts with one answer.
    #[default]
    NextToken,
    /// Prompts with a chosen and a rejected answer.
    Preference,
    /// Multiple-choice questions, which are only scored.
    Choice,
    /// Prompts that need no answer.
    Prompt,
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(super) task: Task,
    pub(super) field: Option<String>,
    pub(super) columns: BTreeMap<String, Option<String>>,
    encoding: &'static Encoding,
    /// Decides which records are held out.
    pub(super) seed: u64,
    /// Whether the run began with mila 0.1.0, and so must find the data that it began on. Only JSON Lines are then
    /// records, none of their keys is refused, file names select no split, and validation comes from the end.
    pub(super) legacy: bool,
}

impl Settings {
    pub fn of(data: &DataConfig, seed: u64) -> Result<Self> {
        data.check()?;
        let label = data.encoding.as_deref().unwrap_or_default();
        Ok(Self {
            task: Task::NextToken,
            field: data.field.clone(),
            columns: data.columns.clone(),
            encoding: Encoding::for_label_no_replacement(label.as_bytes()).unwrap_or(UTF_8),
            seed,
            legacy: false,
        })
    }

    pub fn for_task(self, task: Task) -> Self {
        Self { task, ..self }
    }

    pub fn with_legacy(mut self, legacy: bool) -> Self {
        if legacy {
            for part in UNREADABLE {
                self.columns.entry(part.into()).or_default();
            }
        }
        Self { legacy, ..self }
    }

    pub(super) fn open_text(&self, file: &Path) -> Result<TextReader> {
        TextReader::open_in(file, self.encoding)
    }

    /// A part of the cache key: every setting that the tokens depend on, except the seed.
    pub(super) fn identity(&self) -> Value {
        json!([self.field, self.columns, self.encoding.name(), self.legacy, self.task == Task::Preference])
    }
}
