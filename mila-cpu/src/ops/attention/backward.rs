//! Flash attention's backward pass. A task takes one KV head of one sequence, and loops over its pages of keys, the
//! query heads of its GQA group, and blocks of queries. P is recomputed from the saved log-sum-exps:
//!
//! ```text
//! P = exp(scale Q K^T - log_sum_exp)    dS = scale P (dO V^T - delta)    delta = sum(dO O)
//! dQ = dS K                             dK = dS^T Q                      dV = P^T dO
//! ```

use std::ops::Range;

use anyhow::Result;
use mila_core::backend::PAGE;
use mila_core::{Element, Tensor};
use num_traits::Float;

use super::{Attention, Documents, Heads};
use crate::engine::{RowBlocks, rows_per_task};
use crate::gemm::{self, Addend, BPanels, MR, multiply};
use crate::matrix::{Matrix, MatrixMut, pieces};
use crate::pool::Scratch;
use crate::simd::{Floats, Simd, Vector, across, math};

/// The queries whose P and dS against one page are held at once.
const QUERY_BLOCK: usize = 16 * MR;
/// The queries of a page's first block, which holds its diagonal.
const DIAGONAL_BLOCK: usize = PAGE.next_multiple_of(MR);

pub fn scratch_bytes<S: Simd>(heads: &Heads) -> usize {
    let page = PAGE * heads.size;
    let scores = QUERY_BLOCK * gemm::row_stride(PAGE);
    let queries = QUERY_BLOCK * gemm::row_stride(heads.size);
    Scratch::bytes::<S::T>(&[page, page, page, page, page, scores, scores, queries, queries])
}

/// One query head of one sequence: `[sequence, head size]`, and `[sequence, 1]` for the last two.
struct Head<'a, T> {
    queries: Matrix<'a, T>,
    output_grad: Matrix<'a, T>,
    queries_grad: MatrixMut<'a, T>,
    log_sum_exps: Matrix<'a, T>,
    deltas: Matrix<'a, T>,
}

/// A page of keys and values, with their gradients so far.
struct KeyPage<'a, S: Simd> {
    s: S,
    heads: &'a Heads,
    documents: Documents<'a>,
    positions: Range<usize>,
    /// `[PAGE, head size]` each: K, dK and dV.
    keys: MatrixMut<'a, S::T>,
    keys_grad: MatrixMut<'a, S::T>,
    values_grad: MatrixMut<'a, S::T>,
    /// `[head size, PAGE]` each.
    keys_transposed: MatrixMut<'a, S::T>,
    values_transposed: MatrixMut<'a, S::T>,
    /// `[QUERY_BLOCK, PAGE]` each: P and dS.
    weights: MatrixMut<'a, S::T>,
    scores_grad: MatrixMut<'a, S::T>,
    /// `[QUERY_BLOCK, head size]` each: Q and dO. Where they come from, their rows would crowd into a few cache sets.
    queries: MatrixMut<'a, S::T>,
    output_grad: MatrixMut<'a, S::T>,
}

impl<'a, S: Simd> KeyPage<'a, S> {
    fn new<'s: 'a>(s: S, heads: &'a Heads, documents: Documents<'a>, scratch: &mut Scratch<'s>) -> Self {
        let mut take = |rows, cols| MatrixMut::new(scratch.take(rows * cols), rows, cols);
        Self {
            s,
            heads,
            documents,
            positions: 0..0,
            keys: take(PAGE, heads.size),
            keys_grad: take(PAGE, heads.size),
            values_grad: take(PAGE, heads.size),
            keys_transposed: take(heads.size, PAGE),
            values_transposed: take(heads.size, PAGE),
            weights: take(QUERY_BLOCK, gemm::row_stride(PAGE)),
            scores_grad: take(QUERY_BLOCK, gemm::row_stride(PAGE)),
            queries: take(QUERY_BLOCK, gemm::row_stride(heads.size)).split_columns(heads.size).0,
            output_grad: take(QUERY_BLOCK, gemm::row_stride(heads.size)).split_columns(heads.size).0,
        }
    }

