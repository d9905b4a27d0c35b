//! Tensors that are rearranged as they are read, so that no checkpoint is ever held in two layouts.
//!
//! Weights in blocks stay in blocks wherever the rearrangement moves whole ones.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, bail};
use mila_core::quantize::{Codes, Layout};
use mila_core::{DType, Device, Shape, Tensor, with_element};
use mila_nn::{Source, StateDict};

use super::Swap;

/// How a [`Piece`] is made from other tensors.
enum Recipe {
    Joined(Vec<Arc<dyn Source>>),
    Transposed(Arc<dyn Source>),
    /// The elements from an offset on.
    Cut(Arc<dyn Source>, usize, LastRead),
    /// A matrix, with swaps of its rows and of its columns.
    Reordered(Arc<dyn Source>, Vec<Swap>, Vec<Swap>),
    /// The floats that codes stand for.
    Floats(Arc<dyn Source>),
    /// A small tensor that was computed from one on disk.
    Derived(Tensor),
    Filled(f64, Device),
}

/// The tensor that was last cut from, and its source. A stack of experts is read once for all its pieces.
#[derive(Clone, Default)]
pub(crate) struct LastRead(Arc<Mutex<Option<Read>>>);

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

/// The float type that holds the most values of `weights`.
pub(crate) fn usual_dtype(weights: &StateDict) -> DType {
    let values = |&dtype: &DType| -> usize {
        let own = weights.iter().filter(|(_, source)| source.dtype() == dtype);
        own.fold(0, |sum, (_, source)| source.shape().elements().saturating_add(sum))
    };
    [DType::F16, DType::BF16, DType::F64, DType::F32].into_iter().max_by_key(values).unwrap_or(DType::F32)
}

/// Whether two tensors have the same values, in whichever dtypes.
pub(crate) fn are_equal(a: &dyn Source, b: &dyn Source) -> Result<bool> {
    let dtype = common_dtype([a.dtype(), b.dtype()].into_iter());
    let a = a.read()?;
    let b = b.read()?;
    let a = a.to(a.device(), dtype)?;
    let b = b.to(b.device(), dtype)?;
    with_element!(dtype, T => Ok(a.shape() == b.shape() && a.as_slice::<T>()? == b.as_slice::<T>()?))
}

/// The elements of `parts`, one after another.
pub(crate) fn joined(shape: Shape, mut parts: Vec<Arc<dyn Source>>) -> Arc<dyn Source> {
    if parts.len() == 1 && parts[0].shape() == shape {
        return parts.remove(0);
    }
    let dtype = common_dtype(parts.iter().map(|part| part.dtype()));
    Arc::new(Piece { shape, dtype, recipe: Recipe::Joined(parts) })
}

pub(crate) fn transposed(matrix: Arc<dyn Source>) -> Arc<dyn Source> {
    let shape = [matrix.shape().width(), matrix.shape().rows()].into();
    Arc::new(Piece { shape, dtype: matrix.dtype(), recipe: Recipe::Transposed(matrix) })
}

/// The elements of `whole` from `offset` on, as a tensor of `shape`.
pub(crate) fn cut(whole: &Arc<dyn Source>, offset: usize, shape: Shape, last: &LastRead) -> Arc<dyn Source> {
    if whole.shape() == shape {
        return whole.clone();
    }
    Arc::new(Piece { shape, dtype: whole.dtype(), recipe: Recipe::Cut(whole.clone(), offset, last.clone()) })
}

pub(crate) fn reordered(matrix: Arc<dyn Source>, rows: &[Swap], columns: &[Swap]) -> Arc<dyn Source> {
    let [rows, columns] =
        [rows, columns].map(|swaps| Vec::from_iter(swaps.iter().filter(|swap| swap.moves_any()).cloned()));
    if rows.is_empty() && columns.is_empty() {
        return matrix;
    }
    Arc::new(Piece {
        shape: matrix.shape(),
        dtype: matrix.dtype(),
        recipe: Recipe::Reordered(matrix, rows, columns),
    })
}

/// `source` as floats, even if it is quantized.
pub(crate) fn floats(source: Arc<dyn Source>) -> Arc<dyn Source> {
    Arc::new(Piece { shape: source.shape(), dtype: source.dtype(), recipe: Recipe::Floats(source) })
}

