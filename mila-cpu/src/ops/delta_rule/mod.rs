//! The gated delta rule, in chunks. `mila_core::ops::DeltaRuleSpec`'s file has the equations, and their names.
//!
//! A task takes one head of one sequence through its tokens in order, on the GEMM's microkernel. `chunk.rs` is the
//! forward pass of a chunk, and `backward.rs` its backward pass.

mod backward;
mod chunk;

use std::ops::Range;

use anyhow::Result;
use bytemuck::Zeroable;
use chunk::{CHUNK, Chunk, Head, State};
use mila_core::backend::Workspace;
use mila_core::ops::{DeltaGrads, DeltaInputs, DeltaRuleOp, DeltaRuleSpec};
use mila_core::{Mode, Shape, Slot, StateView, Tensor};

use super::Widened;
use super::runs::{Sequences, StepRows};
use crate::engine::Engine;
use crate::matrix::{Matrix, MatrixMut, piece};
use crate::pool::Scratch;
use crate::simd::Simd;

pub struct DeltaRule<S: Simd> {
    engine: Engine<S>,
    spec: DeltaRuleSpec,
    a_log: Widened<S::T>,
    dt_bias: Widened<S::T>,
    /// `[tasks, chunks * a head's state]`: the states of a document's chunks, which `backward` computes again.
    history: Slot,
    /// `[batch, 2 * value heads]`: each sequence's share of the gradients of `a_log` and `dt_bias`.
    partials: Slot,
}

/// The inputs of one call.
#[derive(Clone, Copy)]
struct Operands<'a, S: Simd> {
    s: S,
    spec: DeltaRuleSpec,
    qkv: Matrix<'a, S::T>,
    /// `[rows, 2 * value heads]`: each head's `b`, and then each one's `a`.
    gates: Matrix<'a, S::T>,
    a_log: &'a [S::T],
    dt_bias: &'a [S::T],
}

impl<S: Simd> Operands<'_, S> {
    /// Takes a head through `rows`, the first of which is at `position` in its document, and writes their output.
    fn run(
        &self,
        head: usize,
        rows: Range<usize>,
        position: usize,
        state: &mut State<'_, S::T>,
        chunk: &mut Chunk<'_, S>,
        mut output: MatrixMut<'_, S::T>,
    ) {
        let head = Head::new(self, head);
        let mut done = 0;
        while done < rows.len() {
            let filled = (position + done) % CHUNK;
            let count = (CHUNK - filled).min(rows.len() - done);
            chunk.read(&head, rows.start + done..rows.start + done + count, filled, state);
            chunk.solve(&head, state, Some(output.row_block(done..done + count)));
            if filled + count == CHUNK {
                chunk.close(state);
            }
            done += count;
        }
    }
}

/// The tasks of a backward pass. Each has its own history, so there are no more of them than threads.
fn backward_tasks<S>(engine: &Engine<S>, spec: &DeltaRuleSpec, batch: usize) -> usize {
    engine.pool.threads().min(batch.saturating_mul(spec.key_heads))
}

impl<S: Simd> DeltaRule<S> {
    pub fn new(
        engine: Engine<S>,
        spec: &DeltaRuleSpec,
        input: Shape,
        workspace: &mut Workspace,
    ) -> Result<Self> {
        if workspace.has_storage() {
            let trains = workspace.mode() == Mode::Training;
            let backward = if trains { backward::scratch_bytes::<S>(spec) } else { 0 };
            engine
                .pool
                .reserve(Scratch::bytes::<S::T>(&[spec.head_state()]) + Chunk::<S>::bytes(spec) + backward)?;
        }
        let dtype = workspace.dtype();
        let history = [backward_tasks(&engine, spec, input[0]), input[1].div_ceil(CHUNK), spec.head_state()];
        let room = if workspace.has_storage() { spec.value_heads } else { 0 };
        Ok(Self {
            engine,
            spec: *spec,
            a_log: Widened::new(room),
            dt_bias: Widened::new(room),
            history: workspace.backward_scratch(dtype, history),
            partials: workspace.backward_scratch(dtype, [input[0], 2 * spec.value_heads]),
        })
    }

    fn operands<'a>(&'a mut self, inputs: DeltaInputs<'a>) -> Result<(&'a Engine<S>, Operands<'a, S>)> {
        let spec = self.spec;
        let qkv = Matrix::of(inputs.qkv)?;
        let projected = Matrix::sized(inputs.projected, qkv.rows(), spec.stride)?;
        let operands = Operands {
            s: self.engine.simd,
            spec,
            qkv,
            gates: projected.columns(spec.stride - 2 * spec.value_heads..spec.stride),
            a_log: self.a_log.of_shape(inputs.a_log, [spec.value_heads].into())?,
            dt_bias: self.dt_bias.of_shape(inputs.dt_bias, [spec.value_heads].into())?,
        };
        Ok((&self.engine, operands))
    }
}

