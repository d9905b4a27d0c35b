//! Tensors that are rearranged as they are read, so that no checkpoint is ever held in two layouts.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use mila_core::{DType, Device, Shape, Tensor, with_element};
use mila_nn::Source;

/// How a [`Piece`] is made from other tensors.
enum Recipe {
    Joined(Vec<Arc<dyn Source>>),
    Transposed(Arc<dyn Source>),
    /// The elements from an offset on.
    Cut(Arc<dyn Source>, usize, LastRead),
    Filled(f64, Device),
}

/// The tensor that was last cut from, and its source. A stack of experts is read once for all its pieces.
#[derive(Clone, Default)]
pub(super) struct LastRead(Arc<Mutex<Option<Read>>>);

type Read = (Arc<dyn Source>, Tensor);

impl LastRead {
    fn read(&self, source: &Arc<dyn Source>) -> Result<Tensor> {
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let kept = last.take().filter(|last| Arc::ptr_eq(&last.0, source));
        let read = match kept {
            Some(read) => read,
            None => (source.clone(), source.read()?),
        };
        Ok(last.insert(read).1.clone())
    }
}

/// A tensor that is computed when it is read.
struct Piece {
    shape: Shape,
    dtype: DType,
    recipe: Recipe,
}

/// The dtype that holds the values of all `dtypes` exactly.
pub(crate) fn common_dtype(dtypes: impl Iterator<Item = DType>) -> DType {
    let wider = |a, b| {
        if a == b {
            a
        } else if DType::F64 == a || DType::F64 == b {
            DType::F64
        } else {
            DType::F32
        }
    };
    dtypes.reduce(wider).unwrap_or(DType::F32)
}

/// The elements of `parts`, one after another.
pub(super) fn joined(shape: Shape, mut parts: Vec<Arc<dyn Source>>) -> Arc<dyn Source> {
    if parts.len() == 1 && parts[0].shape() == shape {
        return parts.remove(0);
    }
    let dtype = common_dtype(parts.iter().map(|part| part.dtype()));
    Arc::new(Piece { shape, dtype, recipe: Recipe::Joined(parts) })
}

pub(super) fn transposed(matrix: Arc<dyn Source>) -> Arc<dyn Source> {
    let shape = [matrix.shape().width(), matrix.shape().rows()].into();
    Arc::new(Piece { shape, dtype: matrix.dtype(), recipe: Recipe::Transposed(matrix) })
}

/// The elements of `whole` from `offset` on, as a tensor of `shape`.
pub(super) fn cut(whole: &Arc<dyn Source>, offset: usize, shape: Shape, last: &LastRead) -> Arc<dyn Source> {
    if whole.shape() == shape {
        return whole.clone();
    }
    Arc::new(Piece { shape, dtype: whole.dtype(), recipe: Recipe::Cut(whole.clone(), offset, last.clone()) })
}

pub(super) fn filled(value: f64, shape: Shape, dtype: DType, device: &Device) -> Arc<dyn Source> {
    Arc::new(Piece { shape, dtype, recipe: Recipe::Filled(value, device.clone()) })
}

/// A cache-blocked transpose, so that both sides stay in L1.
fn transpose<T: Copy>(from: &[T], to: &mut [T], to_width: usize) {
    const BLOCK: usize = 32;
    let from_width = from.len() / to_width;
    for (row_block, to) in to.chunks_mut(BLOCK * to_width).enumerate() {
        for (column_block, from) in from.chunks(BLOCK * from_width).enumerate() {
            for (row, to) in to.chunks_exact_mut(to_width).enumerate() {
                for (to, from) in to[column_block * BLOCK..].iter_mut().zip(from.chunks_exact(from_width)) {
                    *to = from[row_block * BLOCK + row];
                }
            }
        }
    }
}

impl Piece {
    fn join(&self, parts: &[Arc<dyn Source>]) -> Result<Tensor> {
        let mut first = Some(parts[0].read()?);
        let device = first.as_ref().map(|first| first.device().clone()).expect("it has just been read");
        let mut whole = Tensor::zeros(self.shape, self.dtype, &device)?;
        with_element!(self.dtype, T => whole.write_with(|mut rest: &mut [T]| {
            for part in parts {
                let part = if let Some(first) = first.take() { first } else { part.read()? };
                let part = part.to(&device, self.dtype)?;
                let (own, after) = rest.split_at_mut(part.shape().elements());
                part.read(own)?;
                rest = after;
            }
            Ok(())
        }))?;
        Ok(whole)
    }
}

impl Source for Piece {
    fn shape(&self) -> Shape {
        self.shape
    }

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn read(&self) -> Result<Tensor> {
        let Self { shape, dtype, .. } = *self;
        match &self.recipe {
            Recipe::Joined(parts) => self.join(parts),
            Recipe::Transposed(matrix) => {
                let matrix = matrix.read()?;
                let mut transposed = Tensor::zeros(shape, dtype, matrix.device())?;
                with_element!(dtype, T => matrix.read_with(|from: &[T]| transposed.write_with(|to| {
                    transpose(from, to, shape.width());
                    Ok(())
                })))?;
                Ok(transposed)
            }
            Recipe::Cut(whole, offset, last) => {
                let whole = last.read(whole)?;
                with_element!(dtype, T => whole.read_with(|values: &[T]| {
                    Tensor::from_slice(&values[*offset..][..shape.elements()], shape, whole.device())
                }))
            }
            Recipe::Filled(value, device) => Tensor::from_fn(shape, dtype, device, |_| *value),
        }
    }

    fn is_on_disk(&self) -> bool {
        match &self.recipe {
            Recipe::Joined(parts) => parts.iter().all(|part| part.is_on_disk()),
            Recipe::Transposed(whole) | Recipe::Cut(whole, ..) => whole.is_on_disk(),
            Recipe::Filled(..) => false,
        }
    }
}
