//! The forward loop: a block of queries meets the keys a span at a time.
//!
//! Each span has a softmax of its own, and those are joined in order. Spans and pages sit at fixed positions and a
//! masked key adds exactly zero, so a token's result depends neither on the block that it is in, nor on which
//! thread took which span.

use std::ops::Range;

use mila_core::Element;
use mila_core::backend::PAGE;
use num_traits::{Float, Zero};

use super::{Documents, Heads, thin};
use crate::gemm::{self, Addend, Panels, TILE_ROWS, multiply};
use crate::matrix::{Matrix, MatrixMut, pieces};
use crate::pool::Scratch;
use crate::simd::{Simd, math};

/// The most keys whose scores are held at once.
pub const SPAN: usize = 4 * PAGE;

/// One key head's page, laid out as the right-hand sides of the two products.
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

/// Consecutive tokens' queries for one key head. Row `r` is head `r % group` of token `r / group`.
pub struct Queries<'a, S: Simd> {
    s: S,
    heads: &'a Heads,
    pub(super) documents: Documents<'a>,
    positions: Range<usize>,
    /// `[rows, head size]` each.
    queries: Matrix<'a, S::T>,
    weighted: MatrixMut<'a, S::T>,
    /// For each row, the largest score so far and the sum of exponentials relative to it.
    largest: &'a mut [S::T],
    sums: &'a mut [S::T],
    /// `[TILE_ROWS, SPAN]`
    scores: MatrixMut<'a, S::T>,
    /// `[TILE_ROWS, head size]`: what one span adds to `weighted`.
    part: &'a mut [S::T],
    /// Whether any span has been taken in.
    begun: bool,
}

