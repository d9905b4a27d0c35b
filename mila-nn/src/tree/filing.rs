//! A parameter that is a stack of matrices here, and has another layout in state dicts.

use std::sync::Arc;

use anyhow::{Result, ensure};
use mila_core::lazy::LazyTensor;
use mila_core::{DType, Shape, Tensor};

use super::Source;
use super::value::Value;

/// The layout in a state dict.
#[derive(Clone, Copy)]
pub(crate) struct Filing {
    pub shape: Shape,
    transposed: bool,
}

impl Filing {
    pub fn new(own: Shape, shape: Shape, transposed: bool) -> Result<Self> {
        ensure!(
            own.len() >= 2 && own.elements() == shape.elements(),
            "{own} can't be saved as {shape}; it must be matrices with as many elements"
        );
        // Loading tells the two layouts apart by their shapes.
        let moves_elements = transposed && !own[own.len() - 2..].contains(&1);
        ensure!(
            own != shape || !moves_elements,
            "transposed matrices need a shape other than their own {own}"
        );
        Ok(Self { shape, transposed })
    }
}

/// A tensor under another shape.
struct Rearranged {
    from: Arc<dyn Source>,
    /// The matrices that it is read as, if those are to be transposed.
    matrices: Option<Shape>,
    shape: Shape,
}

impl Source for Rearranged {
    fn shape(&self) -> Shape {
        self.shape
    }

    fn dtype(&self) -> DType {
        self.from.dtype()
    }

    fn read(&self) -> Result<Tensor> {
        let mut tensor = self.from.read()?;
        if let Some(matrices) = self.matrices {
            tensor = LazyTensor::from(tensor).reshape(matrices)?.transpose(-1, -2)?.realize()?;
        }
        tensor.fit(self.shape)?;
        Ok(tensor)
    }

    fn is_on_disk(&self) -> bool {
        self.from.is_on_disk()
    }
}

impl Value {
    /// `held`, which is this parameter's value, as a state dict has it. Quantized rows stay as they are.
    pub fn as_saved(&self, held: Arc<dyn Source>) -> Arc<dyn Source> {
        let Some(Filing { shape, transposed }) = self.filing.filter(|_| held.code_layout().is_none()) else {
            return held;
        };
        Arc::new(Rearranged { from: held, matrices: transposed.then_some(self.spec.shape), shape })
    }

    /// The reverse of [`as_saved`](Self::as_saved). A source of any other shape stays as it is.
    pub fn as_held(&self, saved: Arc<dyn Source>) -> Arc<dyn Source> {
        let own = self.spec.shape;
        let is_filed = |filing: &Filing| saved.shape() == filing.shape && filing.shape != own;
        let Some(filing) = self.filing.filter(is_filed) else { return saved };
        let rows = own.len() - 2;
        let turned = own.with_size(rows, own.width()).with_width(own[rows]);
        Arc::new(Rearranged { from: saved, matrices: filing.transposed.then_some(turned), shape: own })
    }
}
