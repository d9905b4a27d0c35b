//! The `data` section of a config.
//!
//! Values with several forms are read by visitors, because serde's untagged enums hide what was wrong.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use encoding_rs::Encoding;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use super::parts::check_columns;
use crate::formats::trained_on::TooLong;
use crate::io::files;
use crate::io::secrets::public_url;

/// What to train and validate on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct DataConfig {
    /// The training data, joined in this order. In JSON, one source needs no list around it.
    #[serde(deserialize_with = "one_or_many")]
    #[schemars(schema_with = "one_or_many_schema")]
    pub train: Vec<DataSource>,
    /// The data held out. By default it is a tenth of `train`.
    pub validation: Validation,
    /// The key of records that holds what is learnt: `completion`, `messages`, `conversations`, or any
    /// key of a text. By default it is whichever of `text`, `completion` and `messages` a record has.
    pub field: Option<String>,
    /// Which column or key plays which part, as in `{"prompt": "body", "completion": "queue"}`. Null leaves a part out.
    pub columns: BTreeMap<String, Option<String>>,
    /// What becomes of a record with a prompt that is longer than `train.sequence`.
    pub too_long: TooLong,
    /// The label of text that is not Unicode, such as `windows-1252`.
    pub encoding: Option<String>,
}

/// A source of text, records or token ids.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(untagged)]
#[non_exhaustive]
pub enum DataSource {
    /// A file, a folder or a glob. In JSON, a string.
    Path(PathBuf),
    /// A file that is fetched once and then kept in the cache. In JSON, an object.
    Url {
        /// Its `http` or `https` address.
        url: String,
        /// The SHA-256 of its contents, as 64 hexadecimal digits.
        sha256: String,
    },
}

/// Where the validation data comes from.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Validation {
    /// This share of the training data: at least 0, which means none, and under 1. Records are drawn at random, and
    /// a stream gives its end.
    Share(f64),
    /// Separate sources, which are used whole.
    Sources(Vec<DataSource>),
}

impl Default for Validation {
    fn default() -> Self {
        Self::Share(0.1)
    }
}

impl DataConfig {
    pub(crate) fn check(&self) -> Result<()> {
        if let Some(label) = &self.encoding {
            ensure!(
                Encoding::for_label_no_replacement(label.as_bytes()).is_some(),
                "`data.encoding` is `{label}`; give a label such as windows-1252, iso-8859-2, shift_jis, gbk or utf-16le"
            );
        }
        check_columns(&self.columns)
    }

    /// Makes each path absolute, from the folder that `base` gives for its dotted key. Glob characters in
    /// that folder need no escape, because the part of a path that exists is never read as a pattern.
    pub(crate) fn resolve_paths<'a>(&mut self, base: impl Fn(&str) -> &'a Path) {
        let validation = match &mut self.validation {
            Validation::Sources(sources) => &mut sources[..],
            Validation::Share(_) => &mut [],
        };
        for (list, sources) in [("train", &mut self.train[..]), ("validation", validation)] {
            for (index, source) in sources.iter_mut().enumerate() {
                source.resolve_path(base(&format!("data.{list}.{index}")));
            }
        }
    }
}

impl DataSource {
    /// Makes a path that is relative to `base` absolute.
    pub(crate) fn resolve_path(&mut self, base: &Path) {
        // A bad source stays as it was typed, so that loading can say what is wrong with it.
        if self.check().is_ok()
            && let Self::Path(path) = self
        {
            *path = files::absolute(base, path);
        }
    }

    pub(super) fn check(&self) -> Result<()> {
        let is_url = |text: &str| {
            let scheme = text.split_once("://").map(|(scheme, _)| scheme.to_ascii_lowercase());
            matches!(scheme.as_deref(), Some("http" | "https"))
        };
        match self {
            Self::Path(path) => {
                let path = path.to_string_lossy();
                ensure!(!path.is_empty(), "a data path is empty; name a file, a folder or a glob");
                ensure!(
                    !is_url(&path),
                    r#"a URL needs its checksum; in the config, write {{"url": "{}", "sha256": "..."}}"#,
                    public_url(&path)
                );
            }
            Self::Url { url, sha256 } => {
                ensure!(is_url(url), "the url {:?} must start with http:// or https://", public_url(url));
                ensure!(
                    sha256.len() == 64 && sha256.bytes().all(|digit| digit.is_ascii_hexdigit()),
                    "the sha256 {sha256:?} must be 64 hexadecimal digits, as `sha256sum` prints them"
                );
            }
        }
        Ok(())
    }
}

pub(super) fn check_share(share: f64) -> Result<f64> {
    ensure!(
        (0.0..1.0).contains(&share),
        "the validation share is {share}; it must be at least 0 and under 1, such as 0.1 for a tenth"
    );
    Ok(share)
}

impl<'de> Deserialize<'de> for DataSource {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(SourceVisitor)
    }
}

struct SourceVisitor;

impl<'de> Visitor<'de> for SourceVisitor {
    type Value = DataSource;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(r#"a path or {"url": ..., "sha256": ...}"#)
    }

