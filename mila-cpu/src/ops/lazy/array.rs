//! Reductions, matmuls, gathering and `nonzero`.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, bail};
use bytemuck::{cast_slice, cast_slice_mut};
use mila_core::ops::{ArrayOp, ArraySpec, Axis, Matmul, Reduction, out_of_range};
use mila_core::{DType, Element, Tensor, f16};

use super::map::with_register;
use crate::engine::{ColumnBlocks, Engine, GRAIN};
use crate::gemm::Gemm;
use crate::matrix::{Matrix, MatrixMut};
use crate::pool::Pool;
use crate::simd::{Portable, Simd};

/// The results that are reduced side by side, so that reads follow memory.
const COLUMN_BLOCK: usize = 64;

/// A batched matmul.
pub struct Matmuls<S>(pub Engine<S>, pub Matmul);

impl<S: Simd> ArrayOp for Matmuls<S> {
    fn run(&mut self, inputs: &[Tensor], output: &mut Tensor) -> Result<()> {
        let Matmul { batch, rows, depth, cols, transposed } = self.1;
        let b_rows = if transposed { cols } else { depth };
        let b_cols = if transposed { depth } else { cols };
        let a = Matrix::sized(&inputs[0], batch * rows, depth)?;
        let b = Matrix::sized(&inputs[1], batch * b_rows, b_cols)?;
        let gemm = |index: usize| {
            let b = b.row_block(index * b_rows..(index + 1) * b_rows);
            Gemm::dense(
                a.row_block(index * rows..(index + 1) * rows),
                if transposed { b.transposed() } else { b },
                false,
            )
        };
        let output = MatrixMut::sized(output, batch * rows, cols)?;
        self.0.grouped_gemm(batch, &|index| index * rows, &gemm, output, None);
        Ok(())
    }
}

/// Every array operation but the matmul.
pub struct Arrays(pub Arc<Pool>, pub ArraySpec);

impl Arrays {
    /// Has `fill` write each chunk of `output` on some thread, where an element takes about `cost` reads.
    fn distribute<T: Element>(
        &self,
        output: &mut [T],
        cost: usize,
        fill: &(dyn Fn(Range<usize>, &mut [T]) + Sync),
    ) {
        let engine = Engine { simd: Portable::<f32>::new(), pool: self.0.clone() };
        let len = output.len();
        let mut chunks = ColumnBlocks(MatrixMut::new(output, 1, len), (GRAIN / cost).max(1));
        engine.split(&mut chunks, |(range, chunk)| fill(range, chunk.into_row(0)));
    }

    fn reduce<T: Number>(&self, how: Reduction, axis: Axis, values: &[T], output: &mut Tensor) -> Result<()> {
        let Axis { length, inner, .. } = axis;
        // Result `at`, and those that follow it in the same row of `inner`, start at this value.
        let from = |at: usize| &values[at / inner * length * inner + at % inner..];
        let cost = length.div_ceil(inner.min(COLUMN_BLOCK));
        let beats = |a: T, b: T| match how {
            Reduction::Max | Reduction::ArgMax => a > b || a.is_nan() && !b.is_nan(),
            _ => a < b || a.is_nan() && !b.is_nan(),
        };
        let best = |at: usize| {
            let column = from(at).iter().copied().step_by(inner).take(length).enumerate();
            column.fold((0, from(at)[0]), |best, next| if beats(next.1, best.1) { next } else { best })
        };
        match how {
            Reduction::Sum => {
                self.distribute(output.as_output_slice()?, cost, &|range, mut sums: &mut [T]| {
                    while !sums.is_empty() {
                        let at = range.end - sums.len();
                        let run = sums.len().min(COLUMN_BLOCK);
                        let (own, rest) = sums.split_at_mut(run.min(inner - at % inner));
                        sums = rest;
                        sum(from(at), axis, own);
                    }
                })
            }
            Reduction::Max | Reduction::Min => {
                self.distribute(output.as_output_slice()?, cost, &|range, to: &mut [T]| {
                    for (at, to) in range.zip(to) {
                        *to = best(at).1;
                    }
                })
            }
            Reduction::ArgMax | Reduction::ArgMin => {
                self.distribute(output.as_output_slice()?, cost, &|range, to| {
                    for (at, to) in range.zip(to) {
                        *to = best(at).0 as i32;
                    }
                })
            }
        }
        Ok(())
    }

