//! Element types.

use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DType {
    /// For gradient checks and running totals.
    F64,
    /// The default.
    F32,
    /// 16 bits with the range of f32.
    BF16,
    /// IEEE half precision.
    F16,
    /// Token ids, positions and other indices.
    I32,
}

impl DType {
    /// The bytes of one element.
    #[inline]
    pub const fn bytes(self) -> usize {
        match self {
            Self::F64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::BF16 | Self::F16 => 2,
        }
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        !matches!(self, Self::I32)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F64 => "f64",
            Self::F32 => "f32",
            Self::BF16 => "bf16",
            Self::F16 => "f16",
            Self::I32 => "i32",
        })
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that a tensor can hold: `f64`, `f32`, [`bf16`], [`f16`](struct@f16) or `i32`.
pub trait Element: bytemuck::Pod + Send + Sync + fmt::Debug + sealed::Sealed {
    /// The matching [`DType`].
    const DTYPE: DType;
    /// The nearest value of this type; integers round towards zero.
    fn from_f64(value: f64) -> Self;
    /// The same value, exactly.
    fn into_f64(self) -> f64;
}

macro_rules! elements {
    ($($type:ty, $dtype:ident, $from:expr;)*) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                $from(value)
            }
            #[inline(always)]
            fn into_f64(self) -> f64 {
                self.into()
            }
        }
    )*};
}

elements! {
    f64, F64, std::convert::identity;
    f32, F32, |value| value as f32;
    bf16, BF16, |value| bf16::from_f32(value as f32);
    f16, F16, |value| f16::from_f32(value as f32);
    i32, I32, |value| value as i32;
}

/// Evaluates `$body` with `$T` standing for the element type of `$dtype`.
#[doc(hidden)]
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        match $dtype {
            $crate::DType::F64 => {
                type $T = f64;
                $body
            }
            $crate::DType::F32 => {
                type $T = f32;
                $body
            }
            $crate::DType::BF16 => {
                type $T = $crate::bf16;
                $body
            }
            $crate::DType::F16 => {
                type $T = $crate::f16;
                $body
            }
            _ => {
                type $T = i32;
                $body
            }
        }
    };
}
