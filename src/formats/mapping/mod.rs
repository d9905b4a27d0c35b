//! How one of our parameters is made of a file's tensors. Reading and writing follow the same [`Mapping`], in
//! transformers' format, in PEFT's and in GGUF.

mod fit;
mod naming;
pub(crate) mod pieces;
mod swap;

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
pub(super) use fit::{join_all, listed};
use mila_core::{DType, Device, Shape, Tensor};
use mila_cpu::CpuOptions;
use mila_nn::{Source, StateDict};
pub(super) use naming::{Place, places};
use pieces::LastRead;
pub(super) use swap::Swap;

/// The device on which parts are joined, so that a GPU gets each weight once.
pub(super) fn host_beside(device: &Device) -> Result<Device> {
    if device.backend().is_host() { Ok(device.clone()) } else { CpuOptions::default().threads(1).open() }
}

/// What a file holds in place of a value.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Values {
    Same,
    /// A gain less 1.
    LessOne,
    /// `-exp(value)`
    NegativeExp,
}

/// To write a parameter, its values are changed, it is transposed, its rows and columns are reordered, and then its
/// rows are cut into `parts`. A vector counts as a column.
pub(crate) struct Mapping {
    pub ours: String,
    pub shape: Shape,
    pub values: Values,
    pub transposed: bool,
    pub rows: Vec<Swap>,
    pub columns: Vec<Swap>,
    /// Their names and their shapes in the file.
    pub parts: Vec<(String, Shape)>,
}

impl Mapping {
    /// Has the file hold the transpose of the whole matrix, under `shape`.
    pub fn transpose(&mut self, shape: Shape) {
        self.transposed = true;
        self.parts[0].1 = shape;
    }

    /// The shape in which its lines are reordered, after any transpose.
    fn matrix(&self) -> Shape {
        match *self.shape {
            _ if !self.transposed && self.rows.is_empty() && self.columns.is_empty() => self.shape,
            [len] => [len, 1].into(),
            [rows, columns] if self.transposed => [columns, rows].into(),
            _ => [self.shape.rows(), self.shape.width()].into(),
        }
    }

    /// The name of each part, and the outputs of our layer that it holds, in any order.
    pub fn outputs(&self) -> impl Iterator<Item = (&str, Range<usize>)> {
        let inputs = if self.shape.len() == 1 { 1 } else { self.shape.width() };
        self.parts.iter().scan(0..0, move |rows, (name, shape)| {
            *rows = rows.end..rows.end + shape.elements() / inputs;
            Some((name.as_str(), rows.clone()))
        })
    }

    /// Our parameter, from its parts among `theirs`. Only a vector whose values change is read now.
    pub fn join(&self, theirs: &StateDict) -> Result<Arc<dyn Source>> {
        let part = |(name, _): &(String, Shape)| {
            theirs.source(name).cloned().with_context(|| format!("`{name}` is missing"))
        };
        let parts: Vec<_> = self.parts.iter().map(part).collect::<Result<_>>()?;
        let mut whole = pieces::joined(self.matrix(), parts);
        whole = pieces::reordered(whole, &Swap::undo(&self.rows), &Swap::undo(&self.columns));
        if self.transposed {
            whole = pieces::transposed(whole);
        }
        whole = pieces::joined(self.shape, vec![whole]);
        // Sixteen bits hold a gain near 0 more finely than they hold that plus 1.
        let dtype = pieces::common_dtype([whole.dtype(), DType::F32].into_iter());
        match self.values {
            Values::Same => Ok(whole),
            Values::LessOne => pieces::changed(whole, dtype, |value| value + 1.0),
            Values::NegativeExp => pieces::changed(whole, dtype, |value| (-value).ln()),
        }
    }

    /// The parts of our parameter `whole`. Changed values take `dtype`, the file's usual one, if that holds them.
    pub fn split(
        &self,
        mut whole: Arc<dyn Source>,
        dtype: DType,
        last: &LastRead,
    ) -> Result<Vec<(String, Arc<dyn Source>)>> {
        let wide = pieces::common_dtype([whole.dtype(), DType::F32].into_iter());
        whole = match self.values {
            Values::Same => whole,
            Values::LessOne => narrowed(pieces::changed(whole, wide, |value| value - 1.0)?.read()?, dtype)?,
            Values::NegativeExp => pieces::changed(whole, wide, |value| -value.exp())?,
        };
        if self.transposed {
            whole = pieces::transposed(whole);
        }
        whole = pieces::reordered(pieces::joined(self.matrix(), vec![whole]), &self.rows, &self.columns);
        let mut offset = 0;
        let cut = |(name, shape): &(String, Shape)| {
            offset += shape.elements();
            (name.clone(), pieces::cut(&whole, offset - shape.elements(), *shape, last))
        };
        Ok(self.parts.iter().map(cut).collect())
    }
}

/// `tensor` as `dtype`, unless that would round it.
fn narrowed(tensor: Tensor, dtype: DType) -> Result<Arc<dyn Source>> {
    let narrow = tensor.to(tensor.device(), dtype)?;
    Ok(Arc::new(if narrow.to_vec::<f64>()? == tensor.to_vec::<f64>()? { narrow } else { tensor }))
}
