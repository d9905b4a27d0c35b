//! The forms in which a parameter's value can be resident.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use anyhow::{Result, bail};

use crate::Tensor;
use crate::quantize::{Codes, Layout};

/// A value rearranged for fast inference. It replaces the dense tensor, so it must give it back exactly.
pub trait Packed: Any + Send + Sync {
    /// The tensor that was packed, bit for bit.
    fn unpack(&self) -> Result<Tensor>;
    /// The memory that this form takes.
    fn bytes(&self) -> usize;

    /// The layout of its codes, if this form is quantized.
    #[doc(hidden)]
    fn code_layout(&self) -> Option<Layout> {
        None
    }

    #[doc(hidden)]
    fn read_codes(&self) -> Result<Codes> {
        bail!("the weights are not quantized")
    }
}

/// A parameter's value, as an operation borrows it.
#[derive(Clone)]
#[non_exhaustive]
pub enum Weights {
    /// Row-major, as training needs it.
    Dense(Tensor),
    /// Packed for inference.
    Packed(Arc<dyn Packed>),
}

impl Weights {
    /// The dense tensor, or an error if the value is packed.
    pub fn dense(&self) -> Result<&Tensor> {
        match self {
            Self::Dense(tensor) => Ok(tensor),
            Self::Packed(_) => {
                bail!("the weights are packed for inference; build for training to unpack them")
            }
        }
    }

    /// The packed form, if it is a `P`.
    pub fn packed<P: Packed>(&self) -> Option<&P> {
        match self {
            Self::Dense(_) => None,
            Self::Packed(packed) => (&**packed as &dyn Any).downcast_ref(),
        }
    }

    /// The value as a tensor, unpacked if need be.
    pub fn to_tensor(&self) -> Result<Tensor> {
        match self {
            Self::Dense(tensor) => Ok(tensor.clone()),
            Self::Packed(packed) => packed.unpack(),
        }
    }

    #[doc(hidden)]
    pub fn code_layout(&self) -> Option<Layout> {
        if let Self::Packed(packed) = self { packed.code_layout() } else { None }
    }

    /// The memory that the value takes.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Dense(tensor) => tensor.bytes(),
            Self::Packed(packed) => packed.bytes(),
        }
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dense(tensor) => write!(f, "Dense({tensor:?})"),
            Self::Packed(packed) => write!(f, "Packed({} bytes)", packed.bytes()),
        }
    }
}