/// Reads a small tensor, and gives `change` of each value as `dtype`.
pub(crate) fn changed(
    source: Arc<dyn Source>,
    dtype: DType,
    change: fn(f64) -> f64,
) -> Result<Arc<dyn Source>> {
    let old = source.read()?;
    let values = old.to_vec::<f64>()?;
    if let Some(value) = values.iter().find(|&&value| change(value).is_nan() && !value.is_nan()) {
        bail!("it holds {value}, which no model has there");
    }
    let new = Tensor::from_fn(old.shape(), dtype, old.device(), |at| change(values[at]))?;
    if !source.is_on_disk() {
        return Ok(Arc::new(new));
    }
    Ok(Arc::new(Piece { shape: new.shape(), dtype, recipe: Recipe::Derived(new) }))
}

pub(crate) fn filled(value: f64, shape: Shape, dtype: DType, device: &Device) -> Arc<dyn Source> {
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

/// Copies a matrix of `shape`, with its lines reordered. A row of either slice holds its columns in order, and the
/// columns must move in whole elements.
fn reorder<T: Copy>(from: &[T], to: &mut [T], shape: Shape, rows: &[Swap], columns: &[Swap]) {
    let len = from.len() / shape.rows();
    let at = |column: usize| column * len / shape.width();
    for (row, to) in to.chunks_exact_mut(len).enumerate() {
        let from = &from[Swap::origin(rows, row) * len..][..len];
        to.copy_from_slice(from);
        for swap in columns {
            for column in swap.range.clone().step_by(swap.inner) {
                let run = &from[at(Swap::origin(columns, column))..][..at(swap.inner)];
                to[at(column)..][..run.len()].copy_from_slice(run);
            }
        }
    }
}

fn blocks_of(source: &dyn Source) -> Option<Layout> {
    source.code_layout().filter(|layout| layout.blocks.is_some())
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
            Recipe::Reordered(matrix, rows, columns) => {
                let matrix = matrix.read()?;
                let mut reordered = Tensor::zeros(shape, dtype, matrix.device())?;
                with_element!(dtype, T => matrix.read_with(|from: &[T]| reordered.write_with(|to| {
                    reorder(from, to, shape, rows, columns);
                    Ok(())
                })))?;
                Ok(reordered)
            }
            Recipe::Floats(source) => source.read(),
            Recipe::Derived(tensor) => Ok(tensor.clone()),
            Recipe::Filled(value, device) => Tensor::from_fn(shape, dtype, device, |_| *value),
        }
    }

    fn is_on_disk(&self) -> bool {
        match &self.recipe {
            Recipe::Joined(parts) => parts.iter().all(|part| part.is_on_disk()),
            Recipe::Transposed(whole)
            | Recipe::Cut(whole, ..)
            | Recipe::Reordered(whole, ..)
            | Recipe::Floats(whole) => whole.is_on_disk(),
            Recipe::Derived(_) => true,
            Recipe::Filled(..) => false,
        }
    }

    fn code_layout(&self) -> Option<Layout> {
        let layout = match &self.recipe {
            Recipe::Joined(parts) => parts
                .iter()
                .try_fold(blocks_of(&*parts[0])?, |layout, part| layout.common(part.code_layout()?)),
            Recipe::Cut(whole, ..) => blocks_of(&**whole),
            Recipe::Reordered(matrix, _, columns) => blocks_of(&**matrix).filter(|layout| {
                columns
                    .iter()
                    .flat_map(|swap| [swap.range.start, swap.inner])
                    .all(|at| at.is_multiple_of(layout.group()))
            }),
            _ => None,
        };
        layout.filter(|layout| layout.cols == self.shape.width())
    }

    fn read_codes(&self) -> Result<Codes> {
        let layout = self.code_layout().context("the tensor is not quantized")?;
        let Self { shape, dtype, .. } = *self;
        let mut all =
            Codes { shape, dtype, layout, codes: Vec::new(), multipliers: Vec::new(), scales: Vec::new() };
        match &self.recipe {
            Recipe::Joined(parts) => {
                for part in parts {
                    let part = part.read_codes()?.widened(layout)?;
                    all.codes.extend(part.codes);
                    all.scales.extend(part.scales);
                }
            }
            Recipe::Cut(whole, offset, _) => {
                let whole = whole.read_codes()?;
                for row in (offset / layout.cols..).take(shape.rows()) {
                    all.codes.extend(whole.row(row).0);
                    all.scales.extend(whole.floats(row));
                }
            }
            Recipe::Reordered(matrix, rows, columns) => {
                let matrix = matrix.read_codes()?;
                all = matrix.clone();
                reorder(&matrix.codes, &mut all.codes, shape, rows, columns);
                reorder(&matrix.scales, &mut all.scales, shape, rows, columns);
            }
            _ => bail!("the tensor is not quantized"),
        }
        Ok(all)
    }
}
