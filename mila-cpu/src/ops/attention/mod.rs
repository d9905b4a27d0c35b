//! Causal attention in blocks. Training and decoding share one loop, over pages of keys and values.

mod backward;
mod decode;
mod queries;
mod thin;

use std::ops::Range;

use anyhow::Result;
use mila_core::backend::{CacheView, PAGE, Workspace};
use mila_core::ops::{AttentionOp, AttentionSpec};
use mila_core::{DType, Element, Mode, Shape, Slot, Tensor, bf16, f16};
use queries::{Page, Queries, SPAN};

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
    /// The query heads that share a key head.
    group: usize,
    size: usize,
}

impl Heads {
    /// The keys that the token at `position` sees.
    #[inline(always)]
    fn visible(&self, position: usize) -> Range<usize> {
        self.spec.window.map_or(0, |window| (position + 1).saturating_sub(window))..position + 1
    }

    fn task_tokens(&self) -> usize {
        (TASK_ROWS / self.group).max(1)
    }

    /// The columns of a key head's queries, in `qkv` and in the output.
    fn queries(&self, kv_head: usize) -> Range<usize> {
        kv_head * self.group * self.size..(kv_head + 1) * self.group * self.size
    }

    fn keys(&self, kv_head: usize) -> Range<usize> {
        let start = self.spec.query_width() + kv_head * self.size;
        start..start + self.size
    }

    fn values(&self, kv_head: usize) -> Range<usize> {
        self.keys(self.spec.kv_heads + kv_head)
    }

    /// The elements of one key head's page.
    fn page_len(&self) -> usize {
        2 * PAGE * self.size
    }
}

/// Where each token's document starts, in one sequence. It is empty if the sequence is one document.
#[derive(Clone, Copy, Default)]
struct Documents<'a>(&'a [i32]);

impl<'a> Documents<'a> {
    fn of(starts: Option<&'a Tensor>, rows: usize) -> Result<Self> {
        starts.map_or(Ok(Self::default()), |starts| Ok(Self(Matrix::sized(starts, 1, rows)?.row(0))))
    }

    fn sequence(self, rows: Range<usize>) -> Self {
        Self(self.0.get(rows).unwrap_or_default())
    }

    /// The part of `keys` that is in the document of the last.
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
    /// `[rows, heads]`
    log_sums: Slot,
    /// `[rows, heads]`: each head's output times its gradient.
    deltas: Slot,
    /// `[rows + 1]`: where each piece of a decoding step starts.
    starts: Slot,
    /// `[most parts, group * (head size + 2)]`: the spans of a step that is cut up to keep the threads busy.
    parts: Slot,
    most_parts: usize,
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
            let pages = Scratch::bytes::<S::T>(&[SPAN / PAGE * heads.page_len()]);
            engine.pool.reserve(
                (Queries::<S>::scratch_bytes(&heads) + pages).max(backward::scratch_bytes::<S>(&heads)),
            )?;
        }
        let most_parts = if workspace.mode() == Mode::Training { 0 } else { decode::MOST_PARTS };
        let per_head = [input.rows(), spec.heads];
        Ok(Self {
            engine,
            heads,
            log_sums: workspace.saved(S::T::DTYPE, per_head),
            deltas: workspace.backward_scratch(S::T::DTYPE, per_head),
            starts: workspace.scratch(DType::I32, [input.rows().saturating_add(1)]),
            parts: workspace.scratch(S::T::DTYPE, [most_parts, heads.group, heads.size + 2]),
            most_parts,
        })
    }
}

impl<S: Simd> AttentionOp for Attention<S> {
    fn forward(&mut self, qkv: &Tensor, starts: Option<&Tensor>, output: &mut Tensor) -> Result<()> {
        let s = self.engine.simd;
        let heads = &self.heads;
        let batch = qkv.shape()[0];
        let sequence = qkv.shape()[1];
        let mut log_sums = self.log_sums.fresh([batch * sequence, heads.spec.heads])?;
        let qkv = Matrix::of(qkv)?;
        let log_sums = MatrixMut::of(&mut log_sums)?;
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
            let mut queries = Queries::new(
                s,
                heads,
                qkv.block(tokens.clone(), heads.queries(kv_head)),
                tokens.start,
                &mut scratch,
            );
            queries.documents = documents.sequence(first..first + sequence);
            let pages = scratch.take(SPAN / PAGE * heads.page_len());
            for span in queries.spans() {
                for (keys, page) in pieces(span.clone(), PAGE).zip(pages.chunks_exact_mut(heads.page_len())) {
                    Page::write(s, heads, page, 0, qkv.row_block(keys), kv_head);
                }
                let page = |page| Page::new(heads, &pages[page % (SPAN / PAGE) * heads.page_len()..]);
                queries.attend(span, &page, pages.as_ptr());
            }
            let own_heads = kv_head * heads.group..(kv_head + 1) * heads.group;
            // SAFETY: a task has these tokens of this key head's queries to itself.
            let targets = unsafe {
                (output.claim(rows.clone(), heads.queries(kv_head)), log_sums.claim(rows, own_heads))
            };
            queries.finish(targets.0, Some(targets.1));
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
