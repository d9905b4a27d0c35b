//! Reading a config from a file or a recipe, with `KEY=VALUE` changes.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use mila_nn::json;
use serde_json::{Map, Value, json};

use super::{Config, misplaced, recipes, schema};
use crate::data::DataSource;
use crate::formats::locate;
use crate::formats::version;
use crate::io::files;
use crate::train::TrainConfig;

/// Room for thousands of layers, each written out in full.
const LARGEST_CONFIG: usize = 16 << 20;

/// One `KEY=VALUE`.
struct Change<'a> {
    key: &'a str,
    value: Value,
}

impl<'a> Change<'a> {
    fn parse(text: &'a str) -> Result<Self> {
        let (key, value) = text
            .split_once('=')
            .with_context(|| format!("`{text}` is not KEY=VALUE, as in train.steps=100"))?;
        let value = match serde_json::from_str(value) {
            Ok(value) => value,
            Err(error) if value.starts_with(['{', '[']) => {
                bail!("the value of `{key}` is not valid JSON ({error}); mind the shell's quotes")
            }
            Err(_) => value.into(),
        };
        Ok(Self { key: key.trim(), value })
    }

    fn apply(&self, config: &mut Value) -> Result<()> {
        // One key of the default schedule is changed, and its others stay.
        if self.key.starts_with("train.schedule.") && config["train"]["schedule"].is_null() {
            *reach(config, "train.schedule")? = json!(TrainConfig::default().schedule);
        }
        let replaced = match self.key {
            "train.steps" => Some("epochs"),
            "train.epochs" if !self.value.is_null() => Some("steps"),
            _ => None,
        };
        if let Some((train, key)) = config.get_mut("train").and_then(Value::as_object_mut).zip(replaced) {
            train.shift_remove(key);
        }
        *reach(config, self.key)? = self.value.clone();
        Ok(())
    }

    /// Whether this change sets `key`, one of its parents or one of its children.
    fn touches(&self, key: &str) -> bool {
        self.key.split('.').zip(key.split('.')).all(|(ours, theirs)| ours == theirs)
    }
}

/// The value at a dotted key, made if need be. A number steps into a list.
fn reach<'v>(root: &'v mut Value, key: &str) -> Result<&'v mut Value> {
    const DEEPEST: usize = 32;
    ensure!(key.split('.').count() <= DEEPEST, "a key has at most {DEEPEST} parts");
    key.split('.').try_fold(root, |value, part| {
        match value {
            Value::Array(_) | Value::Object(_) => {}
            // A bare name stands for a section of that type.
            Value::String(kind) => {
                *value = Value::Object(Map::from_iter([("type".into(), kind.clone().into())]))
            }
            _ => *value = Value::Object(Map::new()),
        }
        match value {
            Value::Array(list) => {
                let len = list.len();
                part.parse()
                    .ok()
                    .and_then(|index: usize| list.get_mut(index))
                    .with_context(|| format!("`{key}`: the list has {len} entries, from 0"))
            }
            object => Ok(&mut object[part]),
        }
    })
}

impl Config {
    /// Reads the JSON file at `name`, or else the built-in recipe of that name, and applies `KEY=VALUE` changes.
    ///
    /// Paths come out absolute: those in the file count from its folder, those in a change from the current one.
    pub fn load(name: impl AsRef<Path>, changes: &[&str]) -> Result<Self> {
        let path = name.as_ref();
        let shown = name.as_ref().display().to_string();
        let (text, folder) = match recipes::find(&shown) {
            Some(recipe) if !path.is_file() => (recipe.to_owned(), recipes::checkout_folder()),
            _ if path.is_dir() => {
                bail!("{shown} is a folder; give a JSON file, such as its config.json, or a recipe")
            }
            _ if path.exists() => {
                (files::read_text_within(path, LARGEST_CONFIG)?, path.parent().map(PathBuf::from))
            }
            _ => bail!(
                "there is no file or recipe named `{shown}`; the recipes are {}",
                recipes::names().collect::<Vec<_>>().join(", ")
            ),
        };
        // A change that is not KEY=VALUE is no fault of the file's.
        changes.iter().try_for_each(|text| Change::parse(text).map(drop))?;
        Self::resolve(&text, folder.as_deref(), changes).with_context(|| format!("in {shown}"))
    }

