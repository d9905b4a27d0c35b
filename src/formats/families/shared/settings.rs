//! Typed access to one of transformers' JSON objects, with errors that name the key.

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Map, Value};

/// The largest size of anything in a model.
pub(crate) const LARGEST: usize = 1 << 24;

// These limits are far above any real model's, and low enough that a damaged config can't exhaust the memory.
pub(crate) const MOST_LAYERS: usize = 1024;
pub(crate) const MOST_EXPERTS: usize = 1024;
pub(crate) const MOST_HEADS: usize = 4096;
pub(crate) const WIDEST_HEAD: usize = 4096;
pub(crate) const WIDEST_MLP: usize = LARGEST / 2;

pub(crate) struct Settings {
    /// The path to this object within `config.json`, such as `rope_scaling.`; empty at the top.
    path: String,
    values: Map<String, Value>,
}

impl Settings {
    /// A whole `config.json`, as it is written.
    pub fn new(config: &Value) -> Result<Self> {
        let values = config.as_object().context("expected a JSON object")?.clone();
        Ok(Self { path: String::new(), values })
    }

    /// Has errors put `path` before each key.
    pub fn within(self, path: &str) -> Self {
        Self { path: format!("{path}."), ..self }
    }

    /// Moves the value of `alias`, if there is one, to `key`.
    pub fn resolve_alias(&mut self, alias: &str, key: &str) -> Result<()> {
        if let Some(value) = self.values.shift_remove(alias) {
            let first = self.values.entry(key).or_insert(value.clone());
            ensure!(
                *first == value,
                "`{key}` is {first} but `{alias}`, its other name, is {value}; drop one"
            );
        }
        Ok(())
    }

    /// Adds the keys of `defaults` that are absent. One that is null stays null.
    pub fn fill_in(&mut self, defaults: &Value) {
        for (key, value) in defaults.as_object().into_iter().flatten() {
            self.values.entry(key).or_insert(value.clone());
        }
    }

    /// `None` for a key that is absent or null.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.values.get(key).filter(|value| !value.is_null())
    }

    pub fn values(&self) -> impl Iterator<Item = (&String, &Value)> {
        self.values.iter()
    }

    /// An error that gives the key's value, and then `reason`.
    pub fn refuse(&self, key: &str, reason: &str) -> anyhow::Error {
        const LONGEST: usize = 80;
        let mut value = self.values.get(key).map_or("missing".into(), Value::to_string);
        if let Some((cut, _)) = value.char_indices().nth(LONGEST) {
            value.replace_range(cut.., "...");
        }
        anyhow!("`{}{key}` is {value}; {reason}", self.path)
    }

    /// Refuses `key` for `reason`, unless `holds`.
    pub fn require(&self, key: &str, holds: bool, reason: &str) -> Result<()> {
        if holds { Ok(()) } else { Err(self.refuse(key, reason)) }
    }

    fn read<'a, T>(&'a self, key: &str, expected: &str, read: impl Fn(&'a Value) -> Option<T>) -> Result<T> {
        self.get(key).and_then(read).ok_or_else(|| self.refuse(key, &format!("expected {expected}")))
    }

    pub fn text(&self, key: &str) -> Result<&str> {
        self.read(key, "a name in quotes", Value::as_str)
    }

    /// False if the key is absent or null.
    pub fn flag(&self, key: &str) -> Result<bool> {
        if self.get(key).is_none() {
            return Ok(false);
        }
        self.read(key, "true or false", Value::as_bool)
    }

    pub fn whole(&self, key: &str, least: i64, most: usize) -> Result<i64> {
        let within = |value: &Value| value.as_i64().filter(|number| (least..=most as i64).contains(number));
        self.read(key, &format!("a whole number from {least} to {most}"), within)
    }

    pub fn size(&self, key: &str, most: usize) -> Result<usize> {
        self.whole(key, 1, most).map(|size| size as usize)
    }

    pub fn optional_size(&self, key: &str, most: usize) -> Result<Option<usize>> {
        self.get(key).map(|_| self.size(key, most)).transpose()
    }

    pub fn positive(&self, key: &str) -> Result<f64> {
        self.read(key, "a number above 0", |value| {
            value.as_f64().filter(|number| number.is_normal() && *number > 0.0)
        })
    }

    /// A probability or a small coefficient, from 0 to below 1. It is 0 if the key is absent or null.
    pub fn rate(&self, key: &str) -> Result<f64> {
        if self.get(key).is_none() {
            return Ok(0.0);
        }
        let within = |value: &Value| value.as_f64().filter(|number| (0.0..1.0).contains(number));
        self.read(key, "a number from 0 to below 1", within)
    }

    /// A list of whole numbers up to `most`, if the key is there. True and false count as 1 and 0.
    pub fn numbers(&self, key: &str, most: usize) -> Result<Option<Vec<usize>>> {
        let number = |value: &Value| {
            value.as_u64().or(value.as_bool().map(u64::from)).filter(|&number| number <= most as u64)
        };
        let list =
            |value: &Value| value.as_array()?.iter().map(|value| Some(number(value)? as usize)).collect();
        self.get(key)
            .map(|_| self.read(key, &format!("a list of whole numbers from 0 to {most}"), list))
            .transpose()
    }

    /// An object within this one, unless it is absent, null or empty.
    pub fn section(&self, key: &str) -> Result<Option<Self>> {
        let values = self.get(key).map(|_| self.read(key, "an object", Value::as_object)).transpose()?;
        let section =
            |values: &Map<_, _>| Self { path: format!("{}{key}.", self.path), values: values.clone() };
        Ok(values.filter(|values| !values.is_empty()).map(section))
    }
}