    fn visit_str<E: Error>(self, path: &str) -> Result<DataSource, E> {
        checked(DataSource::Path(path.into()))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<DataSource, A::Error> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Url {
            url: String,
            sha256: String,
        }
        let Url { url, sha256 } = Url::deserialize(MapAccessDeserializer::new(map))?;
        checked(DataSource::Url { url, sha256 })
    }
}

fn checked<E: Error>(source: DataSource) -> Result<DataSource, E> {
    source.check().map(|()| source).map_err(E::custom)
}

pub(crate) fn one_or_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<DataSource>, D::Error> {
    deserializer.deserialize_any(SourcesVisitor)
}

pub(crate) fn one_or_many_schema(generator: &mut SchemaGenerator) -> Schema {
    json_schema!({"anyOf": [generator.subschema_for::<DataSource>(), generator.subschema_for::<Vec<DataSource>>()]})
}

struct SourcesVisitor;

impl<'de> Visitor<'de> for SourcesVisitor {
    type Value = Vec<DataSource>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(r#"a path, {"url": ..., "sha256": ...} or a list of those"#)
    }

    fn visit_str<E: Error>(self, path: &str) -> Result<Vec<DataSource>, E> {
        Ok(vec![SourceVisitor.visit_str(path)?])
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Vec<DataSource>, A::Error> {
        Ok(vec![SourceVisitor.visit_map(map)?])
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Vec<DataSource>, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(list))
    }
}

impl<'de> Deserialize<'de> for Validation {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ValidationVisitor)
    }
}

struct ValidationVisitor;

impl<'de> Visitor<'de> for ValidationVisitor {
    type Value = Validation;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(r#"a share such as 0.1, 0 for none, or a list such as ["held-out.txt"]"#)
    }

    fn visit_f64<E: Error>(self, share: f64) -> Result<Validation, E> {
        check_share(share).map(Validation::Share).map_err(E::custom)
    }

    fn visit_u64<E: Error>(self, share: u64) -> Result<Validation, E> {
        self.visit_f64(share as f64)
    }

    fn visit_i64<E: Error>(self, share: i64) -> Result<Validation, E> {
        self.visit_f64(share as f64)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Validation, A::Error> {
        SourcesVisitor.visit_seq(list).map(Validation::Sources)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn every_form_resolves_and_round_trips() {
        let url = json!({"url": "https://localhost/a", "sha256": "0".repeat(64)});
        let cases = [
            (json!({}), json!({"train": [], "validation": 0.1})),
            (json!({"train": "a", "validation": 0}), json!({"train": ["a"], "validation": 0.0})),
            (
                json!({"train": url, "validation": ["b", url]}),
                json!({"train": [url], "validation": ["b", url]}),
            ),
        ];
        for (given, mut resolved) in cases {
            let config: DataConfig = from_value(given).unwrap();
            let defaults = json!({"field": null, "columns": {}, "too_long": "refuse", "encoding": null});
            mila_nn::json::merge(&mut resolved, &defaults);
            assert_eq!(json!(config), resolved);
            assert_eq!(from_value::<DataConfig>(resolved).unwrap(), config);
        }
    }

    #[test]
    fn errors_say_what_is_wrong() {
        let cases = [
            (json!({"trian": []}), "unknown field `trian`"),
            (json!({"train": [3]}), "expected a path or"),
            (json!({"train": ""}), "path is empty"),
            (json!({"train": "https://localhost/a"}), r#"{"url": "https://localhost/a", "sha256": "..."}"#),
            (json!({"train": {"url": "u", "sha": ""}}), "unknown field `sha`, expected `url` or `sha256`"),
            (json!({"train": {"url": "u"}}), "missing field `sha256`"),
            (json!({"train": {"url": "u", "sha256": ""}}), "must start with http"),
            (json!({"train": {"url": "http://localhost", "sha256": "ab"}}), "64 hexadecimal digits"),
            (json!({"validation": 1}), "share is 1;"),
            (json!({"validation": -0.5}), "share is -0.5;"),
            (json!({"validation": "b.txt"}), "or a list such as"),
        ];
        for (given, expected) in cases {
            let error = from_value::<DataConfig>(given).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }

    fn random_value(random: mila_core::Random, depth: u32) -> Value {
        let child = |label| random_value(random.fork(label), depth - 1);
        match random.below(0, if depth == 0 { 4 } else { 6 }) {
            0 => json!(random.normal(1)),
            1 => json!("a.txt"),
            2 => json!({"url": "http://localhost", "sha256": "a".repeat(63 + random.below(1, 2) as usize)}),
            3 => Value::Null,
            4 => (0..random.below(1, 3)).map(child).collect(),
            _ => json!({"url": child(0), "sha256": child(1)}),
        }
    }

    #[test]
    fn whatever_is_accepted_round_trips() {
        let accepted: Vec<DataConfig> = (0..3000)
            .map(|seed| [0, 1].map(|key| random_value(mila_core::Random::new(seed).fork(key), 2)))
            .filter_map(|[train, validation]| {
                from_value(json!({"train": train, "validation": validation})).ok()
            })
            .collect();
        assert!(accepted.len() > 50);
        for config in accepted {
            assert_eq!(from_value::<DataConfig>(json!(config)).unwrap(), config);
        }
    }
}
