//! The objectives that `train.objective` can name.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result, bail, ensure};
use mila_core::custom::catch;
use mila_nn::{NoSettings, json};
use parking_lot::RwLock;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value, json};

use super::distill::Distill;
use super::dpo::Dpo;
use super::language_task::LanguageTask;
use super::next_token::NextToken;
use super::objective::Objective;
use crate::data::Task;
use crate::model::LanguageModel;

const DEFAULT: &str = "next_token";
const DPO: &str = "dpo";
const DISTILL: &str = "distill";

/// The built-in objectives, and then those that the program registers.
static OBJECTIVES: LazyLock<RwLock<BTreeMap<String, Factory>>> = LazyLock::new(|| {
    let built_in = [
        (DEFAULT, Factory::built_in(|_: NoSettings, task| Ok(NextToken::new(task)))),
        (DPO, Factory::built_in(Dpo::new)),
        (DISTILL, Factory::built_in(Distill::new)),
    ];
    RwLock::new(built_in.into_iter().map(|(name, factory)| (name.to_owned(), factory)).collect())
});

pub(crate) type LanguageObjective = Box<dyn Objective<Module = LanguageModel>>;
type Make = dyn Fn(&Value, LanguageTask) -> Result<LanguageObjective> + Send + Sync;

#[derive(Clone)]
struct Factory {
    /// Checks the settings, and writes out their defaults.
    resolve: fn(&Value) -> Result<Value>,
    make: Arc<Make>,
    /// The schema of the settings, which only built-in objectives have.
    schema: Option<fn(&mut SchemaGenerator) -> Schema>,
}

impl Factory {
    fn new<S, O>(make: impl Fn(S, LanguageTask) -> Result<O> + Send + Sync + 'static) -> Self
    where
        S: Serialize + DeserializeOwned,
        O: Objective<Module = LanguageModel> + 'static,
    {
        Self {
            resolve: resolve::<S>,
            make: Arc::new(move |settings, task| Ok(Box::new(make(json::parse(settings)?, task)?))),
            schema: None,
        }
    }

    fn built_in<S, O>(make: impl Fn(S, LanguageTask) -> Result<O> + Send + Sync + 'static) -> Self
    where
        S: Serialize + DeserializeOwned + JsonSchema,
        O: Objective<Module = LanguageModel> + 'static,
    {
        Self { schema: Some(S::json_schema), ..Self::new(make) }
    }

    fn named(name: &str) -> Result<Self> {
        let all = OBJECTIVES.read();
        all.get(name).cloned().with_context(|| {
            let names: Vec<_> = all.keys().map(String::as_str).collect();
            let unknown = json::unknown("objective", name, &names);
            format!("{unknown}; one of your own needs the program that calls `register_objective` for it")
        })
    }
}

/// Checks `settings` against `S`, and writes out their defaults. A key that `S` would pass over is refused.
fn resolve<S: Serialize + DeserializeOwned>(settings: &Value) -> Result<Value> {
    let resolved = serde_json::to_value(json::parse::<S>(settings)?)?;
    let mut ignored = None;
    let _: S = serde_ignored::deserialize(settings, |key| ignored = Some(key.to_string()))?;
    if let Some(key) = ignored {
        let valid: Vec<_> =
            resolved.as_object().into_iter().flat_map(Map::keys).map(String::as_str).collect();
        bail!("`{key}`: {}", json::unknown("key", &key, &valid));
    }
    Ok(resolved)
}

/// Lets every config in this process give `name` as its `train.objective`. A name can be taken once.
///
/// `make` gets a struct of the settings that stand beside `"type"` in the config, and the model and the data that the
/// rest of the config describes. `examples/custom_objective.rs` is a whole program.
///
/// ```
/// use mila::nn::NoSettings;
/// use mila::{Config, NextToken};
///
/// mila::register_objective("mine", |_: NoSettings, task| Ok(NextToken::new(task)))?; // usually your own type
/// let config = Config::load("quickstart", &["train.objective=mine"])?;
/// assert_eq!(config.train.objective.kind(), "mine");
/// # Ok::<(), mila::Error>(())
/// ```
pub fn register_objective<S, O>(
    name: &str,
    make: impl Fn(S, LanguageTask) -> Result<O> + Send + Sync + 'static,
) -> Result<()>
where
    S: Serialize + DeserializeOwned,
    O: Objective<Module = LanguageModel> + 'static,
{
    let mut all = OBJECTIVES.write();
    ensure!(!all.contains_key(name), "an objective named `{name}` exists already; choose another name");
    all.insert(name.into(), Factory::new(make));
    Ok(())
}

/// A registered objective: in JSON its name, or its settings beside `"type"`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ObjectiveConfig {
    #[serde(rename = "type")]
    kind: String,
    #[serde(flatten)]
    settings: Map<String, Value>,
}

impl Default for ObjectiveConfig {
    fn default() -> Self {
        Self { kind: DEFAULT.into(), settings: Map::new() }
    }
}

impl ObjectiveConfig {
    /// The objective `kind`, with its settings.
    pub fn new(kind: &str, settings: &impl Serialize) -> Result<Self> {
        let resolve = Factory::named(kind)?.resolve;
        let settings = serde_json::to_value(settings)?;
        let settings = catch(|| resolve(&settings))?;
        let settings = json::parse(&settings).context("an objective's settings must be an object")?;
        Ok(Self { kind: kind.into(), settings })
    }

    /// The name that it is registered under.
    pub fn kind(&self) -> &str {
        &self.kind
    }

    /// What its records are read as.
    pub(crate) fn task(&self) -> Task {
        if self.kind == DPO { Task::Preference } else { Task::NextToken }
    }

    /// The model that it distils, if any.
    pub(crate) fn teacher(&self) -> Option<&Path> {
        self.settings.get("teacher")?.as_str().filter(|_| self.kind == DISTILL).map(Path::new)
    }

    pub(crate) fn set_teacher(&mut self, teacher: &Path) {
        self.settings.insert("teacher".into(), teacher.to_string_lossy().into());
    }

    pub(crate) fn make(&self, task: LanguageTask) -> Result<LanguageObjective> {
        let make = Factory::named(&self.kind)?.make;
        catch(|| make(&self.settings.clone().into(), task))
            .with_context(|| format!("`train.objective` `{}`", self.kind))
    }
}

impl<'de> Deserialize<'de> for ObjectiveConfig {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut settings: Map<String, Value> = json::typed(deserializer, DEFAULT)?;
        let Some(Value::String(kind)) = settings.shift_remove("type") else {
            return Err(D::Error::custom("`type`: expected a name in quotes"));
        };
        Self::new(&kind, &settings).map_err(D::Error::custom)
    }
}

impl JsonSchema for ObjectiveConfig {
    fn schema_name() -> Cow<'static, str> {
        "ObjectiveConfig".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let all = OBJECTIVES.read().clone();
        let mut forms = vec![json!({"enum": all.keys().collect::<Vec<_>>()})];
        for (name, factory) in &all {
            let mut form = match factory.schema {
                Some(schema) => schema(generator).to_value(),
                None => json!({"type": "object"}),
            };
            form["properties"]["type"] = json!({"const": name});
            if name != DEFAULT {
                let mut required = form["required"].as_array().cloned().unwrap_or_default();
                required.push("type".into());
                form["required"] = required.into();
            }
            forms.push(form);
        }
        json_schema!({"anyOf": forms})
    }
}
