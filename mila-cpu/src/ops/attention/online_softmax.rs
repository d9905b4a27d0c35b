//! The online softmax: a block of queries attends to the keys, one block of keys at a time.
//!
//! Each key block gets a softmax of its own, and those are merged in order. Key blocks and pages sit at fixed
//! positions, and a masked key adds exactly zero. So a token's result depends neither on the query block that it is
//! in, nor on which thread took which key block.

use std::ops::Range;

use mila_core::Element;
use mila_core::backend::PAGE;
use num_traits::{Float, Zero};

use super::{Documents, Heads, gemv};
use crate::gemm::{self, Addend, BPanels, MR, multiply};
use crate::matrix::{Matrix, MatrixMut, pieces};
use crate::pool::Scratch;
use crate::simd::{Simd, math};

/// The most keys whose scores are held at once.
pub const KEY_BLOCK: usize = 4 * PAGE;

/// One KV head's page, laid out as the B of `Q K^T` and of `P V`.
#[derive(Clone, Copy)]
pub struct Page<'a, T> {
    /// `[head size, PAGE]`
    keys: Matrix<'a, T>,
    /// `[PAGE, head size]`
    values: Matrix<'a, T>,
}

impl<'a, T: Element> Page<'a, T> {
    pub fn new(heads: &Heads, page: &'a [T]) -> Self {
        let (keys, values) = page.split_at(PAGE * heads.size);
        Self { keys: Matrix::new(keys, heads.size, PAGE), values: Matrix::new(values, PAGE, heads.size) }
    }

    /// Stores the keys and values of some rows of `qkv`, from token `at` of the page.
    pub fn write<S: Simd<T = T>>(
        s: S,
        heads: &Heads,
        page: &mut [T],
        at: usize,
        qkv: Matrix<'_, T>,
        kv_head: usize,
    ) {
        let (keys, values) = page.split_at_mut(PAGE * heads.size);
        let tokens = at..at + qkv.rows();
        let mut keys = MatrixMut::new(keys, heads.size, PAGE);
        gemm::copy(
            s,
            qkv.columns(heads.keys(kv_head)).transposed(),
            keys.block(0..heads.size, tokens.clone()),
        );
        gemm::copy(
            s,
            qkv.columns(heads.values(kv_head)),
            MatrixMut::new(values, PAGE, heads.size).row_block(tokens),
        );
    }
}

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
    /// `[MR, KEY_BLOCK]`: S, and then P.
    scores: MatrixMut<'a, S::T>,
    /// `[MR, head size]`: what one key block adds to `weighted`.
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
            MR * (KEY_BLOCK + heads.size),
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
        let (scores, partial) = scratch.take(MR * (KEY_BLOCK + heads.size)).split_at_mut(MR * KEY_BLOCK);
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
            scores: MatrixMut::new(scores, MR, KEY_BLOCK),
            partial,
            begun: false,
        }
    }

    /// The key blocks that any of the queries sees.
    pub fn key_blocks(&self) -> impl Iterator<Item = Range<usize>> + use<S> {
        let first = self.documents.narrow(self.heads.visible(self.positions.start)).start;
        pieces(first / KEY_BLOCK * KEY_BLOCK..self.positions.end, KEY_BLOCK)
    }

    /// The keys of `key_block` that `row` sees, counted from the block's start.
    #[inline(always)]
    fn visible(&self, row: usize, key_block: &Range<usize>) -> Range<usize> {
        let keys = self.documents.narrow(self.heads.visible(self.positions.start + row / self.heads.group));
        keys.start.clamp(key_block.start, key_block.end) - key_block.start
            ..keys.end.clamp(key_block.start, key_block.end) - key_block.start
    }

    /// Attends to one key block. `page` gives a page by its index within the sequence. `after` is what this thread
    /// will probably read next; it is only prefetched, and need not be valid.
    pub fn attend<'p, W: Element>(
        &mut self,
        key_block: Range<usize>,
        page: &dyn Fn(usize) -> Page<'p, W>,
        after: *const W,
    ) {
        let s = self.s;
        let size = self.heads.size;
        let one_token = self.positions.len() == 1;
        let begun = std::mem::replace(&mut self.begun, true);
        let partial = std::mem::take(&mut self.partial);
        let mut pages = [None; KEY_BLOCK / PAGE];
        let mut page =
            |key: usize| *pages[key / PAGE].get_or_insert_with(|| page((key_block.start + key) / PAGE));
        // One token reads each key once, from memory, so its kernel prefetches the page that comes next.
        let gemm = |a: Matrix<'_, S::T>, b: Matrix<'p, W>, c: MatrixMut<'_, S::T>, add, next| {
            if one_token && b.cols().is_multiple_of(gemv::columns::<S>()) {
                gemv::multiply(s, a, b, c, add, next)
            } else {
                multiply(s, a, BPanels::in_place::<S>(b), c, Addend::output_if(add))
            }
        };
        for panel in pieces(0..self.queries.rows(), MR) {
            let seen =
                self.visible(panel.start, &key_block).start..self.visible(panel.end - 1, &key_block).end;
            if seen.is_empty() {
                continue;
            }
            // The computed keys start at a page and end at a whole vector. The excess is masked.
            let to = seen.end.next_multiple_of(if one_token { gemv::columns::<S>() } else { S::LANES });
            let from = seen.start / PAGE * PAGE;
            let rows = 0..panel.len();
            for keys in pieces(from..to, PAGE) {
                let next = if keys.end < to { page(keys.end).keys } else { page(from).values }.raw().0;
                let right = page(keys.start).keys.columns(0..keys.len());
                gemm(
                    self.queries.row_block(panel.clone()),
                    right,
                    self.scores.block(rows.clone(), keys),
                    false,
                    next,
                );
            }
            let mut softmaxes = [RowSoftmax { max: S::T::zero(), sum: S::T::zero() }; MR];
            s.run(
                #[inline(always)]
                || {
                    for (within, row) in panel.clone().enumerate() {
                        softmaxes[within] =
                            self.exponentiate_row(within, self.visible(row, &key_block), from..to);
                    }
                },
            );
            let mut weighted = if begun {
                MatrixMut::new(partial, panel.len(), size)
            } else {
                self.weighted.row_block(panel.clone())
            };
            for keys in pieces(from..seen.end, PAGE) {
                let next = if keys.end < seen.end { page(keys.end).values.raw().0 } else { after };
                let right = page(keys.start).values.row_block(0..keys.len());
                let add = keys.start > from;
                gemm(self.scores.view().block(rows.clone(), keys), right, weighted.reborrow(), add, next);
            }
            s.run(
                #[inline(always)]
                || {
                    for (within, row) in panel.clone().enumerate() {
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
