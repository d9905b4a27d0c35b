//! The component types that a config can name.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use mila_core::Device;
use mila_core::custom::catch;
use parking_lot::RwLock;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use crate::json::{self, Fault};
use crate::layers::built_in_types;
use crate::{Component, Init, Layer, Listing, Named};

/// The model-wide settings, which a component's config can inherit.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Site {
    /// The width of the residual stream.
    pub width: usize,
    /// The number of token ids.
    pub vocab: usize,
    /// The longest sequence.
    pub context: usize,
    /// Whether layers that can have a bias do.
    pub bias: Option<bool>,
    /// How matrices are initialised.
    pub init: Option<Init>,
    /// How matrices that write to the residual stream are initialised.
    pub output_init: Option<Init>,
}

/// How to read the config of one component type, and to make the component.
#[derive(Clone, Copy)]
pub(crate) struct Factory {
    /// Checks the settings and writes out their defaults, after shrinking them if asked to.
    resolve: fn(&Value, bool) -> Result<Value>,
    declare: fn(&Value, &Site, &Device) -> Result<Box<dyn Layer>>,
    /// A user's type has none.
    schema: Option<Describe>,
}

type Describe = fn(&mut SchemaGenerator) -> Schema;

impl Factory {
    fn of<C: Component + Layer + 'static>() -> Self {
        Self {
            resolve: |settings, shrink| {
                let mut config: C::Config = json::parse(settings)?;
                if shrink {
                    C::shrink(&mut config);
                }
                Ok(serde_json::to_value(config)?)
            },
            declare: |settings, site, device| {
                let mut config: C::Config = json::parse(settings)?;
                C::inherit(&mut config, site);
                Ok(Box::new(C::declare(config, device)?))
            },
            schema: None,
        }
    }

    pub(crate) fn with_schema<C: Component<Config: JsonSchema> + Layer + 'static>() -> Self {
        Self { schema: Some(C::Config::json_schema), ..Self::of::<C>() }
    }

    fn named(kind: &str) -> Result<Self, Fault> {
        let types = TYPES.read();
        let unknown = || json::unknown("type", kind, &types.keys().map(String::as_str).collect::<Vec<_>>());
        types.get(kind).copied().ok_or_else(|| Fault::new("type", unknown()))
    }
}

/// Runs the code of a type that may be a user's. Its errors stay as they are, and its panic becomes one.
fn catch_panic<R>(kind: &str, work: impl FnOnce() -> Result<R>) -> Result<R> {
    catch(|| Ok(work())).with_context(|| format!("`{kind}`"))?
}

static TYPES: LazyLock<RwLock<BTreeMap<String, Factory>>> = LazyLock::new(|| {
    RwLock::new(built_in_types().into_iter().map(|row| (row.kind.to_owned(), row.factory)).collect())
});

/// Every type, with the schema of its settings if it is built in.
pub(crate) fn schemas() -> Vec<(String, Option<Describe>)> {
    TYPES.read().iter().map(|(kind, factory)| (kind.clone(), factory.schema)).collect()
}

/// Whether a user registered the type `kind`.
pub(crate) fn is_custom(kind: &str) -> bool {
    TYPES.read().get(kind).is_some_and(|factory| factory.schema.is_none())
}

/// Lets every config in this process name `C` as `"type": kind`. A name can be taken once.
///
/// ```
/// use mila::nn::{Model, ModelConfig, Tanh, register};
/// use mila::prelude::*;
///
/// register::<Tanh>("squash")?; // usually a type of your own
/// let config = ModelConfig::from_json(r#"{"vocab": 5, "context": 8, "block": {"norm": "squash"}}"#)?;
/// Model::declare(config, &mila::default_device()?)?;
/// # Ok::<(), mila::Error>(())
/// ```
pub fn register<C: Component + Layer + 'static>(kind: &str) -> Result<()> {
    let mut types = TYPES.write();
    ensure!(!types.contains_key(kind), "a component type named `{kind}` exists already; choose another name");
    types.insert(kind.into(), Factory::of::<C>());
    Ok(())
}

/// The config of a layer of any registered type: in JSON, its settings beside `"type"`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct LayerConfig {
    #[serde(rename = "type")]
    kind: String,
    #[serde(flatten)]
    settings: Map<String, Value>,
}

impl LayerConfig {
    /// A layer of type `kind`, with that type's config.
    pub fn new(kind: &str, config: &impl Serialize) -> Result<Self> {
        Self::resolved(kind, &serde_json::to_value(config)?, false)
    }

    /// A built-in type with its defaults.
    pub(crate) fn plain(kind: &str) -> Self {
        Self::new(kind, &Map::new()).expect("every built-in type has defaults")
    }

    fn resolved(kind: &str, settings: &Value, shrink: bool) -> Result<Self> {
        let resolve = Factory::named(kind)?.resolve;
        let settings = catch_panic(kind, || resolve(settings, shrink))?;
        Ok(Self {
            kind: kind.into(),
            settings: json::parse(&settings).context("a config must be an object")?,
        })
    }

    /// The type's name.
    pub fn kind(&self) -> &str {
        &self.kind
    }

    /// The settings, as the type's own config.
    pub fn settings<C: DeserializeOwned>(&self) -> Result<C> {
        Ok(json::parse(&self.settings.clone().into())?)
    }

    pub(crate) fn declare(&self, site: &Site, device: &Device) -> Result<Box<dyn Layer>> {
        let declare = Factory::named(&self.kind)?.declare;
        catch_panic(&self.kind, || {
            let layer = declare(&self.settings.clone().into(), site, device)?;
            // `visit` can't fail later, so a panic in it has to show now.
            Listing::of(&*layer);
            Ok(Named::boxed(layer))
        })
    }

    pub(crate) fn shrunk(&self) -> Result<Self> {
        Self::resolved(&self.kind, &self.settings.clone().into(), true)
    }
}

impl<'de> Deserialize<'de> for LayerConfig {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut settings = Map::deserialize(deserializer)?;
        let kind = settings.shift_remove("type").ok_or_else(|| D::Error::missing_field("type"))?;
        let kind = kind.as_str().ok_or_else(|| D::Error::custom("`type`: expected a name in quotes"))?;
        Self::resolved(kind, &settings.into(), false).map_err(D::Error::custom)
    }
}
