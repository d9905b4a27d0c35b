//! Causal flash attention (Dao et al., 2022, arXiv:2205.14135), with GQA, sliding windows and document boundaries.
//! The whole score matrix is never held. The forward loop nest is:
//!
//! ```text
//! for each sequence, KV head and block of queries: a task            mod.rs, decode.rs
//!   for each block of keys that those queries see                    online_softmax.rs
//!     for each few query rows
//!       S = Q K^T, a page of keys at a time
//!       P = exp(scale (S - the row's maximum)), masked
//!       merge P V into the row's running maximum, sum and output     (the online softmax)
//!   divide each output by its sum, and save its log-sum-exp
//! ```
//!
//! With GQA, the query heads that share a KV head are rows of the same block, so they read its keys and values once.
//!
//! Keys and values are read in pages of `PAGE` tokens. Training copies them from `qkv` into such pages in its
//! scratch (`pages.rs`), and `decode.rs` copies them from the paged KV cache, so both run the same loop. A few rows
//! read the cache in place (`streamed.rs`). `backward.rs` recomputes P from the saved log-sum-exps.

mod backward;
mod decode;
mod online_softmax;
mod pages;
mod streamed;

use std::ops::Range;

use anyhow::Result;
use mila_core::backend::{CacheView, PAGE, Workspace};
use mila_core::ops::{AttentionOp, AttentionSpec};
use mila_core::{DType, Element, Mode, Shape, Slot, Tensor, bf16, f16};
use online_softmax::{KEY_BLOCK, QueryBlock};
use pages::{Copied, Page};

use crate::engine::Engine;
use crate::matrix::{Matrix, MatrixMut, piece, pieces};
use crate::pool::Scratch;
use crate::simd::Simd;

/// The query rows, tokens times the heads of a group, that a task keeps in its scratch.
const TASK_ROWS: usize = 384;

/// The spec, with what the kernels derive from it.
#[derive(Clone, Copy)]
struct Heads {
    spec: AttentionSpec,
    /// The query heads that share a KV head (GQA).
    group: usize,
    /// The head size.
    size: usize,
}

impl Heads {
    /// The keys that the token at `position` sees.
    #[inline(always)]
    fn visible(&self, position: usize) -> Range<usize> {
        self.spec.window.map_or(0, |window| (position + 1).saturating_sub(window))..position + 1
    }

    /// The tokens in a task's block of queries.
    fn task_tokens(&self) -> usize {
        (TASK_ROWS / self.group).max(1)
    }

    /// The columns of a KV head's queries, in `qkv` and in the output.
    fn queries(&self, kv_head: usize) -> Range<usize> {
        kv_head * self.group * self.size..(kv_head + 1) * self.group * self.size
    }

    /// The columns of a KV head's keys in `qkv`.
    fn keys(&self, kv_head: usize) -> Range<usize> {
        let start = self.spec.query_width() + kv_head * self.size;
        start..start + self.size
    }

    /// The columns of a KV head's values in `qkv`.
    fn values(&self, kv_head: usize) -> Range<usize> {
        self.keys(self.spec.kv_heads + kv_head)
    }

    /// The elements of one KV head's page: its keys, and then its values.
    fn page_len(&self) -> usize {
        2 * PAGE * self.size
    }
}

/// The document boundaries of packed sequences: for each token, the position at which its document starts. It is
/// empty if each sequence is one document.
#[derive(Clone, Copy, Default)]
struct Documents<'a>(&'a [i32]);

impl<'a> Documents<'a> {
    fn of(starts: Option<&'a Tensor>, rows: usize) -> Result<Self> {
        match starts {
            Some(starts) => Ok(Self(Matrix::sized(starts, 1, rows)?.row(0))),
            None => Ok(Self::default()),
        }
    }

    fn sequence(self, rows: Range<usize>) -> Self {
        Self(self.0.get(rows).unwrap_or_default())
    }

    /// The part of `keys` that is in the same document as the last key, which is the query's own.
    #[inline(always)]
    fn narrow(self, keys: Range<usize>) -> Range<usize> {
        let last = keys.end - 1;
        self.0.get(last).map_or(keys.start, |&start| (start as usize).clamp(keys.start, last))..keys.end
    }

    /// The end of the document that holds `position`.
    fn end(self, position: usize) -> usize {
        if self.0.is_empty() {
            usize::MAX
        } else {
            self.0.partition_point(|&start| start as usize <= position)
        }
    }
}

pub struct Attention<S> {
    engine: Engine<S>,
    heads: Heads,
    /// `[rows, heads]`: the log-sum-exp of each row's scores, saved for the backward pass.
    log_sum_exps: Slot,
    /// `[rows, heads]`: the dot product of each head's output with its gradient.
    deltas: Slot,
    /// `[rows + 1]`: the row at which each chunk of a decoding step starts.
    chunk_starts: Slot,
    /// `[max_partials, group, head size + 2]`: each key block's own softmax, when decoding splits the keys among
    /// threads.
    partials: Slot,
    max_partials: usize,
}

