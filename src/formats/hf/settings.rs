//! Typed access to one of transformers' JSON objects, with errors that name the key.

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Map, Value};

use super::family::Family;

/// The largest size of anything in a model.
pub(super) const LARGEST: usize = 1 << 24;

pub(super) struct Settings {
    /// The keys around this object, each with its dot.
    path: String,
    values: Map<String, Value>,
}

impl Settings {
    /// A whole config, under first names and with its family's defaults.
    pub fn of(config: &Value) -> Result<(Family, Self)> {
        let values = config.as_object().context("expected a JSON object")?.clone();
        let mut settings = Self { path: String::new(), values };
        let family = Family::named(settings.text("model_type")?)?;
        for &(alias, key) in family.aliases() {
            if let Some(value) = settings.values.shift_remove(alias) {
                let first = settings.values.entry(key).or_insert(value.clone());
                ensure!(
                    *first == value,
                    "`{key}` is {first} but `{alias}`, its other name, is {value}; drop one"
                );
            }
        }
        for (key, value) in family.defaults().as_object().into_iter().flatten() {
            settings.values.entry(key).or_insert(value.clone());
        }
        Ok((family, settings))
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

    pub fn require(&self, key: &str, holds: bool, reason: &str) -> Result<()> {
        if holds { Ok(()) } else { Err(self.refuse(key, reason)) }
    }

    fn read<'a, T>(&'a self, key: &str, expected: &str, read: impl Fn(&'a Value) -> Option<T>) -> Result<T> {
        self.get(key).and_then(read).ok_or_else(|| self.refuse(key, &format!("expected {expected}")))
    }

    pub fn text(&self, key: &str) -> Result<&str> {
        self.read(key, "a name in quotes", Value::as_str)
    }

    /// False if it is absent or null.
    pub fn flag(&self, key: &str) -> Result<bool> {
        self.get(key).map_or(Ok(false), |_| self.read(key, "true or false", Value::as_bool))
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

    /// 0 if it is absent or null.
    pub fn rate(&self, key: &str) -> Result<f64> {
        let within = |value: &Value| value.as_f64().filter(|number| (0.0..1.0).contains(number));
        self.get(key).map_or(Ok(0.0), |_| self.read(key, "a number from 0 to below 1", within))
    }

    /// An object within this one, unless it is absent, null or empty.
    pub fn section(&self, key: &str) -> Result<Option<Self>> {
        let values = self.get(key).map(|_| self.read(key, "an object", Value::as_object)).transpose()?;
        let section =
            |values: &Map<_, _>| Self { path: format!("{}{key}.", self.path), values: values.clone() };
        Ok(values.filter(|values| !values.is_empty()).map(section))
    }
}
