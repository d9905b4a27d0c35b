//! Attention over the cache, for a ragged batch.

use anyhow::Result;
use mila_core::Tensor;
use mila_core::backend::{CacheView, PAGE};

use super::Attention;
use super::queries::{Page, Queries};
use crate::matrix::{Matrix, MatrixMut};
use crate::ops::step_rows;
use crate::simd::Simd;

impl<S: Simd> Attention<S> {
    pub(super) fn run_decode(&self, qkv: &Tensor, cache: CacheView<'_>, output: &mut Tensor) -> Result<()> {
        let (s, heads, qkv) = (self.engine.simd, &self.heads, Matrix::<S::T>::of(qkv)?);
        let (rows, kv_heads) = (qkv.rows(), heads.spec.kv_heads);
        let (positions, sequences) = (step_rows(cache.positions, rows)?, step_rows(cache.sequences, rows)?);
        let (table, output) =
            (Matrix::<i32>::of(cache.table)?, MatrixMut::sized(output, rows, heads.spec.query_width())?);
        // `[pages * key heads, page]`
        let pages = cache.pool.shape().rows() * kv_heads;
        let mut pool = MatrixMut::<S::T>::sized(cache.pool, pages, heads.page_len())?;
        let page_of = |row: usize, page: usize, kv_head: usize| {
            table.row(sequences[row] as usize)[page] as usize * kv_heads + kv_head
        };

        // Pieces: rows of one sequence that fall in one page.
        let mut starts = self.starts.fresh([rows + 1])?;
        let (starts, mut count) = (starts.as_mut_slice::<i32>()?, 0);
        for row in 0..rows {
            let page_starts = (positions[row] as usize).is_multiple_of(PAGE);
            let joins = row > 0 && sequences[row] == sequences[row - 1] && !page_starts;
            if !joins || row - starts[count - 1] as usize == heads.task_tokens() {
                starts[count] = row as i32;
                count += 1;
            }
        }
        starts[count] = rows as i32;
        let piece = |index: usize| starts[index] as usize..starts[index + 1] as usize;

        for rows in (0..count).map(piece) {
            let first = positions[rows.start] as usize;
            for kv_head in 0..kv_heads {
                let page = pool.row(page_of(rows.start, first / PAGE, kv_head));
                Page::write(s, heads, page, first % PAGE, qkv.band(rows.clone()), kv_head);
            }
        }

        let pool = pool.view();
        self.engine.pool.run(kv_heads * count, &|task, mut scratch| {
            let (kv_head, rows) = (task / count, piece(count - 1 - task % count));
            let (tokens, first) =
                (qkv.block(rows.clone(), heads.queries(kv_head)), positions[rows.start] as usize);
            let mut queries = Queries::new(s, heads, tokens, first, &mut scratch);
            for span in queries.spans() {
                queries.attend(span, &|page| Page::new(heads, pool.row(page_of(rows.start, page, kv_head))));
            }
            // SAFETY: a task has these rows of this key head's queries to itself.
            queries.finish(unsafe { output.claim(rows, heads.queries(kv_head)) }, None);
        });
        Ok(())
    }
}
