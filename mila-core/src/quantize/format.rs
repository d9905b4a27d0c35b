//! How numbers are held or multiplied.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use serde::de::value::MapAccessDeserializer;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::DType;

/// A float type, or integers. It is written `f32`, `bf16`, `f16` or `int8`; in JSON also as
/// `{"bits": 8, "rounding": "stochastic", "seed": 1}`.
///
/// ```
/// use mila::{DType, Format};
///
/// assert_eq!("int4".parse::<Format>()?, Format::INT4);
/// assert_eq!(Format::from(DType::BF16).to_string(), "bf16");
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// A float type.
    Float(DType),
    /// Integers times a scale.
    Integer(Integers),
}

/// Symmetric integers: zero is zero, and there is no offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Integers {
    bits: u32,
    rounding: Rounding,
}

/// How a number becomes an integer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rounding {
    /// To the nearest, and of two to the even one.
    Nearest,
    /// Stochastic rounding, which is right on average. The random draw follows from this seed, the value and its index.
    Stochastic(u64),
}

impl Integers {
    /// From 2 to 16 bits.
    pub fn new(bits: u32, rounding: Rounding) -> Result<Self> {
        ensure!((2..=16).contains(&bits), "integers have from 2 to 16 bits, not {bits}");
        Ok(Self { bits, rounding })
    }

    /// The number of bits, the sign included.
    pub fn bits(self) -> u32 {
        self.bits
    }

    /// How numbers are rounded to these integers.
    pub fn rounding(self) -> Rounding {
        self.rounding
    }

    /// The key of the random draws, if rounding is stochastic.
    #[doc(hidden)]
    pub fn key(self) -> Option<u32> {
        let Rounding::Stochastic(seed) = self.rounding else { return None };
        Some(crate::Random::new(seed).bits(0) as u32)
    }
}

impl Format {
    /// `int8`
    pub const INT8: Self = Self::Integer(Integers { bits: 8, rounding: Rounding::Nearest });
    /// `int4`
    pub const INT4: Self = Self::Integer(Integers { bits: 4, rounding: Rounding::Nearest });

    /// The integers, if it is not a float type.
    pub fn integers(self) -> Option<Integers> {
        if let Self::Integer(integers) = self { Some(integers) } else { None }
    }
}

impl From<DType> for Format {
    fn from(dtype: DType) -> Self {
        Self::Float(dtype)
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(dtype) => dtype.fmt(f),
            Self::Integer(integers) => f.pad(&format!("int{}", integers.bits)),
        }
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let lower = name.to_ascii_lowercase();
        if let Some(dtype) =
            [DType::F32, DType::BF16, DType::F16].into_iter().find(|dtype| dtype.to_string() == lower)
        {
            return Ok(dtype.into());
        }
        let bits = lower.strip_prefix("int").and_then(|bits| bits.parse().ok());
        let bits = bits.with_context(|| {
            format!("unknown format `{name}`; use f32, bf16, f16, int8, int4 or another intN")
        })?;
        Integers::new(bits, Rounding::Nearest).map(Self::Integer)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Spelled {
    bits: u32,
    #[serde(default)]
    rounding: RoundingName,
    #[serde(default)]
    seed: u64,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum RoundingName {
    #[default]
    Nearest,
    Stochastic,
}

impl Serialize for Format {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self::Integer(Integers { bits, rounding: Rounding::Stochastic(seed) }) => {
                Spelled { bits, rounding: RoundingName::Stochastic, seed }.serialize(serializer)
            }
            _ => serializer.collect_str(self),
        }
    }
}

impl<'de> Deserialize<'de> for Format {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;
        impl<'de> de::Visitor<'de> for Either {
            type Value = Format;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a name such as \"int8\", or an object with `bits`")
            }

            fn visit_str<E: de::Error>(self, name: &str) -> Result<Format, E> {
                name.parse().map_err(E::custom)
            }

            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Format, A::Error> {
                let Spelled { bits, rounding, seed } = Spelled::deserialize(MapAccessDeserializer::new(map))?;
                let rounding = if rounding == RoundingName::Nearest {
                    Rounding::Nearest
                } else {
                    Rounding::Stochastic(seed)
                };
                Integers::new(bits, rounding).map(Format::Integer).map_err(de::Error::custom)
            }
        }
        deserializer.deserialize_any(Either)
    }
}
