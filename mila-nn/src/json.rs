//! Reading configs, with errors that give the key's path and the nearest valid name.

use std::collections::HashSet;
use std::fmt;

use serde::de::{DeserializeOwned, Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::pattern::suggestion;

/// What is wrong, and at which dotted key.
#[derive(Debug, PartialEq)]
pub struct Fault {
    path: String,
    message: String,
}

/// This form is read back by [`Fault::within`], which lets a fault cross serde's string errors.
impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.path.is_empty() {
            f.write_str(&self.message)
        } else {
            write!(f, "`{}`: {}", self.path, self.message)
        }
    }
}

impl std::error::Error for Fault {}

fn join(outer: &str, inner: &str) -> String {
    if outer.is_empty() || inner.is_empty() { format!("{outer}{inner}") } else { format!("{outer}.{inner}") }
}

impl Fault {
    /// The dotted key, if the fault is that it is unknown.
    pub fn unknown_key(&self) -> Option<&str> {
        self.message.starts_with("unknown key").then_some(&self.path)
    }

    pub(crate) fn new(path: &str, message: String) -> Self {
        Self { path: path.into(), message }
    }

    /// Serde's `message` at `path`, which may itself be a fault from further in.
    pub(crate) fn within(path: &str, message: &str) -> Self {
        if let Some((inner, message)) = message.strip_prefix('`').and_then(|rest| rest.split_once("`: ")) {
            return Self::new(&join(path, inner), message.into());
        }
        let quoted: Vec<&str> = message.split('`').skip(1).step_by(2).collect();
        match quoted.split_first() {
            Some((key, valid)) if message.starts_with("unknown field") => {
                let complete = path.rsplit('.').next() == Some(key);
                Self::new(&if complete { path.into() } else { join(path, key) }, unknown("key", key, valid))
            }
            Some((value, valid)) if message.starts_with("unknown variant") => {
                Self::new(path, unknown("value", value, valid))
            }
            _ => Self::new(
                path,
                message
                    .replace("expected usize", "expected a whole number, 0 or more")
                    .replace("expected u64", "expected a whole number, 0 or more")
                    .replace("expected f64", "expected a number"),
            ),
        }
    }
}

/// Says that `given` is no valid `what`, and suggests the nearest that is.
pub fn unknown(what: &str, given: &str, valid: &[&str]) -> String {
    if valid.is_empty() {
        return format!("unknown {what} `{given}`; this section takes none");
    }
    format!(
        "unknown {what} `{given}`{} (valid: {})",
        suggestion(given, valid.iter().copied()),
        valid.join(", ")
    )
}

/// Fails on a key that an object has twice, of which `Value` would silently keep the last.
struct Unrepeated;

impl<'de> Deserialize<'de> for Unrepeated {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self)
    }
}

macro_rules! accept {
    ($($visit:ident($($scalar:ty)?)),*) => {$(
        fn $visit<E>(self $(, _: $scalar)?) -> Result<Self, E> {
            Ok(self)
        }
    )*};
}

impl<'de> Visitor<'de> for Unrepeated {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    accept!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self, A::Error> {
        while list.next_element::<Self>()?.is_some() {}
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Self, A::Error> {
        let mut keys = HashSet::new();
        while let Some(key) = object.next_key::<String>()? {
            if let Some(key) = keys.replace(key) {
                return Err(A::Error::custom(format!("the key `{key}` is given twice")));
            }
            object.next_value::<Self>()?;
        }
        Ok(self)
    }
}

/// Reads JSON that a person wrote.
pub fn from_text(text: &str) -> anyhow::Result<Value> {
    let value = serde_json::from_str::<Unrepeated>(text).and_then(|_| serde_json::from_str(text));
    value.map_err(|error| {
        let hint = if error.to_string().starts_with("recursion limit") {
            "; lists and objects may nest 127 deep at most"
        } else if error.is_syntax() {
            "; JSON takes straight double quotes, and no comments or trailing commas"
        } else {
            ""
        };
        anyhow::anyhow!("not valid JSON: {error}{hint}")
    })
}

/// `value` with numbers such as `12.0` and `1e4` as integers, which is all that serde takes for a count.
fn with_integers(value: &Value) -> Value {
    const EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
    match (value, value.as_f64()) {
        (Value::Array(list), _) => list.iter().map(with_integers).collect(),
        (Value::Object(object), _) => object.iter().map(|(key, value)| (key, with_integers(value))).collect(),
        (_, Some(number)) if number.fract() == 0.0 && number.abs() < EXACT => (number as i64).into(),
        _ => value.clone(),
    }
}

/// Reads `value` as a `T`, taking whole floats as integers if need be.
fn attempt<T: DeserializeOwned>(value: &Value) -> Result<T, Fault> {
    T::deserialize(value).or_else(|_| serde_path_to_error::deserialize(&with_integers(value))).map_err(
        |error| {
            let path = error.path().to_string();
            Fault::within(if path == "." { "" } else { &path }, &error.inner().to_string())
        },
    )
}

/// Reads `value` as a `T`.
pub fn parse<T: DeserializeOwned>(value: &Value) -> Result<T, Fault> {
    attempt(value).map_err(|mut fault| {
        // Serde loses the path within an enum that is tagged by "type". The key at fault is the one
        // without which the error changes.
        if let Some(object) =
            value.as_object().filter(|object| fault.path.is_empty() && object.contains_key("type"))
        {
            let culprit = object.keys().filter(|&key| key != "type").find(|&key| {
                let mut rest = object.clone();
                rest.shift_remove(key);
                attempt::<T>(&rest.into()).err().as_ref() != Some(&fault)
            });
            fault.path = culprit.cloned().unwrap_or_default();
        }
        fault
    })
}

/// Reads an object that is chosen by `"type"`, which is `default` if left out. A bare name is a type too.
pub fn typed<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    deserializer: D,
    default: &str,
) -> Result<T, D::Error> {
    parse(&with_type(Value::deserialize(deserializer)?, default)).map_err(D::Error::custom)
}

/// `value` as an object with a `"type"`: its own, the bare name that it is, or else `default`.
pub(crate) fn with_type(value: Value, default: &str) -> Value {
    match value {
        Value::String(name) => serde_json::json!({ "type": name }),
        Value::Object(mut object) if !object.contains_key("type") => {
            object.shift_insert(0, "type".into(), default.into());
            object.into()
        }
        other => other,
    }
}

/// Reads a section that `true` turns on with its defaults, and `false` or `null` turns off.
pub(crate) fn switch<'de, D: Deserializer<'de>, T: DeserializeOwned + Default>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::Null | Value::Bool(false) => Ok(None),
        Value::Bool(true) => Ok(Some(T::default())),
        section => parse(&section).map(Some).map_err(D::Error::custom),
    }
}

/// Lays `patch` over `base`. Objects merge key by key, unless the patch names another `"type"`.
pub fn merge(base: &mut Value, patch: &Value) {
    match (base, patch) {
        (Value::Object(base), Value::Object(patch))
            if patch.get("type").is_none_or(|kind| base.get("type") == Some(kind)) =>
        {
            for (key, value) in patch {
                merge(base.entry(key).or_insert(Value::Null), value);
            }
        }
        (base, patch) => *base = patch.clone(),
    }
}

/// Whether a size is left at 0, for a component to take from the model around it.
pub fn is_unset(size: &usize) -> bool {
    *size == 0
}
