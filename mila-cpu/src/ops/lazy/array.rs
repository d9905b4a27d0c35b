//! Matmuls, gathering and the other operations that are not maps.

use anyhow::{Result, bail};
use bytemuck::{cast_slice, cast_slice_mut};
use mila_core::ops::{ArrayOp, ArraySpec, History, LookBack, Matmul, MatrixLayout, OutOfRange, Picks};
use mila_core::{DType, Element, Tensor, f16};

use super::loops::Lane;
use super::{look_back, windows};
use crate::engine::{Engine, RowBlocks, rows_per_task};
use crate::gemm::Gemm;
use crate::matrix::{Matrix, MatrixMut};
use crate::simd::Simd;

pub struct Arrays<S>(pub Engine<S>);

fn matrix<T: Element>(values: &[T], layout: MatrixLayout) -> Matrix<'_, T> {
    let stored = Matrix::strided(&values[layout.offset..], layout.rows, layout.cols, layout.stride);
    if layout.transposed { stored.transposed() } else { stored }
}

/// The indices of a gather or a scatter, once they are known to be in range.
fn checked_indices(picks: Picks, indices: &Tensor) -> Result<Matrix<'_, i32>> {
    let all = indices.as_slice::<i32>()?;
    let is_bad = |index: i32| index as u32 >= picks.length as u32;
    // A loop that does not stop early is vectorised.
    if all.iter().fold(false, |any, &index| any | is_bad(index))
        && let Some(&index) = all.iter().find(|&&index| is_bad(index))
    {
        bail!(OutOfRange { index, length: picks.length });
    }
    if picks.is_shared {
        return Ok(Matrix::repeat(Matrix::sized(indices, 1, picks.picks)?.row(0), picks.outer));
    }
    Matrix::sized(indices, picks.outer, picks.picks * picks.inner)
}

impl<S: Simd> Arrays<S> {
    /// `T` only has to have the size of the values.
    fn gather<T: Element>(&self, spec: Picks, inputs: &[Tensor], output: &mut Tensor) -> Result<()> {
        let Picks { outer, length, inner, picks, is_shared } = spec;
        let values = Matrix::new(cast_slice::<u8, T>(inputs[0].as_bytes()?), outer, length * inner);
        let indices = checked_indices(spec, &inputs[1])?;
        let output = cast_slice_mut::<u8, T>(output.as_output_bytes()?);
        if inner == 1 {
            self.0.rows(MatrixMut::new(output, outer, picks), |slab, to: &mut [T]| {
                let values = values.row(slab);
                to.iter_mut().zip(indices.row(slab)).for_each(|(to, &index)| *to = values[index as usize]);
            });
            return Ok(());
        }
        let output = MatrixMut::new(output, outer * picks, inner);
        self.0.split(&mut RowBlocks(output, rows_per_task(inner)), |(rows, mut block)| {
            let mut slab = rows.start / picks;
            let mut pick = rows.start % picks;
            for row in 0..rows.len() {
                let values = values.row(slab);
                let indices = indices.row(slab);
                for (col, to) in block.row(row).iter_mut().enumerate() {
                    let index = indices[if is_shared { pick } else { pick * inner + col }];
                    *to = values[index as usize * inner + col];
                }
                pick += 1;
                if pick == picks {
                    slab += 1;
                    pick = 0;
                }
            }
        });
        Ok(())
    }

    fn scatter(&self, spec: Picks, inputs: &[Tensor], output: &mut Tensor) -> Result<()> {
        let Picks { outer, length, inner, picks, is_shared } = spec;
        let values = Matrix::<S::T>::sized(&inputs[0], outer, picks * inner)?;
        let indices = checked_indices(spec, &inputs[1])?;
        self.0.rows(MatrixMut::sized(output, outer, length * inner)?, |slab, to: &mut [S::T]| {
            let indices = indices.row(slab);
            to.fill(num_traits::zero());
            if inner == 1 {
                return values
                    .row(slab)
                    .iter()
                    .zip(indices)
                    .for_each(|(&value, &index)| to[index as usize] += value);
            }
            for (pick, values) in values.row(slab).chunks(inner).enumerate() {
                for (col, &value) in values.iter().enumerate() {
                    let index = indices[if is_shared { pick } else { pick * inner + col }];
                    to[index as usize * inner + col] += value;
                }
            }
        });
        Ok(())
    }
}

impl<S: Simd<T: Lane>> ArrayOp for Arrays<S> {
    fn run(&mut self, spec: &ArraySpec, inputs: &[Tensor], output: &mut Tensor) -> Result<()> {
        match (*spec, output.dtype()) {
            (ArraySpec::Range, _) => {
                output
                    .as_output_slice()?
                    .iter_mut()
                    .zip(0..)
                    .for_each(|(to, index): (&mut i32, _)| *to = index);
                Ok(())
            }
            (ArraySpec::Gather(picks), DType::F64) => self.gather::<f64>(picks, inputs, output),
            (ArraySpec::Gather(picks), DType::BF16 | DType::F16) => self.gather::<f16>(picks, inputs, output),
            (ArraySpec::Gather(picks), _) => self.gather::<i32>(picks, inputs, output),
            (ArraySpec::Scatter(picks), _) => self.scatter(picks, inputs, output),
            (ArraySpec::Nonzero, _) => {
                let mut places = (0..).zip(inputs[0].as_slice::<i32>()?).filter(|(_, value)| **value != 0);
                output.as_output_slice()?.fill_with(|| places.next().map_or(-1, |(place, _)| place));
                Ok(())
            }
            (ArraySpec::Unfold(spec, fill), _) => windows::unfold(&self.0, &spec, fill, &inputs[0], output),
            (ArraySpec::Fold(spec), _) => windows::fold(&self.0, &spec, &inputs[0], output),
            (ArraySpec::Argmax(spec), _) => windows::argmax(&self.0, &spec, &inputs[0], output),
        }
    }

    fn multiply(&mut self, spec: &Matmul, inputs: &[Tensor], output: &mut Tensor) -> Result<()> {
        spec.check(inputs)?;
        let [rows, _, cols] = spec.sizes();
        let left = inputs[0].as_slice::<S::T>()?;
        let right = inputs[1].as_slice::<S::T>()?;
        let mut output = MatrixMut::sized(output, spec.results() * rows, cols)?;
        for round in 0..spec.rounds() {
            let gemm = |result: usize| match spec.term(result, round) {
                Some([a, b]) => Gemm::dense(matrix(left, a), matrix(right, b), round > 0),
                None => Gemm::dense(Matrix::new(&[], rows, 0), Matrix::new(&[], 0, cols), true),
            };
            self.0.grouped_gemm(spec.results(), &|result| result * rows, &gemm, output.reborrow(), None);
        }
        Ok(())
    }

    fn look_back(
        &mut self,
        spec: LookBack,
        shape: [usize; 2],
        history: History<'_>,
        inputs: &[Tensor],
        output: &mut Tensor,
    ) -> Result<()> {
        look_back::run(&self.0, spec, shape, history, inputs, output)
    }
}