    fn load(&mut self, positions: Range<usize>, keys: Matrix<'_, S::T>, values: Matrix<'_, S::T>) {
        let s = self.s;
        let len = positions.len();
        let size = self.heads.size;
        let keys = keys.row_block(positions.clone());
        let values = values.row_block(positions.clone());
        gemm::copy(s, keys, self.keys.row_block(0..len));
        gemm::copy(s, keys.transposed(), self.keys_transposed.block(0..size, 0..len));
        gemm::copy(s, values.transposed(), self.values_transposed.block(0..size, 0..len));
        self.keys_grad.clear();
        self.values_grad.clear();
        self.positions = positions;
    }

    /// The keys of this page that the query at `position` sees, counted from the page's start.
    #[inline(always)]
    fn visible(&self, position: usize) -> Range<usize> {
        let keys = self.documents.narrow(self.heads.visible(position));
        let Range { start, end } = self.positions.clone();
        keys.start.clamp(start, end) - start..keys.end.clamp(start, end) - start
    }

    /// Adds to dQ, dK and dV for the queries at `block`, none of which is before the page.
    fn accumulate(&mut self, head: &mut Head<'_, S::T>, block: Range<usize>) {
        let s = self.s;
        let first = block.start;
        let height = block.len();
        gemm::copy(s, head.queries.row_block(block.clone()), self.queries.row_block(0..height));
        gemm::copy(s, head.output_grad.row_block(block.clone()), self.output_grad.row_block(0..height));
        // On the diagonal, each few queries see fewer keys than the next. Below it, they all go at once.
        let is_diagonal = first < self.positions.end;
        for rows in pieces(0..height, if is_diagonal { MR } else { height }) {
            let positions = first + rows.start..first + rows.end;
            let seen = self.visible(positions.end - 1).end;
            let computed = 0..seen.next_multiple_of(S::LANES);
            for (left, right, target) in [
                (&self.queries, &self.keys_transposed, &mut self.weights),
                (&self.output_grad, &self.values_transposed, &mut self.scores_grad),
            ] {
                let right = BPanels::in_place::<S>(right.view().columns(computed.clone()));
                let target = target.block(rows.clone(), computed.clone());
                multiply(s, left.view().row_block(rows.clone()), right, target, Addend::Zero);
            }
            s.run(
                #[inline(always)]
                || {
                    for position in positions.clone() {
                        self.softmax_backward(head, position, position - first, computed.end);
                    }
                },
            );
            let left = self.scores_grad.view().block(rows, 0..seen);
            let right = BPanels::in_place::<S>(self.keys.view().row_block(0..seen));
            multiply(s, left, right, head.queries_grad.row_block(positions), Addend::Output);
        }
        let seen = self.visible(block.end - 1).end;
        for (left, right, target) in [
            (&self.weights, &self.output_grad, &mut self.values_grad),
            (&self.scores_grad, &self.queries, &mut self.keys_grad),
        ] {
            // Panels of keys start where panels of queries do, so on the diagonal they read only what was computed.
            for keys in pieces(0..seen, if is_diagonal { MR } else { seen }) {
                let queries = if is_diagonal { keys.start } else { 0 }..height;
                let left = left.view().block(queries.clone(), keys.clone()).transposed();
                let right = BPanels::in_place::<S>(right.view().row_block(queries));
                multiply(s, left, right, target.row_block(keys), Addend::Output);
            }
        }
    }

    /// Turns one row's scores into P, and the gradient of P into dS.
    #[inline(always)]
    fn softmax_backward(&mut self, head: &Head<'_, S::T>, position: usize, row: usize, computed: usize) {
        let s = self.s;
        let visible = self.visible(position);
        let weights = &mut self.weights.row(row)[..computed];
        let grads = &mut self.scores_grad.row(row)[..computed];
        // Past the page's last key lies whatever the scratch held, so both are masked.
        if visible.len() < computed {
            math::keep_only(s, weights, visible.clone(), S::T::neg_infinity());
            math::keep_only(s, grads, visible, S::T::from_f64(0.0));
        }
        let delta = head.deltas.row(position)[0];
        let log_sum_exp = head.log_sum_exps.row(position)[0];
        across!(s, i in computed, {
            let scale = s.constant(self.heads.spec.scale);
            let weight = math::exp(s, s.load(weights, i).mul_add(scale, s.splat(-log_sum_exp)));
            s.store(weights, i, weight);
            s.store(grads, i, (s.load(grads, i) - s.splat(delta)) * weight * scale);
        });
    }
}

