//! Keys and values in pages, and attention's two matmuls against them.

use std::ops::Range;

use mila_core::Element;
use mila_core::backend::PAGE;

use super::Heads;
use crate::gemm::{self, Addend, BPanels, multiply};
use crate::matrix::{Matrix, MatrixMut};
use crate::simd::Simd;

/// One KV head's page, laid out as the B of `Q K^T` and of `P V`.
#[derive(Clone, Copy)]
pub struct Page<'a, T> {
    /// `[head size, PAGE]`
    pub keys: Matrix<'a, T>,
    /// `[PAGE, head size]`
    pub values: Matrix<'a, T>,
}

impl<'a, T: Element> Page<'a, T> {
    #[inline(always)]
    pub fn new(heads: &Heads, page: &'a [T]) -> Self {
        let (keys, values) = page.split_at(PAGE * heads.size);
        Self { keys: Matrix::new(keys, heads.size, PAGE), values: Matrix::new(values, PAGE, heads.size) }
    }

    /// Stores the keys and values of some rows of `qkv`, from the page's first token.
    pub fn write<S: Simd<T = T>>(s: S, heads: &Heads, page: &mut [T], qkv: Matrix<'_, T>, kv_head: usize) {
        let (keys, values) = page.split_at_mut(PAGE * heads.size);
        let (keys, _) = MatrixMut::new(keys, heads.size, PAGE).split_columns(qkv.rows());
        gemm::copy(s, qkv.columns(heads.keys(kv_head)).transposed(), keys);
        gemm::copy(s, qkv.columns(heads.values(kv_head)), MatrixMut::new(values, qkv.rows(), heads.size));
    }
}

/// The matmuls against the pages of one key block. `keys` count from the block's start, and begin at a page and end
/// within it. Each element is summed from zero in order, so every implementation gives the same bits.
pub trait KeyBlock<T> {
    /// What the number of keys that are scored must be a multiple of.
    fn unit(&self) -> usize;
    /// `scores = queries * K^T`
    fn score(&self, queries: Matrix<'_, T>, keys: Range<usize>, scores: MatrixMut<'_, T>);
    /// `output = weights * V`, or with `add`, `output += weights * V`.
    fn weigh(&self, weights: Matrix<'_, T>, keys: Range<usize>, output: MatrixMut<'_, T>, add: bool);
}

/// Consecutive pages in a thread's scratch, in the arithmetic's type.
pub struct Copied<'a, S: Simd> {
    pub s: S,
    pub heads: &'a Heads,
    pub pages: &'a [S::T],
}

impl<S: Simd> Copied<'_, S> {
    #[inline(always)]
    fn page(&self, key: usize) -> Page<'_, S::T> {
        Page::new(self.heads, &self.pages[key / PAGE * self.heads.page_len()..])
    }
}

impl<S: Simd> KeyBlock<S::T> for Copied<'_, S> {
    fn unit(&self) -> usize {
        S::LANES
    }

    fn score(&self, queries: Matrix<'_, S::T>, keys: Range<usize>, scores: MatrixMut<'_, S::T>) {
        let keys = self.page(keys.start).keys.columns(0..keys.len());
        multiply(self.s, queries, BPanels::in_place::<S>(keys), scores, Addend::Zero);
    }

    fn weigh(&self, weights: Matrix<'_, S::T>, keys: Range<usize>, output: MatrixMut<'_, S::T>, add: bool) {
        let values = self.page(keys.start).values.row_block(0..keys.len());
        multiply(self.s, weights, BPanels::in_place::<S>(values), output, Addend::output_if(add));
    }
}
