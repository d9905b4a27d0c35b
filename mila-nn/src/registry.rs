//! The component types that a config can name.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use mila_core::custom::catch;
use mila_core::{ActivationFunction, Device};
use parking_lot::RwLock;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use crate::json::{self, Fault};
use crate::layers::built_in_types;
use crate::{Component, Init, Layer, Listing, Loss, Named, Operator, catalogue};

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

/// A component of any of the three kinds.
pub(crate) enum Declared {
    Layer(Box<dyn Layer>),
    Operator(Box<dyn Operator>),
    Loss(Box<dyn Loss>),
}

/// How to read the config of one component type, and to make the component.
#[derive(Clone, Copy)]
pub(crate) struct Factory {
    /// Checks the settings and writes out their defaults, after shrinking them if asked to.
    resolve: fn(&Value, bool) -> Result<Value>,
    declare: fn(&Value, &Site, &Device) -> Result<Declared>,
    /// A user's type has none.
    schema: Option<Describe>,
    is_layer: bool,
    /// Whether a user's type can take its name.
    yields: bool,
}

type Describe = fn(&mut SchemaGenerator) -> Schema;

fn declare<C: Component>(settings: &Value, site: &Site, device: &Device) -> Result<Box<C>> {
    let mut config: C::Config = json::parse(settings)?;
    C::inherit(&mut config, site);
    Ok(Box::new(C::declare(config, device)?))
}

impl Factory {
    fn new<C: Component>(declare: fn(&Value, &Site, &Device) -> Result<Declared>) -> Self {
        let resolve = |settings: &Value, shrink| {
            let mut config: C::Config = json::parse(settings)?;
            if shrink {
                C::shrink(&mut config);
            }
            Ok(serde_json::to_value(config)?)
        };
        Self { resolve, declare, schema: None, is_layer: false, yields: false }
    }

    fn of<C: Component + Layer + 'static>() -> Self {
        let factory = Self::new::<C>(|settings, site, device| {
            Ok(Declared::Layer(declare::<C>(settings, site, device)?))
        });
        Self { is_layer: true, ..factory }
    }

    pub(crate) fn with_schema<C: Component<Config: JsonSchema> + Layer + 'static>() -> Self {
        Self { schema: Some(C::Config::json_schema), ..Self::of::<C>() }
    }

    pub(crate) fn of_operator<C: Component + Operator + 'static>() -> Self {
        Self::new::<C>(|settings, site, device| Ok(Declared::Operator(declare::<C>(settings, site, device)?)))
    }

    pub(crate) fn of_loss<C: Component + Loss + 'static>() -> Self {
        Self::new::<C>(|settings, site, device| Ok(Declared::Loss(declare::<C>(settings, site, device)?)))
    }

    fn named(kind: &str) -> Result<Self, Fault> {
        let types = TYPES.read();
        let unknown = || {
            if json::parse::<ActivationFunction>(&kind.into()).is_ok() {
                return format!(
                    r#"`{kind}` is a function; write {{"type": "activation", "function": "{kind}"}}"#
                );
            }
            let message = json::unknown("type", kind, &Vec::from_iter(types.keys().map(String::as_str)));
            message + "; a type of your own needs a program that calls `mila::nn::register`"
        };
        types.get(kind).copied().ok_or_else(|| Fault::new("type", unknown()))
    }
}

/// Runs the code of a type that may be a user's. Its errors stay as they are, and its panic becomes one.
fn catch_panic<R>(kind: &str, work: impl FnOnce() -> Result<R>) -> Result<R> {
    catch(|| Ok(work())).with_context(|| format!("`{kind}`"))?
}

static TYPES: LazyLock<RwLock<BTreeMap<String, Factory>>> = LazyLock::new(|| {
    let own = built_in_types().into_iter().map(|row| (row.kind, row.factory));
    let catalogue =
        catalogue::factories().into_iter().map(|(kind, factory)| (kind, Factory { yields: true, ..factory }));
    RwLock::new(own.chain(catalogue).map(|(kind, factory)| (kind.to_owned(), factory)).collect())
});

/// Every type of layer, with the schema of its settings if it is built in.
pub(crate) fn schemas() -> Vec<(String, Option<Describe>)> {
    let types = TYPES.read();
    let layers = types.iter().filter(|(_, factory)| factory.is_layer);
    layers.map(|(kind, factory)| (kind.clone(), factory.schema)).collect()
}

/// Lets every config in this process name `C` as `"type": kind`. A name can be taken once. One of the
/// [catalogue](crate::catalogue) is free to take, and then means `C`.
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
    let is_free = types.get(kind).is_none_or(|factory| factory.yields);
    ensure!(is_free, "a component type named `{kind}` exists already; choose another name");
    types.insert(kind.into(), Factory::of::<C>());
    Ok(())
}

/// The config of a layer, an operator or a loss of any registered type: in JSON, its settings beside `"type"`.
///
/// ```
/// use mila::nn::{InitSpec, LayerConfig, Sequential, Site};
/// use mila::prelude::*;
///
/// let device = mila::default_device()?;
/// let json = r#"[{"type": "conv2d", "in_channels": 1, "out_channels": 8, "kernel_size": 3}, {"type": "relu6"}]"#;
/// let mut network = Sequential::new();
/// for layer in serde_json::from_str::<Vec<LayerConfig>>(json)? {
///     network.push(layer.declare(&Site::default(), &device)?);
/// }
/// network.init_weights(&InitSpec::new(0))?;
/// assert_eq!(*network.build([4, 1, 28, 28])?.output, [4, 8, 26, 26]);
/// # Ok::<(), mila::Error>(())
/// ```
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

    pub(crate) fn declare_any(&self, site: &Site, device: &Device) -> Result<Declared> {
        let declare = Factory::named(&self.kind)?.declare;
        catch_panic(&self.kind, || {
            let declared = declare(&self.settings.clone().into(), site, device)?;
            let Declared::Layer(layer) = declared else { return Ok(declared) };
            // `visit` can't fail later, so a panic in it has to show now.
            Listing::of(&*layer);
            Ok(Declared::Layer(Named::boxed(layer)))
        })
    }

    /// The layer, with unbound parameters. It inherits from `site`; outside a model, give the default.
    pub fn declare(&self, site: &Site, device: &Device) -> Result<Box<dyn Layer>> {
        match self.declare_any(site, device)? {
            Declared::Layer(layer) => Ok(layer),
            other => self.refuse(&other, "a layer, which has one input"),
        }
    }

    /// The operator, if the type is one, such as `add`.
    pub fn declare_operator(&self, device: &Device) -> Result<Box<dyn Operator>> {
        match self.declare_any(&Site::default(), device)? {
            Declared::Operator(operator) => Ok(operator),
            other => self.refuse(&other, "an operator"),
        }
    }

    /// The loss, if the type is one, such as `l1_loss`.
    pub fn declare_loss(&self, device: &Device) -> Result<Box<dyn Loss>> {
        match self.declare_any(&Site::default(), device)? {
            Declared::Loss(loss) => Ok(loss),
            other => self.refuse(&other, "a loss"),
        }
    }

    fn refuse<T>(&self, declared: &Declared, wanted: &str) -> Result<T> {
        let (what, method) = match declared {
            Declared::Layer(_) => ("a layer", "declare"),
            Declared::Operator(_) => ("an operator", "declare_operator"),
            Declared::Loss(_) => ("a loss", "declare_loss"),
        };
        bail!(
            "`{}` is {what}, and not {wanted}; choose another type, or make it with `LayerConfig::{method}`",
            self.kind
        )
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