impl<'a, S: Simd> Queries<'a, S> {
    pub fn scratch_bytes(heads: &Heads) -> usize {
        let rows = heads.task_tokens() * heads.group;
        Scratch::bytes::<S::T>(&[
            rows * heads.size,
            rows * heads.size,
            rows,
            rows,
            TILE_ROWS * (SPAN + heads.size),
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
        let largest = scratch.take(rows);
        let sums = scratch.take(rows);
        let (scores, part) = scratch.take(TILE_ROWS * (SPAN + heads.size)).split_at_mut(TILE_ROWS * SPAN);
        weighted.fill(S::T::zero());
        largest.fill(S::T::neg_infinity());
        sums.fill(S::T::zero());
        Self {
            s,
            heads,
            documents: Documents::default(),
            positions: first..first + tokens.rows(),
            queries: Matrix::new(queries, rows, heads.size),
            weighted: MatrixMut::new(weighted, rows, heads.size),
            largest,
            sums,
            scores: MatrixMut::new(scores, TILE_ROWS, SPAN),
            part,
            begun: false,
        }
    }

    /// The spans that any of the queries sees.
    pub fn spans(&self) -> impl Iterator<Item = Range<usize>> + use<S> {
        let first = self.documents.narrow(self.heads.visible(self.positions.start)).start;
        pieces(first / SPAN * SPAN..self.positions.end, SPAN)
    }

    /// The keys of `span` that `row` sees, counted from the span's start.
    #[inline(always)]
    fn visible(&self, row: usize, span: &Range<usize>) -> Range<usize> {
        let keys = self.documents.narrow(self.heads.visible(self.positions.start + row / self.heads.group));
        keys.start.clamp(span.start, span.end) - span.start..keys.end.clamp(span.start, span.end) - span.start
    }

    /// Takes in one span. `page` gives a page by its number within the sequence. `after` is what this thread will
    /// probably read next, and need not be valid.
    pub fn attend<'p, W: Element>(
        &mut self,
        span: Range<usize>,
        page: &dyn Fn(usize) -> Page<'p, W>,
        after: *const W,
    ) {
        let s = self.s;
        let size = self.heads.size;
        let alone = self.positions.len() == 1;
        let begun = std::mem::replace(&mut self.begun, true);
        let part = std::mem::take(&mut self.part);
        let mut pages = [None; SPAN / PAGE];
        let mut page = |key: usize| *pages[key / PAGE].get_or_insert_with(|| page((span.start + key) / PAGE));
        // One token reads each key once, from memory, so the block that comes next is fetched meanwhile.
        let gemm = |a: Matrix<'_, S::T>, b: Matrix<'p, W>, c: MatrixMut<'_, S::T>, add, next| {
            if alone && b.cols().is_multiple_of(thin::columns::<S>()) {
                thin::multiply(s, a, b, c, add, next)
            } else {
                multiply(s, a, Panels::in_place::<S>(b), c, Addend::output_if(add))
            }
        };
        for tile in pieces(0..self.queries.rows(), TILE_ROWS) {
            let seen = self.visible(tile.start, &span).start..self.visible(tile.end - 1, &span).end;
            if seen.is_empty() {
                continue;
            }
            // Whole pages on the left and whole vectors on the right; the excess is masked.
            let to = seen.end.next_multiple_of(if alone { thin::columns::<S>() } else { S::LANES });
            let from = seen.start / PAGE * PAGE;
            let rows = 0..tile.len();
            for keys in pieces(from..to, PAGE) {
                let next = if keys.end < to { page(keys.end).keys } else { page(from).values }.raw().0;
                let right = page(keys.start).keys.columns(0..keys.len());
                gemm(
                    self.queries.row_block(tile.clone()),
                    right,
                    self.scores.block(rows.clone(), keys),
                    false,
                    next,
                );
            }
            let mut softmaxes = [(S::T::zero(), S::T::zero()); TILE_ROWS];
            s.run(
                #[inline(always)]
                || {
                    for (within, row) in tile.clone().enumerate() {
                        softmaxes[within] = self.weigh(within, self.visible(row, &span), from..to);
                    }
                },
            );
            let mut weighted = if begun {
                MatrixMut::new(part, tile.len(), size)
            } else {
                self.weighted.row_block(tile.clone())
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
                    for (within, row) in tile.clone().enumerate() {
                        if begun {
                            self.join_row(row, softmaxes[within], &part[within * size..][..size]);
                        } else {
                            (self.largest[row], self.sums[row]) = softmaxes[within];
                        }
                    }
                },
            );
        }
        self.part = part;
    }

    /// Turns one row's `computed` scores into weights, and gives the largest score and their sum.
    #[inline(always)]
    fn weigh(&mut self, within: usize, visible: Range<usize>, computed: Range<usize>) -> (S::T, S::T) {
        let s = self.s;
        let scale = S::T::from_f64(self.heads.spec.scale);
        let scores = &mut self.scores.row(within)[computed.clone()];
        if visible.is_empty() {
            scores.fill(S::T::zero());
            return (S::T::neg_infinity(), S::T::zero());
        }
        math::keep_only(
            s,
            scores,
            visible.start - computed.start..visible.end - computed.start,
            S::T::neg_infinity(),
        );
        let largest = math::largest(s, scores);
        (largest, math::exponentiate(s, scores, largest, scale))
    }

    /// Adds a span's softmax to a row's. The one with the lower largest score shrinks.
    #[inline(always)]
    fn join_row(&mut self, row: usize, (largest, sum): (S::T, S::T), part: &[S::T]) {
        if sum.is_zero() {
            return;
        }
        let s = self.s;
        let before = self.largest[row];
        let one = S::T::from_f64(1.0);
        let shrink = (-(largest - before).abs() * S::T::from_f64(self.heads.spec.scale)).exp();
        let (keep, gain) = if largest > before { (shrink, one) } else { (one, shrink) };
        self.largest[row] = before.max(largest);
        self.sums[row] = self.sums[row] * keep + sum * gain;
        let weighted = self.weighted.row(row);
        for i in s.steps(weighted.len()) {
            s.store(weighted, i, s.load(weighted, i) * s.splat(keep) + s.load(part, i) * s.splat(gain));
        }
    }

    /// Writes what has been taken in, as `[rows, head size + 2]`, for another thread to [`join`](Self::join).
    pub fn save(&self, part: &mut [S::T]) {
        for (row, part) in part.chunks_exact_mut(self.heads.size + 2).enumerate() {
            part[0] = self.largest[row];
            part[1] = self.sums[row];
            part[2..].copy_from_slice(self.weighted.view().row(row));
        }
    }

    /// Takes in a span that was saved alone, with the same result as attending to it.
    pub fn join(&mut self, part: &[S::T]) {
        self.s.run(
            #[inline(always)]
            || {
                for (row, part) in part.chunks_exact(self.heads.size + 2).enumerate() {
                    self.join_row(row, (part[0], part[1]), &part[2..]);
                }
            },
        );
    }

    /// Writes `[tokens, group * head size]`, and each head's log-sum-exp to `[tokens, group]`.
    pub fn finish(self, mut output: MatrixMut<'_, S::T>, mut log_sums: Option<MatrixMut<'_, S::T>>) {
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
                        if let Some(log_sums) = &mut log_sums {
                            log_sums.row(token)[head] =
                                self.largest[row] * S::T::from_f64(spec.scale) + self.sums[row].ln();
                        }
                    }
                }
            },
        );
    }
}
