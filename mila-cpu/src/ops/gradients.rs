//! The gradients of a weight matrix and its bias, which are sums over all rows.
//!
//! Elsewhere in a step each thread keeps to its own rows. If the matrix is small, it is cheaper to sum each half of
//! the rows on the thread that has them, and add the two sums, than to have every thread read every row. This is
//! split-K in two parts. Whether to do so depends on the shapes alone, so the bits do not depend on the threads. A
//! matrix with only a few outputs has a kernel of its own instead.

use anyhow::Result;
use mila_core::backend::Workspace;
use mila_core::quantize::Integers;
use mila_core::{Slot, Tensor};

use crate::engine::{Engine, RowBlocks, Runs};
use crate::gemm::{Gemm, is_thin};
use crate::matrix::{Matrix, MatrixMut, piece};
use crate::simd::{Floats, Simd, across, math};

const MAX_SPLIT_WEIGHTS: usize = 128 << 10;
/// With more rows than the matrix has either way, reading them costs more than adding the sums does.
const MAX_SPLIT_WEIGHTS_OF_TALL: usize = 1 << 20;
const MIN_SPLIT_ROWS: usize = 256;

pub struct Gradients {
    /// `[2, outputs, inputs]`, or for the bias `[2, outputs]`.
    halves: Slot,
}

fn in_halves(rows: usize, outputs: usize, inputs: usize) -> bool {
    let most = if rows >= outputs.max(inputs) { MAX_SPLIT_WEIGHTS_OF_TALL } else { MAX_SPLIT_WEIGHTS };
    rows >= MIN_SPLIT_ROWS && outputs.saturating_mul(inputs) <= most
}

impl Gradients {
    pub fn new(rows: usize, outputs: usize, inputs: usize, workspace: &mut Workspace) -> Self {
        let halves = in_halves(rows, outputs, inputs)
            .then(|| workspace.backward_scratch(workspace.dtype(), [2, outputs, inputs]));
        Self { halves: halves.unwrap_or_default() }
    }

    /// `weight_grad += output_grad^T * input`
    pub fn of_weight<S: Simd>(
        &self,
        engine: &Engine<S>,
        output_grad: Matrix<'_, S::T>,
        input: Matrix<'_, S::T>,
        math: Option<Integers>,
        weight_grad: &mut Tensor,
    ) -> Result<()> {
        let rows = input.rows();
        let outputs = output_grad.cols();
        let inputs = input.cols();
        let total = MatrixMut::sized(weight_grad, outputs, inputs)?;
        if math.is_none() && is_thin::<S::T>(outputs, inputs) || !in_halves(rows, outputs, inputs) {
            engine.thin_gemm(Gemm::dense(output_grad.transposed(), input, true).in_math(math), total);
            return Ok(());
        }
        let gemm = |half| {
            let rows = piece(half, rows.div_ceil(2), rows);
            Gemm::dense(output_grad.row_block(rows.clone()).transposed(), input.row_block(rows), false)
                .in_math(math)
        };
        let mut halves = self.halves.fresh([2 * outputs, inputs])?;
        engine.grouped_gemm(2, &|half| half * outputs, &gemm, MatrixMut::of(&mut halves)?, None);
        add_halves(engine, &halves, weight_grad)
    }

    /// Adds the rows of `output_grad` to `bias_grad`. `inputs` is the layer's, and decides whether to sum in halves.
    pub fn of_bias<S: Simd>(
        &self,
        engine: &Engine<S>,
        output_grad: Matrix<'_, S::T>,
        inputs: usize,
        bias_grad: &mut Tensor,
    ) -> Result<()> {
        let rows = output_grad.rows();
        let outputs = output_grad.cols();
        let total = MatrixMut::sized(bias_grad, 1, outputs)?.into_row(0);
        if !in_halves(rows, outputs, inputs) {
            engine.add_rows(output_grad, total);
            return Ok(());
        }
        let mut halves = self.halves.fresh([2, outputs])?;
        engine.split(
            &mut RowBlocks(MatrixMut::of(&mut halves)?, 1),
            #[inline(always)]
            |(half, mut sums)| {
                sums.clear();
                math::add_rows(
                    engine.simd,
                    output_grad.row_block(piece(half.start, rows.div_ceil(2), rows)),
                    sums.row(0),
                );
            },
        );
        add_halves(engine, &halves, bias_grad)
    }
}

fn add_halves<S: Simd>(engine: &Engine<S>, halves: &Tensor, total: &mut Tensor) -> Result<()> {
    let s = engine.simd;
    let total = total.as_mut_slice()?;
    let (first, second) = halves.as_slice()?.split_at(total.len());
    engine.split(
        &mut Runs::new(total),
        #[inline(always)]
        |(range, total)| {
            let first = &first[range.clone()];
            let second = &second[range];
            across!(s, i in total.len(), {
                s.put(total, i, s.load(first, i) + s.load(second, i), true);
            });
        },
    );
    Ok(())
}
