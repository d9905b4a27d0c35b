//! Values that are produced on demand.

use std::fmt;
use std::sync::Arc;

use anyhow::{Result, bail};
use mila_core::quantize::{Codes, Layout};
use mila_core::{DType, Shape, Tensor, Weights};

use super::ParameterSpec;

/// A tensor that is produced when it is asked for, and is the same each time.
pub trait Source: Send + Sync {
    /// The tensor's shape.
    fn shape(&self) -> Shape;
    /// The tensor's dtype.
    fn dtype(&self) -> DType;
    /// Produces the tensor.
    fn read(&self) -> Result<Tensor>;
    /// Whether the value lives in a file, so that a copy in memory can be evicted.
    fn is_on_disk(&self) -> bool {
        false
    }

    /// The layout of its codes, if the tensor stands for quantized weights.
    #[doc(hidden)]
    fn code_layout(&self) -> Option<Layout> {
        None
    }

    #[doc(hidden)]
    fn read_codes(&self) -> Result<Codes> {
        bail!("the tensor is not quantized")
    }
}

impl Source for Tensor {
    fn shape(&self) -> Shape {
        self.shape()
    }

    fn dtype(&self) -> DType {
        self.dtype()
    }

    fn read(&self) -> Result<Tensor> {
        Ok(self.clone())
    }
}

/// A value as a parameter holds it: converted to the parameter's spec, or unpacked.
pub(super) struct Held {
    pub spec: ParameterSpec,
    pub from: Origin,
}

pub(super) enum Origin {
    Source(Arc<dyn Source>),
    Resident(Weights),
}

impl Source for Held {
    fn shape(&self) -> Shape {
        self.spec.shape
    }

    fn dtype(&self) -> DType {
        self.spec.dtype
    }

    fn read(&self) -> Result<Tensor> {
        let tensor = match &self.from {
            Origin::Source(source) => source.read()?,
            Origin::Resident(weights) => weights.to_tensor()?,
        };
        tensor.expect_shape("a value", self.spec.shape)?;
        tensor.to(&self.spec.device, self.spec.dtype)
    }

    fn is_on_disk(&self) -> bool {
        matches!(&self.from, Origin::Source(source) if source.is_on_disk())
    }

    fn code_layout(&self) -> Option<Layout> {
        match &self.from {
            Origin::Source(source) => source.code_layout(),
            Origin::Resident(weights) => weights.code_layout(),
        }
    }

    fn read_codes(&self) -> Result<Codes> {
        let codes = match &self.from {
            Origin::Source(source) => source.read_codes()?,
            Origin::Resident(Weights::Packed(packed)) => packed.read_codes()?,
            Origin::Resident(_) => bail!("the value is not quantized"),
        };
        Ok(Codes { dtype: self.spec.dtype, ..codes })
    }
}

impl fmt::Debug for dyn Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Source({} {})", self.dtype(), self.shape())
    }
}
