//! Attention over the paged KV cache, for a ragged batch: prefill, chunked prefill and decoding alike.
//!
//! A task appends a chunk's keys and values to the cache, and attends to the cache. If a few tokens would leave
//! threads idle, their keys are split among the threads, and a second job merges the partial results, as in
//! flash-decoding.

use std::ops::Range;

use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use mila_core::backend::{CacheView, PAGE};
use mila_core::{DType, Element, Tensor, f16};

use super::online_softmax::QueryBlock;
use super::pages::{Copied, Page};
use super::streamed::{self, Streamed};
use super::{Attention, Heads};
use crate::matrix::{Matrix, MatrixMut, piece, pieces};
use crate::ops::step_rows;
use crate::pool::Scratch;
use crate::simd::{Simd, math, prefetch_l2};

/// The keys of a block. They are fewer than in training, so that one token's blocks can be shared among threads.
const KEY_BLOCK: usize = 2 * PAGE;
/// The most partial results, over all rows, KV heads and key blocks, that a step is split into.
pub const MAX_PARTIALS: usize = 1024;

/// One layer's step. A task takes one KV head of a *chunk*: rows of one sequence that fall in one page.
struct Step<'a, S: Simd, W> {
    s: S,
    heads: &'a Heads,
    qkv: Matrix<'a, S::T>,
    /// `[rows]`: each row's position in its sequence.
    positions: &'a [i32],
    /// `[rows]`: each row's sequence id.
    sequences: &'a [i32],
    /// The page table: a row for each sequence id, which lists the sequence's pages in the pool.
    table: Matrix<'a, i32>,
    /// `[pages * KV heads, 2 * PAGE * head size]`
    pool: MatrixMut<'a, W>,
}

impl<S: Simd> Attention<S> {
    pub(super) fn run_decode<W: Element>(
        &self,
        qkv: &Tensor,
        cache: CacheView<'_>,
        output: &mut Tensor,
    ) -> Result<()> {
        let heads = &self.heads;
        let qkv = Matrix::<S::T>::of(qkv)?;
        let threads = &self.engine.pool;
        let rows = qkv.rows();
        let kv_heads = heads.spec.kv_heads;
        let positions = step_rows(cache.positions, rows)?;
        let sequences = step_rows(cache.sequences, rows)?;
        let table = Matrix::of(cache.table)?;
        let pages = cache.pool.shape().rows() * kv_heads;
        let pool = MatrixMut::<W>::sized(cache.pool, pages, heads.page_len())?;
        let step = Step { s: self.engine.simd, heads, qkv, positions, sequences, table, pool };
        let output = MatrixMut::sized(output, rows, heads.spec.query_width())?;

        let mut starts = self.chunk_starts.fresh([rows + 1])?;
        let starts = step.cut_into_chunks(starts.as_output_slice()?);
        let count = starts.len() - 1;
        // Later chunks see more keys, so they go first and the short ones fill the gaps.
        let chunk_and_head = |task: usize| {
            let index = count - 1 - task % count;
            (starts[index] as usize..starts[index + 1] as usize, task / count)
        };
        let finish = |queries: QueryBlock<'_, S>, rows, kv_head| {
            // SAFETY: a task has these rows of this KV head's queries to itself.
            queries.finish(unsafe { output.claim(rows, heads.queries(kv_head)) }, None)
        };

        let single_tokens = sequences.windows(2).all(|pair| pair[0] != pair[1]);
        let append = |task| {
            let (rows, kv_head) = chunk_and_head(task);
            // SAFETY: chunks have their own tokens. Other tasks read them only after this job has ended.
            unsafe { step.append(rows, kv_head) }
        };
        if !single_tokens {
            threads.run(kv_heads * count, &|task, _| append(task));
        }

        let chunks = || (0..count).map(|index| chunk_and_head(index).0);
        let longest = chunks().map(|rows| step.key_blocks(rows).len()).max().unwrap_or(0);
        let tallest = chunks().map(|rows| rows.len()).max().unwrap_or(0);
        let partials = kv_heads * count * longest;
        let few_tasks = threads.threads() > 1 && kv_heads * count < 4 * threads.threads();
        if few_tasks && longest > 1 && partials * tallest <= self.max_partials {
            let token_len = heads.group * (heads.size + 2);
            let mut saved = self.partials.fresh([partials, tallest * token_len])?;
            let saved = MatrixMut::<S::T>::of(&mut saved)?;
            threads.run(partials, &|partial, mut scratch| {
                let (rows, kv_head) = chunk_and_head(partial / longest);
                let key_blocks = step.key_blocks(rows.clone());
                let Some(key_block) = key_blocks.clone().nth(partial % longest) else { return };
                // SAFETY: only a row's last key block reads the page that it writes to, and a task has its own partial.
                let saved = unsafe {
                    if single_tokens && key_block + 1 == key_blocks.end {
                        step.append(rows.clone(), kv_head);
                    }
                    saved.claim(partial..partial + 1, 0..rows.len() * token_len).into_row(0)
                };
                step.attend(rows, kv_head, key_block..key_block + 1, &mut scratch).save(saved);
            });
            threads.run(kv_heads * count, &|task, mut scratch| {
                let (rows, kv_head) = chunk_and_head(task);
                let mut queries = step.attend(rows.clone(), kv_head, 0..0, &mut scratch);
                for key_block in 0..step.key_blocks(rows.clone()).len() {
                    queries.merge(&saved.view().row(task * longest + key_block)[..rows.len() * token_len]);
                }
                finish(queries, rows, kv_head);
            });
            return Ok(());
        }