impl<S: Simd> Attention<S> {
    pub(super) fn run_backward(
        &self,
        qkv: &Tensor,
        documents: Documents<'_>,
        output: &Tensor,
        output_grad: &Tensor,
        qkv_grad: &mut Tensor,
    ) -> Result<()> {
        let s = self.engine.simd;
        let heads = &self.heads;
        let batch = qkv.shape()[0];
        let sequence = qkv.shape()[1];
        let Heads { spec, group, size } = *heads;
        let rows = batch * sequence;
        let log_sum_exps = self.log_sum_exps.kept()?;
        let mut deltas = self.deltas.fresh([rows, spec.heads])?;
        let qkv = Matrix::of(qkv)?;
        let log_sum_exps = Matrix::sized(&log_sum_exps, rows, spec.heads)?;
        let output = Matrix::sized(output, rows, spec.query_width())?;
        let output_grad = Matrix::of(output_grad)?;
        let qkv_grad = MatrixMut::sized(qkv_grad, rows, spec.qkv_width())?;

        self.engine.split(
            &mut RowBlocks(MatrixMut::of(&mut deltas)?, rows_per_task(spec.query_width())),
            #[inline(always)]
            |(rows, mut deltas)| {
                for (within, row) in rows.enumerate() {
                    for (delta, cols) in
                        deltas.row(within).iter_mut().zip(pieces(0..spec.query_width(), size))
                    {
                        *delta = math::dot(s, &output.row(row)[cols.clone()], &output_grad.row(row)[cols]);
                    }
                }
            },
        );
        let deltas = Matrix::of(&deltas)?;

        self.engine.pool.run(batch * spec.kv_heads, &|task, mut scratch| {
            let first = task / spec.kv_heads * sequence;
            let kv_head = task % spec.kv_heads;
            let rows = first..first + sequence;
            let columns = [heads.queries(kv_head), heads.keys(kv_head), heads.values(kv_head)];
            // SAFETY: a task has this sequence's columns of this KV head to itself.
            let [mut queries_grad, mut keys_grad, mut values_grad] =
                columns.map(|cols| unsafe { qkv_grad.claim(rows.clone(), cols) });
            queries_grad.clear();
            let documents = documents.sequence(rows.clone());
            let qkv = qkv.row_block(rows.clone());
            let mut page = KeyPage::new(s, heads, documents, &mut scratch);
            for keys in pieces(0..sequence, PAGE) {
                page.load(keys.clone(), qkv.columns(heads.keys(kv_head)), qkv.columns(heads.values(kv_head)));
                let last = spec
                    .window
                    .map_or(sequence, |window| sequence.min((keys.end - 1).saturating_add(window)))
                    .min(documents.end(keys.end - 1));
                for member in 0..group {
                    let index = kv_head * group + member;
                    let cols = index * size..(index + 1) * size;
                    let mut head = Head {
                        queries: qkv.columns(cols.clone()),
                        output_grad: output_grad.block(rows.clone(), cols),
                        queries_grad: queries_grad.block(0..sequence, member * size..(member + 1) * size),
                        log_sum_exps: log_sum_exps.block(rows.clone(), index..index + 1),
                        deltas: deltas.block(rows.clone(), index..index + 1),
                    };
                    let diagonal = keys.start..last.min(keys.start + DIAGONAL_BLOCK);
                    for block in [diagonal.clone()].into_iter().chain(pieces(diagonal.end..last, QUERY_BLOCK))
                    {
                        page.accumulate(&mut head, block);
                    }
                }
                gemm::copy(
                    s,
                    page.keys_grad.view().row_block(0..keys.len()),
                    keys_grad.row_block(keys.clone()),
                );
                gemm::copy(s, page.values_grad.view().row_block(0..keys.len()), values_grad.row_block(keys));
            }
        });
        Ok(())
    }
}