impl<S: Simd> DeltaRuleOp for DeltaRule<S> {
    fn forward(
        &mut self,
        inputs: DeltaInputs<'_>,
        starts: Option<&Tensor>,
        output: &mut Tensor,
    ) -> Result<()> {
        let sequences = Sequences::of(inputs.qkv, starts)?;
        let (engine, operands) = self.operands(inputs)?;
        let spec = &operands.spec;
        let output = MatrixMut::sized(output, operands.qkv.rows(), spec.value_width())?;
        engine.pool.run(sequences.count * spec.value_heads, &|task, mut scratch| {
            let head = task % spec.value_heads;
            let state = scratch.take::<S::T>(spec.head_state());
            let mut chunk = Chunk::new(operands.s, spec, &mut scratch);
            for rows in sequences.documents(task / spec.value_heads) {
                state.fill(S::T::zeroed());
                // SAFETY: a task has this head of this sequence to itself.
                let output =
                    unsafe { output.claim(rows.clone(), piece(head, spec.value_size, spec.value_width())) };
                operands.run(head, rows, 0, &mut State::new(spec, state), &mut chunk, output);
            }
        });
        Ok(())
    }

    fn backward(
        &mut self,
        inputs: DeltaInputs<'_>,
        starts: Option<&Tensor>,
        output_grad: &Tensor,
        grads: DeltaGrads<'_>,
    ) -> Result<()> {
        let spec = self.spec;
        let heads = spec.value_heads;
        let rows = inputs.qkv.shape().rows();
        let sequences = Sequences::of(inputs.qkv, starts)?;
        let tasks = backward_tasks(&self.engine, &spec, sequences.count);
        let chunks = inputs.qkv.shape()[1].div_ceil(CHUNK);
        let mut history = self.history.fresh([tasks * chunks, spec.head_state()])?;
        let mut partials = self.partials.fresh([sequences.count, 2 * heads])?;
        let (engine, operands) = self.operands(inputs)?;
        let history = MatrixMut::of(&mut history)?;
        let partials = MatrixMut::<S::T>::of(&mut partials)?;
        let targets = backward::Targets {
            output_grad: Matrix::sized(output_grad, rows, spec.value_width())?,
            qkv: MatrixMut::sized(grads.qkv, rows, spec.qkv_width())?,
            gates: MatrixMut::sized(grads.projected, rows, spec.stride)?
                .split_columns(spec.stride - 2 * heads)
                .1,
        };
        engine.pool.run(tasks, &|task, mut scratch| {
            // SAFETY: each task has its own rows.
            let history = unsafe { history.claim(piece(task, chunks, history.rows()), 0..history.cols()) };
            let mut pass = backward::Pass::new(&operands, history, &mut scratch);
            // The value heads of one key head add to the same gradients, so one task takes them in turn.
            for unit in (task..sequences.count * spec.key_heads).step_by(tasks) {
                let sequence = unit / spec.key_heads;
                for head in piece(unit % spec.key_heads, spec.group(), heads) {
                    // SAFETY: no other task has this key head of this sequence.
                    let sums = unsafe { pass.run(head, sequences.documents(sequence), &targets) };
                    for (column, sum) in [head, heads + head].into_iter().zip(sums) {
                        // SAFETY: as above.
                        unsafe { partials.claim(sequence..sequence + 1, column..column + 1) }.row(0)[0] = sum;
                    }
                }
            }
        });
        for (half, grad) in [grads.a_log, grads.dt_bias].into_iter().enumerate() {
            if let Some(grad) = grad {
                let own = partials.view().columns(piece(half, heads, 2 * heads));
                engine.add_rows(own, MatrixMut::sized(grad, 1, heads)?.into_row(0));
            }
        }
        Ok(())
    }

    fn decode(&mut self, inputs: DeltaInputs<'_>, step: StateView<'_>, output: &mut Tensor) -> Result<()> {
        let (engine, operands) = self.operands(inputs)?;
        let spec = &operands.spec;
        let step_rows = StepRows::of(&step, operands.qkv.rows())?;
        let output = MatrixMut::sized(output, operands.qkv.rows(), spec.value_width())?;
        let heads = step.state.shape().rows() * spec.value_heads;
        let states = MatrixMut::<S::T>::sized(step.state, heads, spec.head_state())?;
        engine.pool.run(step_rows.runs() * spec.value_heads, &|task, mut scratch| {
            let head = task % spec.value_heads;
            let rows = step_rows.run(task / spec.value_heads);
            if rows.is_empty() {
                return;
            }
            let own = step_rows.sequences[rows.start] as usize * spec.value_heads + head;
            let position = step_rows.positions[rows.start] as usize;
            // SAFETY: a sequence is in a step once, so a task has this head of it to itself.
            let state = unsafe { states.claim(own..own + 1, 0..spec.head_state()) }.into_row(0);
            // SAFETY: as above.
            let output =
                unsafe { output.claim(rows.clone(), piece(head, spec.value_size, spec.value_width())) };
            let mut chunk = Chunk::new(operands.s, spec, &mut scratch);
            operands.run(head, rows, position, &mut State::new(spec, state), &mut chunk, output);
        });
        Ok(())
    }
}
