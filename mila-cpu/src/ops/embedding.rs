//! Token and position tables.

use anyhow::{Context, Result, ensure};
use mila_core::backend::Workspace;
use mila_core::ops::{EmbeddingOp, EmbeddingSpec, Positions, check_ids, check_position};
use mila_core::{Element, Shape, Tensor, Weights, with_element};

use super::RowPositions;
use crate::engine::{ColumnBlocks, Engine};
use crate::gemm::{PackedCodes, PackedMatrices};
use crate::matrix::{Matrix, MatrixMut};
use crate::simd::{Simd, math};

/// A table is packed if it is quantized, or for the sake of a tied head.
fn packed_shape(table: &Weights) -> Result<Shape> {
    let shape = table.packed().map(PackedMatrices::shape).or(table.packed().map(PackedCodes::shape));
    shape.context("the table was packed by another back end")
}

pub struct Embedding<S> {
    engine: Engine<S>,
    spec: EmbeddingSpec,
}

impl<S: Simd> Embedding<S> {
    pub fn new(engine: Engine<S>, spec: &EmbeddingSpec, _: Shape, _: &mut Workspace) -> Result<Self> {
        Ok(Self { engine, spec: spec.clone() })
    }

    fn checked(ids: &Tensor, vocab: usize) -> Result<&[i32]> {
        let ids = ids.as_slice::<i32>()?;
        check_ids(ids.iter().copied(), vocab)?;
        Ok(ids)
    }

    /// Writes or adds row `pick(r)` of `table` to each row `r` of `output`.
    fn gather(
        &self,
        table: &Weights,
        height: usize,
        pick: &(dyn Fn(usize) -> usize + Sync),
        output: MatrixMut<'_, S::T>,
        add: bool,
    ) -> Result<()> {
        fn write_or_add<T: Element + std::ops::Add<Output = T>>(
            to: &mut [T],
            from: impl Iterator<Item = impl Element>,
            add: bool,
        ) {
            for (to, from) in to.iter_mut().zip(from.map(|value| T::from_f64(value.into_f64()))) {
                *to = if add { *to + from } else { from };
            }
        }
        let width = self.spec.width;
        if let Weights::Dense(table) = table {
            with_element!(table.dtype(), W => {
                let table = Matrix::<W>::sized(table, height, width)?;
                self.engine.rows(output, |row, to| write_or_add(to, table.row(pick(row)).iter().copied(), add));
            });
            return Ok(());
        }
        let shape = packed_shape(table)?;
        ensure!(*shape == [height, width], "expected a table of {height} x {width}, got {shape}");
        if let Some(table) = table.packed::<PackedCodes>() {
            self.engine.rows(output, |row, to| write_or_add(to, table.row(pick(row)), add));
        } else if let Some(table) = table.packed::<PackedMatrices>() {
            with_element!(table.dtype(), W => self.engine.rows(output, |row, to| write_or_add(to, table.row::<W>(pick(row)), add)));
        }
        Ok(())
    }

    /// Adds each row `r` of `grad` to row `pick(r)` of `table`, if any. Tasks own columns, so they never collide.
    fn scatter(
        &self,
        grad: Matrix<'_, S::T>,
        pick: &(dyn Fn(usize) -> Option<usize> + Sync),
        table: MatrixMut<'_, S::T>,
    ) {
        let s = self.engine.simd;
        let share = grad.cols().div_ceil(self.engine.pool.threads()).next_multiple_of(64);
        self.engine.split(
            &mut ColumnBlocks(table, share),
            #[inline(always)]
            |(cols, mut table)| {
                for row in 0..grad.rows() {
                    if let Some(picked) = pick(row) {
                        math::put(s, table.row(picked), &grad.row(row)[cols.clone()], true);
                    }
                }
            },
        );
    }

    /// The position table's height, once every row's position is known to be within it.
    fn context_for(&self, positions: RowPositions<'_>, rows: usize) -> Result<usize> {
        let context = self.spec.context.unwrap_or(0);
        let last = (0..rows).map(|row| positions.of(row)).max().unwrap_or(0);
        check_position(last, context)?;
        Ok(context)
    }
}

impl<S: Simd> EmbeddingOp for Embedding<S> {
    fn forward(
        &mut self,
        ids: &Tensor,
        tokens: &Weights,
        position_table: Option<(&Weights, Positions<'_>)>,
        output: &mut Tensor,
    ) -> Result<()> {
        let vocab = match tokens {
            Weights::Dense(table) => table.shape().rows(),
            packed => packed_shape(packed)?.rows(),
        };
        let checked = Self::checked(ids, vocab)?;
        let mut output = MatrixMut::sized(output, checked.len(), self.spec.width)?;
        if let Some((table, positions)) = position_table {
            let positions = RowPositions::new(positions, ids)?;
            let context = self.context_for(positions, checked.len())?;
            self.gather(table, context, &|row| positions.of(row), output.reborrow(), false)?;
        }
        self.gather(tokens, vocab, &|row| checked[row] as usize, output, position_table.is_some())
    }

    fn backward(
        &mut self,
        ids: &Tensor,
        positions: Option<&Tensor>,
        output_grad: &Tensor,
        tokens_grad: Option<&mut Tensor>,
        position_grad: Option<&mut Tensor>,
    ) -> Result<()> {
        let rows = ids.shape().elements();
        let width = self.spec.width;
        let grad = Matrix::sized(output_grad, rows, width)?;
        let checked =
            tokens_grad.as_ref().map(|table| Self::checked(ids, table.shape().rows())).transpose()?;
        if let Some(table) = position_grad {
            let positions = RowPositions::new(positions.map_or(Positions::From(0), Positions::Rows), ids)?;
            let context = self.context_for(positions, rows)?;
            self.scatter(grad, &|row| Some(positions.of(row)), MatrixMut::sized(table, context, width)?);
        }
        let Some((tokens_grad, checked)) = tokens_grad.zip(checked) else { return Ok(()) };
        let padding = self.spec.padding;
        self.scatter(
            grad,
            &|row| Some(checked[row] as usize).filter(|&id| Some(id) != padding),
            MatrixMut::of(tokens_grad)?,
        );
        Ok(())
    }
}
