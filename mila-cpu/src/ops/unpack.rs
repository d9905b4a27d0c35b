//! Frozen weights in a backward pass. They may stay packed, and are then unpacked a block of rows at a time.

use std::ops::Range;

use anyhow::{Context, Result};
use half::{bf16, f16};
use mila_core::backend::Workspace;
use mila_core::quantize::Integers;
use mila_core::{DType, Element, Slot, Tensor, Weights};

use crate::engine::Engine;
use crate::gemm::{Gemm, PackedCodes, PackedMatrices, Stack};
use crate::matrix::{Matrix, MatrixMut, pieces};
use crate::simd::Simd;

/// About the number of weights in a block.
const BLOCK_WEIGHTS: usize = 1 << 20;

pub struct Unpacker {
    /// The rows of a block.
    height: usize,
    /// `[height, cols]`: the unpacked block.
    unpacked: Slot,
}

impl Unpacker {
    /// Unpacks a matrix of this shape in blocks of rows. It takes no memory unless it is `needed`.
    pub fn in_row_blocks(rows: usize, cols: usize, needed: bool, workspace: &mut Workspace) -> Self {
        let blocks = rows.saturating_mul(cols).div_ceil(BLOCK_WEIGHTS);
        Self::whole(rows.div_ceil(blocks), cols, needed, workspace)
    }

    /// Unpacks up to `height * cols` weights at once.
    pub fn whole(height: usize, cols: usize, needed: bool, workspace: &mut Workspace) -> Self {
        let unpacked = needed.then(|| workspace.backward_scratch(workspace.dtype(), [height, cols]));
        Self { height, unpacked: unpacked.unwrap_or_default() }
    }

    /// Unpacks `rows`, counted through all the matrices of a stack. Dense weights are returned whole, as they are.
    pub fn dense<S: Simd>(
        &self,
        engine: &Engine<S>,
        weights: &Weights,
        rows: Range<usize>,
        cols: usize,
    ) -> Result<Tensor> {
        if let Weights::Dense(dense) = weights {
            return Ok(dense.clone());
        }
        let mut block = self.unpacked.fresh([rows.len(), cols])?;
        let target = MatrixMut::<S::T>::of(&mut block)?;
        if let Some(codes) = weights.packed::<PackedCodes>() {
            engine.rows(
                target,
                #[inline(always)]
                |row, to| codes.write_row(rows.start + row, to),
            );
        } else {
            let packed = weights.packed::<PackedMatrices>().context("another back end packed the weights")?;
            engine.rows(target, |row, to| match (packed.dtype(), rows.start + row) {
                (DType::BF16, row) => widen(packed.row(row).map(|value: bf16| value.to_f32().into()), to),
                (DType::F16, row) => widen(packed.row(row).map(|value: f16| value.to_f32().into()), to),
                (_, row) => widen(packed.row(row).map(S::T::into_f64), to),
            });
        }
        Ok(block)
    }

    /// Has `run` do the GEMMs that sum to `output_grad * weights`, one for each block, and tells it which is the
    /// last. The first overwrites its output, unless `add` is set.
    #[allow(clippy::too_many_arguments, reason = "they are the operands of one GEMM")]
    pub fn backward<S: Simd>(
        &self,
        engine: &Engine<S>,
        output_grad: Matrix<'_, S::T>,
        weights: &Weights,
        inputs: usize,
        math: Option<Integers>,
        add: bool,
        mut run: impl FnMut(Gemm<'_, S::T>, bool),
    ) -> Result<()> {
        let outputs = output_grad.cols();
        Stack::new::<S>(weights, 1, outputs, inputs)?;
        let height = if matches!(weights, Weights::Dense(_)) { outputs } else { self.height };
        for rows in pieces(0..outputs, height) {
            let block = self.dense(engine, weights, rows.clone(), inputs)?;
            let grad = output_grad.columns(rows.clone());
            let block = Matrix::sized(&block, rows.len(), inputs)?;
            run(Gemm::dense(grad, block, add || rows.start > 0).in_math(math), rows.end == outputs);
        }
        Ok(())
    }
}

#[inline(always)]
fn widen<T: Element>(values: impl Iterator<Item = f64>, to: &mut [T]) {
    to.iter_mut().zip(values).for_each(|(to, value)| *to = T::from_f64(value));
}