    /// `T` only has to have the size of the values.
    fn gather<T: Element>(&self, axis: Axis, inputs: &[Tensor], output: &mut Tensor) -> Result<()> {
        let values = cast_slice::<u8, T>(inputs[0].as_bytes()?);
        let indices = inputs[1].as_slice::<i32>()?;
        let Axis { outer, length, inner } = axis;
        let count = indices.len();
        if let Some(&index) = indices.iter().find(|&&index| index as usize >= length) {
            bail!(out_of_range(index, length));
        }
        self.distribute(cast_slice_mut(output.as_output_bytes()?), 1, &|range, to: &mut [T]| {
            for (at, to) in range.zip(to) {
                *to = values[(at / (count / outer) * length + indices[at] as usize) * inner + at % inner];
            }
        });
        Ok(())
    }
}

/// A type that is reduced, with the wider one that its sums are taken in.
trait Number: Element + PartialOrd {
    type Total: Copy + Default + std::iter::Sum + std::ops::AddAssign + From<Self>;
    fn narrow(total: Self::Total) -> Self;
    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }
}

macro_rules! numbers {
    ($($type:ty: $total:ty),*) => {$(
        impl Number for $type {
            type Total = $total;
            fn narrow(total: $total) -> Self {
                total as Self
            }
        }
    )*};
}
numbers!(f64: f64, f32: f64, i32: i64);

/// Sums up to [`COLUMN_BLOCK`] adjacent columns of `[length, inner]`.
fn sum<T: Number>(values: &[T], Axis { length, inner, .. }: Axis, sums: &mut [T]) {
    let mut totals = [T::Total::default(); COLUMN_BLOCK];
    let mut add = |row: &[T]| totals.iter_mut().zip(row).for_each(|(total, &value)| *total += value.into());
    if inner == 1 {
        // A single column is cut into rows, or each sum would wait for the one before.
        values[..length].chunks(COLUMN_BLOCK).for_each(add);
        sums[0] = T::narrow(totals[..length.min(COLUMN_BLOCK)].iter().copied().sum());
    } else {
        (0..length).for_each(|row| add(&values[row * inner..][..sums.len()]));
        sums.iter_mut().zip(totals).for_each(|(sum, total)| *sum = T::narrow(total));
    }
}

impl ArrayOp for Arrays {
    fn run(&mut self, inputs: &[Tensor], output: &mut Tensor) -> Result<()> {
        match (self.1, inputs[0].dtype()) {
            (ArraySpec::Reduce(how, axis), dtype) => {
                with_register!(dtype, T => self.reduce::<T>(how, axis, inputs[0].as_slice()?, output))
            }
            (ArraySpec::Gather(axis), DType::F64) => self.gather::<f64>(axis, inputs, output),
            (ArraySpec::Gather(axis), DType::BF16 | DType::F16) => self.gather::<f16>(axis, inputs, output),
            (ArraySpec::Gather(axis), _) => self.gather::<i32>(axis, inputs, output),
            (ArraySpec::Nonzero, _) => {
                let mut places = (0..).zip(inputs[0].as_slice::<i32>()?).filter(|(_, value)| **value != 0);
                output.as_output_slice()?.fill_with(|| places.next().map_or(-1, |(place, _)| place));
                Ok(())
            }
            (ArraySpec::Matmul(_), _) => bail!("a matmul needs an instruction set"),
        }
    }
}
