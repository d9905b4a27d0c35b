//! The forward loop: a block of queries meets the keys a span at a time, with a running softmax.
//!
//! Spans and pages sit at fixed positions and a masked key adds exactly zero, so a token's result does not
//! depend on the block that it is in.

use std::ops::Range;

use mila_core::Element;
use mila_core::backend::PAGE;
use num_traits::{Float, Zero};

use super::Heads;
use crate::gemm::{self, Addend, Panels, TILE_ROWS, multiply};
use crate::matrix::{Matrix, MatrixMut, pieces};
use crate::pool::Scratch;
use crate::simd::{Simd, math};

/// The keys whose scores are held at once.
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
        let ((keys, values), tokens) = (page.split_at_mut(PAGE * heads.size), at..at + qkv.rows());
        let mut keys = MatrixMut::new(keys, heads.size, PAGE);
        gemm::copy(
            s,
            qkv.columns(heads.keys(kv_head)).transposed(),
            keys.block(0..heads.size, tokens.clone()),
        );
        gemm::copy(
            s,
            qkv.columns(heads.values(kv_head)),
            MatrixMut::new(values, PAGE, heads.size).band(tokens),
        );
    }
}

/// Consecutive tokens' queries for one key head. Row `r` is head `r % group` of token `r / group`.
pub struct Queries<'a, S: Simd> {
    s: S,
    heads: &'a Heads,
    positions: Range<usize>,
    /// `[rows, head size]` each.
    queries: Matrix<'a, S::T>,
    weighted: MatrixMut<'a, S::T>,
    /// For each row, the largest score so far and the sum of exponentials relative to it.
    largest: &'a mut [S::T],
    sums: &'a mut [S::T],
    /// `[TILE_ROWS, SPAN]`
    scores: MatrixMut<'a, S::T>,
}

impl<'a, S: Simd> Queries<'a, S> {
    pub fn scratch_bytes(heads: &Heads) -> usize {
        let rows = heads.task_tokens() * heads.group;
        Scratch::bytes::<S::T>(&[rows * heads.size, rows * heads.size, rows, rows, TILE_ROWS * SPAN])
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
        let (queries, weighted) = (scratch.take(rows * heads.size), scratch.take(rows * heads.size));
        gemm::copy(s, tokens, MatrixMut::new(queries, tokens.rows(), tokens.cols()));
        let (largest, sums) = (scratch.take(rows), scratch.take(rows));
        weighted.fill(S::T::zero());
        largest.fill(S::T::neg_infinity());
        sums.fill(S::T::zero());
        Self {
            s,
            heads,
            positions: first..first + tokens.rows(),
            queries: Matrix::new(queries, rows, heads.size),
            weighted: MatrixMut::new(weighted, rows, heads.size),
            largest,
            sums,
            scores: MatrixMut::new(scratch.take(TILE_ROWS * SPAN), TILE_ROWS, SPAN),
        }
    }

    /// The spans that any of the queries sees.
    pub fn spans(&self) -> impl Iterator<Item = Range<usize>> + use<S> {
        pieces(self.heads.visible(self.positions.start).start / SPAN * SPAN..self.positions.end, SPAN)
    }

    /// The keys of `span` that `row` sees, counted from the span's start.
    #[inline(always)]
    fn visible(&self, row: usize, span: &Range<usize>) -> Range<usize> {
        let keys = self.heads.visible(self.positions.start + row / self.heads.group);
        keys.start.clamp(span.start, span.end) - span.start..keys.end.clamp(span.start, span.end) - span.start
    }

    /// Takes in one span. `page` gives a page by its number within the sequence.
    pub fn attend<'p>(&mut self, span: Range<usize>, page: &dyn Fn(usize) -> Page<'p, S::T>) {
        let s = self.s;
        let mut pages = [None; SPAN / PAGE];
        for tile in pieces(0..self.queries.rows(), TILE_ROWS) {
            let seen = self.visible(tile.start, &span).start..self.visible(tile.end - 1, &span).end;
            if seen.is_empty() {
                continue;
            }
            // Whole pages on the left and whole vectors on the right; the excess is masked.
            let (from, to, rows) =
                (seen.start / PAGE * PAGE, seen.end.next_multiple_of(S::LANES), 0..tile.len());
            for keys in pieces(from..to, PAGE) {
                let page =
                    pages[keys.start / PAGE].get_or_insert_with(|| page((span.start + keys.start) / PAGE));
                let right = Panels::in_place::<S>(page.keys.columns(0..keys.len()));
                multiply(
                    s,
                    self.queries.band(tile.clone()),
                    right,
                    self.scores.block(rows.clone(), keys),
                    Addend::Zero,
                );
            }
            s.run(
                #[inline(always)]
                || {
                    for row in tile.clone() {
                        self.weigh(row, row - tile.start, self.visible(row, &span), from..to);
                    }
                },
            );
            for (keys, page) in pieces(from..seen.end, PAGE).zip(pages[from / PAGE..].iter().flatten()) {
                let right = Panels::in_place::<S>(page.values.band(0..keys.len()));
                let weights = self.scores.view().block(rows.clone(), keys);
                multiply(s, weights, right, self.weighted.band(tile.clone()), Addend::Output);
            }
        }
    }

    /// Turns one row's `computed` scores into weights, and rescales its past if its largest score grew.
    #[inline(always)]
    fn weigh(&mut self, row: usize, within: usize, visible: Range<usize>, computed: Range<usize>) {
        let (s, scale) = (self.s, S::T::from_f64(self.heads.spec.scale));
        let scores = &mut self.scores.row(within)[computed.clone()];
        if visible.is_empty() {
            return scores.fill(S::T::zero());
        }
        math::keep_only(
            s,
            scores,
            visible.start - computed.start..visible.end - computed.start,
            S::T::neg_infinity(),
        );
        let (before, largest) = (self.largest[row], self.largest[row].max(math::largest(s, scores)));
        if largest > before && before > S::T::neg_infinity() {
            let shrink = ((before - largest) * scale).exp();
            self.sums[row] = self.sums[row] * shrink;
            math::scale(s, self.weighted.row(row), shrink);
        }
        self.largest[row] = largest;
        self.sums[row] += math::exponentiate(s, scores, largest, scale);
    }

    /// Writes `[tokens, group * head size]`, and each head's log-sum-exp to `[tokens, group]`.
    pub fn finish(self, mut output: MatrixMut<'_, S::T>, mut log_sums: Option<MatrixMut<'_, S::T>>) {
        let (s, Heads { group, size, spec }) = (self.s, *self.heads);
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
