//! The online softmax: a block of queries attends to the keys, one block of keys at a time.
//!
//! Each key block gets a softmax of its own, and those are merged in order. Key blocks and pages sit at fixed
//! positions, and a masked key adds exactly zero. So a token's result depends neither on the query block that it is
//! in, nor on which thread took which key block.

use std::ops::Range;

use mila_core::Element;
use mila_core::backend::PAGE;
use num_traits::{Float, Zero};

use super::pages::KeyBlock;
use super::{Documents, Heads};
use crate::gemm::{self, MR};
use crate::matrix::{Matrix, MatrixMut, pieces};
use crate::pool::Scratch;
use crate::simd::{Simd, math};

/// The most keys whose scores are held at once.
pub const KEY_BLOCK: usize = 4 * PAGE;

/// The query rows whose scores are held at once. They take turns at a page while it is in L1.
const SCORE_ROWS: usize = 4 * MR;
const SCORE_STRIDE: usize = gemm::row_stride(KEY_BLOCK);

/// One row's softmax over one key block.
#[derive(Clone, Copy)]
struct RowSoftmax<T> {
    /// The largest score.
    max: T,
    /// The sum of exponentials, relative to that score.
    sum: T,
}

/// Consecutive tokens' queries for one KV head, with their running softmax.
/// Row `r` is head `r % group` of token `r / group`.
pub struct QueryBlock<'a, S: Simd> {
    s: S,
    heads: &'a Heads,
    pub(super) documents: Documents<'a>,
    positions: Range<usize>,
    /// `[rows, head size]`
    queries: Matrix<'a, S::T>,
    /// `[rows, head size]`: the output so far, not yet divided by `sums`.
    weighted: MatrixMut<'a, S::T>,
    /// `[rows]`: the largest score so far.
    max: &'a mut [S::T],
    /// `[rows]`: the sum of exponentials so far, relative to that score.
    sums: &'a mut [S::T],
    /// `[SCORE_ROWS, SCORE_STRIDE]`: S, and then P.
    scores: MatrixMut<'a, S::T>,
    /// `[SCORE_ROWS, head size]`: what one key block adds to `weighted`.
    partial: &'a mut [S::T],
    /// Whether the queries have attended to any key block yet.
    begun: bool,
}

impl<'a, S: Simd> QueryBlock<'a, S> {
    pub fn scratch_bytes(heads: &Heads) -> usize {
        let rows = heads.task_tokens() * heads.group;
        Scratch::bytes::<S::T>(&[
            rows * heads.size,
            rows * heads.size,
            rows,
            rows,
            SCORE_ROWS * (SCORE_STRIDE + heads.size),
        ])
    }

    /// `tokens` is `[tokens, group * head size]`, from position `first`.
    pub fn new<'s: 'a>(
        s: S,
        heads: &'a Heads,
        tokens: Matrix<'_, S::T>,
        first: usize,
        scratch: &mut Scratch<'s>,
    ) -> Self {
        let rows = tokens.rows() * heads.group;
        let queries = scratch.take(rows * heads.size);
        let weighted = scratch.take(rows * heads.size);
        gemm::copy(s, tokens, MatrixMut::new(queries, tokens.rows(), tokens.cols()));
        let max = scratch.take(rows);
        let sums = scratch.take(rows);
        let (scores, partial) =
            scratch.take(SCORE_ROWS * (SCORE_STRIDE + heads.size)).split_at_mut(SCORE_ROWS * SCORE_STRIDE);
        weighted.fill(S::T::zero());
        max.fill(S::T::neg_infinity());
        sums.fill(S::T::zero());
        Self {
            s,
            heads,
            documents: Documents::default(),
            positions: first..first + tokens.rows(),
            queries: Matrix::new(queries, rows, heads.size),
            weighted: MatrixMut::new(weighted, rows, heads.size),
            max,
            sums,
            scores: MatrixMut::new(scores, SCORE_ROWS, SCORE_STRIDE),
            partial,
            begun: false,
        }
    }