        threads.run(kv_heads * count, &|task, mut scratch| {
            if single_tokens {
                append(task);
            }
            let (rows, kv_head) = chunk_and_head(task);
            finish(
                step.attend(rows.clone(), kv_head, step.key_blocks(rows.clone()), &mut scratch),
                rows,
                kv_head,
            );
        });
        Ok(())
    }
}

impl<'a, S: Simd, W: Element> Step<'a, S, W> {
    /// The row at which each chunk starts, and then the end.
    fn cut_into_chunks<'s>(&self, starts: &'s mut [i32]) -> &'s [i32] {
        let mut count = 0;
        for row in 0..self.qkv.rows() {
            let page_starts = (self.positions[row] as usize).is_multiple_of(PAGE);
            let joins = row > 0 && self.sequences[row] == self.sequences[row - 1] && !page_starts;
            if !joins || row - starts[count - 1] as usize == self.heads.task_tokens() {
                starts[count] = row as i32;
                count += 1;
            }
        }
        starts[count] = self.qkv.rows() as i32;
        &starts[..=count]
    }

    /// The indices of the key blocks that a chunk sees.
    fn key_blocks(&self, rows: Range<usize>) -> Range<usize> {
        let first = self.positions[rows.start] as usize;
        self.heads.visible(first).start / KEY_BLOCK..(first + rows.len()).div_ceil(KEY_BLOCK)
    }

    /// The row of the pool that has this page of a row's sequence.
    fn page(&self, row: usize, page: usize, kv_head: usize) -> usize {
        self.table.row(self.sequences[row] as usize)[page] as usize * self.heads.spec.kv_heads + kv_head
    }

    /// Stores a chunk's keys and values, as [`Page`] lays them out.
    ///
    /// # Safety
    /// Nothing else may use those tokens of the page meanwhile.
    unsafe fn append(&self, rows: Range<usize>, kv_head: usize) {
        let size = self.heads.size;
        let first = self.positions[rows.start] as usize;
        let page = self.page(rows.start, first / PAGE, kv_head);
        // SAFETY: the caller's promise; only this chunk's tokens are written below.
        let (keys, _) = unsafe { self.pool.claim(page..page + 1, 0..self.pool.cols()) }.raw();
        let mut rounded = [W::zeroed(); 64];
        for (token, row) in (first % PAGE..PAGE).zip(rows) {
            let key = &self.qkv.row(row)[self.heads.keys(kv_head)];
            let value = self.heads.values(kv_head);
            for columns in pieces(0..size, rounded.len()) {
                round(&key[columns.clone()], &mut rounded[..columns.len()]);
                for (column, &element) in columns.zip(&rounded) {
                    // SAFETY: within the page's `[head size, PAGE]` keys.
                    unsafe { *keys.add(column * PAGE + token) = element };
                }
            }
            // SAFETY: one row of the `[PAGE, head size]` values, which follow the keys.
            let to = unsafe { std::slice::from_raw_parts_mut(keys.add((PAGE + token) * size), size) };
            round(&self.qkv.row(row)[value], to);
        }
    }

    /// A chunk's queries, once they have attended to `key_blocks`.
    fn attend<'s: 'a>(
        &self,
        rows: Range<usize>,
        kv_head: usize,
        key_blocks: Range<usize>,
        scratch: &mut Scratch<'s>,
    ) -> QueryBlock<'a, S> {
        let heads = self.heads;
        let first = self.positions[rows.start] as usize;
        let mut queries = QueryBlock::new(
            self.s,
            heads,
            self.qkv.block(rows.clone(), heads.queries(kv_head)),
            first,
            scratch,
        );
        let pool = self.pool.view();
        let end = first + rows.len();
        let copies = scratch.take(KEY_BLOCK / PAGE * heads.page_len());
        let stored = |key: usize| pool.row(self.page(rows.start, key / PAGE, kv_head));
        for key_block in key_blocks {
            let keys = piece(key_block, KEY_BLOCK, end);
            // These prefetches warm the TLB for the next block: a layer's pool is too small for huge pages.
            for key in (keys.end..end.min(keys.end + KEY_BLOCK)).step_by(PAGE) {
                // Another task may be appending to that page, so it is reached by its address and not by a slice.
                let next = self.page(rows.start, key / PAGE, kv_head);
                let start = pool.row_block(next..next + 1).raw().0;
                for element in (0..pool.cols()).step_by(4096 / size_of::<W>()) {
                    prefetch_l2(start.wrapping_add(element));
                }
            }
            if const { S::IS_TUNED } && streamed::suits::<S>(rows.len() * heads.group, heads.size) {
                let page =
                    |index: usize| Page::new(heads, stored((keys.start + index * PAGE).min(keys.end - 1)));
                let pages: [_; KEY_BLOCK / PAGE] = std::array::from_fn(page);
                let after = self.page(rows.start, keys.end.min(end - 1) / PAGE, kv_head);
                let after = pool.row_block(after..after + 1).raw().0;
                let pages = &pages[..keys.len().div_ceil(PAGE)];
                queries.attend(keys, &Streamed { s: self.s, pages, after });
                continue;
            }
            for (key, copy) in keys.clone().step_by(PAGE).zip(copies.chunks_exact_mut(heads.page_len())) {
                math::widen(self.s, stored(key), copy);
            }
            queries.attend(keys, &Copied { s: self.s, heads, pages: copies });
        }
        queries
    }
}

/// Converts keys or values to the cache's dtype.
fn round<T: Element, W: Element>(from: &[T], to: &mut [W]) {
    if (T::DTYPE, W::DTYPE) == (DType::F32, DType::F16) {
        cast_slice_mut::<W, f16>(to).convert_from_f32_slice(cast_slice(from));
    } else {
        for (to, from) in to.iter_mut().zip(from) {
            *to = W::from_f64(from.into_f64());
        }
    }
}