    /// Reads the JSON `text` of a file in `folder`, applies `changes`, and makes its paths absolute.
    pub(crate) fn resolve(text: &str, folder: Option<&Path>, changes: &[&str]) -> Result<Self> {
        let changes = changes.iter().map(|text| Change::parse(text)).collect::<Result<Vec<_>>>()?;
        let mut config = Self::parse(text, &changes)?;

        let changed = |key: &str| changes.iter().any(|change| change.touches(key));
        if folder.is_none() && !changed("data.train") {
            // Outside a checkout, a recipe's own files do not exist.
            config.data.train.retain(|source| !matches!(source, DataSource::Path(_)));
        }
        let base = |key: &str| folder.filter(|_| !changed(key)).unwrap_or(Path::new(""));
        config.data.resolve_paths(base);
        config.tokenizer.resolve_paths(base("tokenizer.path"));
        let objective = &mut config.train.objective;
        if let Some(teacher) = objective.teacher() {
            objective.set_teacher(&locate::absolute_model(base("train.objective.teacher"), teacher));
        }
        if let Some(score) = &mut config.train.score {
            for (index, source) in score.data.iter_mut().enumerate() {
                source.resolve_path(base(&format!("train.score.data.{index}")));
            }
            if let Some(against) = &mut score.against {
                *against = locate::absolute_model(base("train.score.against"), against);
            }
        }
        Ok(config)
    }

    /// A copy of this config with `KEY=VALUE` changes. Its paths are left as they are.
    #[cfg(feature = "cli")]
    pub(crate) fn changed(&self, changes: &[String]) -> Result<Self> {
        let changes = changes.iter().map(|text| Change::parse(text)).collect::<Result<Vec<_>>>()?;
        Self::parse(&serde_json::to_string(self)?, &changes)
    }

    /// Reads a config from JSON text. Its paths are left as they are.
    pub fn from_json(text: &str) -> Result<Self> {
        Self::parse(text, &[])
    }

    /// If `key` indexes a list that `value` leaves to its default, writes the default list into `value`.
    fn spell_out_list(value: &mut Value, key: &str) -> Result<()> {
        let list = Vec::from_iter(key.split('.').take_while(|part| part.parse::<usize>().is_err())).join(".");
        let pointer = format!("/{}", list.replace('.', "/"));
        if list != key
            && !value.pointer(&pointer).is_some_and(Value::is_array)
            && let Ok(config) = json::parse::<Self>(value)
            && let Some(default) =
                serde_json::to_value(config)?.pointer(&pointer).filter(|all| all.is_array())
        {
            *reach(value, &list)? = default.clone();
        }
        Ok(())
    }

    fn parse(text: &str, changes: &[Change<'_>]) -> Result<Self> {
        let mut value = json::from_text(text)?;
        ensure!(value.is_object(), "a config is a JSON object, such as {{\"train\": {{\"steps\": 100}}}}");
        ensure!(
            value.get("model_type").is_none(),
            "this is a Hugging Face config; give its folder as the model, or to `--init`"
        );
        version::expect_known(&value, version::FOLDER)?;
        value.as_object_mut().and_then(|keys| keys.shift_remove(schema::KEY));
        for change in changes {
            Self::spell_out_list(&mut value, change.key)?;
            change.apply(&mut value)?;
        }
        let mut config = loop {
            let fault = match json::parse::<Self>(&value) {
                Ok(config) => break config,
                Err(fault) => fault,
            };
            // Changing a section's type drops the file's keys that only the old type had.
            let left_over =
                fault.unknown_key().filter(|key| !changes.iter().any(|change| change.touches(key)));
            let retyped = |(section, _): &(&str, &str)| {
                changes.iter().any(|change| change.key.strip_suffix(".type") == Some(section))
            };
            let Some((section, key)) = left_over.and_then(|key| key.rsplit_once('.')).filter(retyped) else {
                return Err(misplaced::explain(fault, &value));
            };
            if reach(&mut value, section)?
                .as_object_mut()
                .and_then(|section| section.shift_remove(key))
                .is_none()
            {
                bail!(fault);
            }
        };
        let TrainConfig { steps, epochs, steps_as_read, .. } = &mut config.train;
        // A run's own config has both: the steps are what its epochs came to.
        ensure!(
            epochs.is_none() || *steps == TrainConfig::default().steps || config.format_version.is_some(),
            "it has both `train.steps` and `train.epochs`; keep one"
        );
        *steps_as_read = epochs.map(|_| *steps);
        config.check()?;
        Ok(config)
    }
}