    /// The key blocks that any of the queries sees.
    pub fn key_blocks(&self) -> impl Iterator<Item = Range<usize>> + use<S> {
        let first = self.documents.narrow(self.heads.visible(self.positions.start)).start;
        pieces(first / KEY_BLOCK * KEY_BLOCK..self.positions.end, KEY_BLOCK)
    }

    /// For each of `rows`, the keys of `key_block` that it sees, counted from the block's start.
    fn visible(&self, rows: Range<usize>, key_block: &Range<usize>) -> [Range<usize>; SCORE_ROWS] {
        let group = self.heads.group;
        let within = |key: usize| key.clamp(key_block.start, key_block.end) - key_block.start;
        let mut visible = [const { 0..0 }; SCORE_ROWS];
        for token in rows.start / group..rows.end.div_ceil(group) {
            let keys = self.documents.narrow(self.heads.visible(self.positions.start + token));
            for row in rows.start.max(token * group)..rows.end.min((token + 1) * group) {
                visible[row - rows.start] = within(keys.start)..within(keys.end);
            }
        }
        visible
    }

    /// Attends to the keys at `key_block`, which `matmuls` has.
    pub fn attend(&mut self, key_block: Range<usize>, matmuls: &dyn KeyBlock<S::T>) {
        let s = self.s;
        let size = self.heads.size;
        let unit = matmuls.unit();
        let begun = std::mem::replace(&mut self.begun, true);
        let partial = std::mem::take(&mut self.partial);
        for rows in pieces(0..self.queries.rows(), SCORE_ROWS) {
            let visible = self.visible(rows.clone(), &key_block);
            let height = rows.len();
            // The keys that some rows take part in: from a page to the last that any of them sees.
            let seen = |own: &Range<usize>| {
                let seen = visible[own.start].start..visible[own.end - 1].end;
                if seen.is_empty() { 0..0 } else { seen.start / PAGE * PAGE..seen.end }
            };
            // The scored keys end at a whole vector. The excess is masked.
            let scored = |own: &Range<usize>| seen(own).start..(seen(own).end + unit - 1) & !(unit - 1);
            let in_page = |keys: Range<usize>, page: usize| {
                Some(page..keys.end.min(page + PAGE)).filter(|_| keys.contains(&page))
            };
            // Away from the diagonal, all rows take part in the whole page.
            let start_together =
                seen(&(0..1)).start == seen(&(height - 1..height)).start && !visible[height - 1].is_empty();
            let alike_rows = |page: usize| {
                pieces(
                    0..height,
                    if start_together && seen(&(0..1)).end >= page + PAGE { height } else { MR },
                )
            };

            for page in seen(&(0..height)).step_by(PAGE) {
                for own in alike_rows(page) {
                    let Some(keys) = in_page(scored(&own), page) else { continue };
                    let queries = self.queries.row_block(rows.start + own.start..rows.start + own.end);
                    matmuls.score(queries, keys.clone(), self.scores.block(own, keys));
                }
            }
            let mut softmaxes = [RowSoftmax { max: S::T::neg_infinity(), sum: S::T::zero() }; SCORE_ROWS];
            s.run(
                #[inline(always)]
                || {
                    for own in pieces(0..height, MR) {
                        let scored = scored(&own);
                        for row in own {
                            softmaxes[row] = self.exponentiate_row(row, visible[row].clone(), scored.clone());
                        }
                    }
                },
            );
            let mut weighted = if begun {
                MatrixMut::new(partial, height, size)
            } else {
                self.weighted.row_block(rows.clone())
            };
            for page in seen(&(0..height)).step_by(PAGE) {
                for own in alike_rows(page) {
                    let Some(keys) = in_page(seen(&own), page) else { continue };
                    let weights = self.scores.view().block(own.clone(), keys.clone());
                    matmuls.weigh(weights, keys, weighted.row_block(own.clone()), page > seen(&own).start);
                }
            }
            s.run(
                #[inline(always)]
                || {
                    for (within, row) in rows.clone().enumerate() {
                        if begun {
                            self.merge_row(row, softmaxes[within], &partial[within * size..][..size]);
                        } else {
                            self.max[row] = softmaxes[within].max;
                            self.sums[row] = softmaxes[within].sum;
                        }
                    }
                },
            );
        }
        self.partial = partial;
    }