impl<S: Simd> Attention<S> {
    pub fn new(
        engine: Engine<S>,
        spec: &AttentionSpec,
        input: Shape,
        workspace: &mut Workspace,
    ) -> Result<Self> {
        let heads = Heads { spec: *spec, group: spec.heads / spec.kv_heads, size: spec.head_size };
        if workspace.has_storage() {
            let pages = Scratch::bytes::<S::T>(&[KEY_BLOCK / PAGE * heads.page_len()]);
            engine.pool.reserve(
                (QueryBlock::<S>::scratch_bytes(&heads) + pages).max(backward::scratch_bytes::<S>(&heads)),
            )?;
        }
        let max_partials = if workspace.mode() == Mode::Training { 0 } else { decode::MAX_PARTIALS };
        let per_head = [input.rows(), spec.heads];
        Ok(Self {
            engine,
            heads,
            log_sum_exps: workspace.saved(S::T::DTYPE, per_head),
            deltas: workspace.backward_scratch(S::T::DTYPE, per_head),
            chunk_starts: workspace.scratch(DType::I32, [input.rows().saturating_add(1)]),
            partials: workspace.scratch(S::T::DTYPE, [max_partials, heads.group, heads.size + 2]),
            max_partials,
        })
    }
}

impl<S: Simd> AttentionOp for Attention<S> {
    fn forward(&mut self, qkv: &Tensor, starts: Option<&Tensor>, output: &mut Tensor) -> Result<()> {
        let s = self.engine.simd;
        let heads = &self.heads;
        let batch = qkv.shape()[0];
        let sequence = qkv.shape()[1];
        let mut log_sum_exps = self.log_sum_exps.fresh([batch * sequence, heads.spec.heads])?;
        let qkv = Matrix::of(qkv)?;
        let log_sum_exps = MatrixMut::of(&mut log_sum_exps)?;
        let output = MatrixMut::sized(output, qkv.rows(), heads.spec.query_width())?;
        let documents = Documents::of(starts, qkv.rows())?;
        let blocks = sequence.div_ceil(heads.task_tokens());
        let kv_heads = heads.spec.kv_heads;
        self.engine.pool.run(batch * kv_heads * blocks, &|task, mut scratch| {
            let first = task / blocks / kv_heads * sequence;
            let kv_head = task / blocks % kv_heads;
            // Later blocks see more keys, so they go first and the short ones fill the gaps.
            let tokens = piece(blocks - 1 - task % blocks, heads.task_tokens(), sequence);
            let rows = first + tokens.start..first + tokens.end;
            let qkv = qkv.row_block(first..first + sequence);
            let mut queries = QueryBlock::new(
                s,
                heads,
                qkv.block(tokens.clone(), heads.queries(kv_head)),
                tokens.start,
                &mut scratch,
            );
            queries.documents = documents.sequence(first..first + sequence);
            let pages = scratch.take(KEY_BLOCK / PAGE * heads.page_len());
            for key_block in queries.key_blocks() {
                for (keys, page) in
                    pieces(key_block.clone(), PAGE).zip(pages.chunks_exact_mut(heads.page_len()))
                {
                    Page::write(s, heads, page, qkv.row_block(keys), kv_head);
                }
                queries.attend(key_block, &Copied { s, heads, pages });
            }
            let own_heads = kv_head * heads.group..(kv_head + 1) * heads.group;
            // SAFETY: a task has these tokens of this KV head's queries to itself.
            let output = unsafe { output.claim(rows.clone(), heads.queries(kv_head)) };
            // SAFETY: as above.
            let log_sum_exps = unsafe { log_sum_exps.claim(rows, own_heads) };
            queries.finish(output, Some(log_sum_exps));
        });
        Ok(())
    }

    fn backward(
        &mut self,
        qkv: &Tensor,
        starts: Option<&Tensor>,
        output: &Tensor,
        output_grad: &Tensor,
        qkv_grad: &mut Tensor,
    ) -> Result<()> {
        self.run_backward(qkv, Documents::of(starts, qkv.shape().rows())?, output, output_grad, qkv_grad)
    }

    fn decode(&mut self, qkv: &Tensor, cache: CacheView<'_>, output: &mut Tensor) -> Result<()> {
        match cache.pool.dtype() {
            DType::F16 => self.run_decode::<f16>(qkv, cache, output),
            DType::BF16 => self.run_decode::<bf16>(qkv, cache, output),
            _ => self.run_decode::<S::T>(qkv, cache, output),
        }
    }
}