    /// Masks one row's `computed` scores, and replaces them with their exponentials.
    #[inline(always)]
    fn exponentiate_row(
        &mut self,
        within: usize,
        visible: Range<usize>,
        computed: Range<usize>,
    ) -> RowSoftmax<S::T> {
        let s = self.s;
        let scale = S::T::from_f64(self.heads.spec.scale);
        let scores = &mut self.scores.row(within)[computed.clone()];
        if visible.is_empty() {
            scores.fill(S::T::zero());
            return RowSoftmax { max: S::T::neg_infinity(), sum: S::T::zero() };
        }
        math::keep_only(
            s,
            scores,
            visible.start - computed.start..visible.end - computed.start,
            S::T::neg_infinity(),
        );
        let max = math::largest(s, scores);
        RowSoftmax { max, sum: math::exponentiate(s, scores, max, scale) }
    }

    /// The online softmax's update: merges a key block's softmax and its `P V` into a row's. Whichever has the lower
    /// maximum is rescaled.
    #[inline(always)]
    fn merge_row(&mut self, row: usize, block: RowSoftmax<S::T>, partial: &[S::T]) {
        let RowSoftmax { max, sum } = block;
        if sum.is_zero() {
            return;
        }
        let s = self.s;
        let before = self.max[row];
        let one = S::T::from_f64(1.0);
        let shrink = (-(max - before).abs() * S::T::from_f64(self.heads.spec.scale)).exp();
        let (keep, gain) = if max > before { (shrink, one) } else { (one, shrink) };
        self.max[row] = before.max(max);
        self.sums[row] = self.sums[row] * keep + sum * gain;
        let weighted = self.weighted.row(row);
        for i in s.steps(weighted.len()) {
            s.store(weighted, i, s.load(weighted, i) * s.splat(keep) + s.load(partial, i) * s.splat(gain));
        }
    }

    /// Writes each row's maximum, sum and output, as `[rows, head size + 2]`, for another thread to
    /// [`merge`](Self::merge).
    pub fn save(&self, partial: &mut [S::T]) {
        for (row, partial) in partial.chunks_exact_mut(self.heads.size + 2).enumerate() {
            partial[0] = self.max[row];
            partial[1] = self.sums[row];
            partial[2..].copy_from_slice(self.weighted.view().row(row));
        }
    }

    /// Merges a key block that was saved alone, with the same result as attending to it.
    pub fn merge(&mut self, partial: &[S::T]) {
        self.s.run(
            #[inline(always)]
            || {
                for (row, partial) in partial.chunks_exact(self.heads.size + 2).enumerate() {
                    self.merge_row(row, RowSoftmax { max: partial[0], sum: partial[1] }, &partial[2..]);
                }
            },
        );
    }

    /// Writes `[tokens, group * head size]`, and each head's log-sum-exp to `[tokens, group]`.
    pub fn finish(self, mut output: MatrixMut<'_, S::T>, mut log_sum_exps: Option<MatrixMut<'_, S::T>>) {
        let s = self.s;
        let Heads { group, size, spec } = *self.heads;
        s.run(
            #[inline(always)]
            || {
                for token in 0..output.rows() {
                    for (head, output) in output.row(token).chunks_exact_mut(size).enumerate() {
                        let row = token * group + head;
                        math::put_scaled(
                            s,
                            output,
                            self.weighted.view().row(row),
                            self.sums[row].recip(),
                            false,
                        );
                        if let Some(log_sum_exps) = &mut log_sum_exps {
                            log_sum_exps.row(token)[head] =
                                self.max[row] * S::T::from_f64(spec.scale) + self.sums[row].ln();
                        }
                    }
                }
            },
        );
    }
}
