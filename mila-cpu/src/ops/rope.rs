//! Rotary positions.

use anyhow::Result;
use mila_core::backend::Workspace;
use mila_core::ops::{Positions, RopeOp, RopeSpec};
use mila_core::{Element, Mode, Shape, Tensor};

use super::RowPositions;
use crate::engine::{Engine, rows_per_task};
use crate::matrix::{Matrix, MatrixMut, piece};
use crate::pool::Scratch;
use crate::simd::{Simd, Vector};

pub struct Rope<S> {
    engine: Engine<S>,
    spec: RopeSpec,
    /// `[sequence, 2 * pairs]`: the cosines, then the sines. Later positions are worked out as they come,
    /// to the same bits, so a long context costs no memory.
    table: Tensor,
}

/// Entry `at` of a position's row of the table.
fn turn(frequencies: &[f64], position: usize, at: usize) -> f64 {
    let angle = position as f64 * frequencies[at % frequencies.len()];
    if at < frequencies.len() { angle.cos() } else { angle.sin() }
}

impl<S: Simd> Rope<S> {
    pub fn new(engine: Engine<S>, spec: &RopeSpec, input: Shape, workspace: &mut Workspace) -> Result<Self> {
        let size = 2 * spec.frequencies.len();
        // Training and batches meet each position many times; one sequence would only pay for the table while loading.
        let kept = if workspace.mode() == Mode::Training || input[0] > 1 { input[1] } else { 0 };
        let table =
            workspace.table(S::T::DTYPE, [kept, size], |i| turn(&spec.frequencies, i / size, i % size))?;
        if workspace.has_storage() {
            engine.pool.reserve(Scratch::bytes::<S::T>(&[size]));
        }
        Ok(Self { engine, spec: spec.clone(), table })
    }

    /// Turns forwards for a `direction` of 1, and back for -1.
    fn rotate(&self, qkv: &mut Tensor, positions: Positions<'_>, direction: f64) -> Result<()> {
        let (s, spec, pairs) = (self.engine.simd, &self.spec, self.spec.frequencies.len());
        let (positions, table) = (RowPositions::new(positions, qkv)?, Matrix::<S::T>::of(&self.table)?);
        let (qkv, grain) = (MatrixMut::<S::T>::of(qkv)?, rows_per_task(spec.stride));
        self.engine.tasks(
            qkv.rows().div_ceil(grain),
            #[inline(always)]
            |task, mut scratch| {
                let computed = scratch.take::<S::T>(2 * pairs);
                for row in piece(task, grain, qkv.rows()) {
                    let position = positions.of(row);
                    let (cos, sin) = if position < table.rows() {
                        table.row(position).split_at(pairs)
                    } else {
                        for (at, value) in computed.iter_mut().enumerate() {
                            *value = S::T::from_f64(turn(&spec.frequencies, position, at));
                        }
                        computed.split_at(pairs)
                    };
                    // SAFETY: each task has its own rows.
                    let heads = unsafe { qkv.claim(row..row + 1, 0..spec.heads * 2 * pairs) }.into_row(0);
                    for head in heads.chunks_exact_mut(2 * pairs) {
                        let (first, second) = head.split_at_mut(pairs);
                        for i in s.steps(pairs) {
                            let (x, y) = (s.load(first, i), s.load(second, i));
                            let (cos, sin) = (s.load(cos, i), s.load(sin, i) * s.constant(direction));
                            s.store(first, i, x * cos - y * sin);
                            s.store(second, i, y.mul_add(cos, x * sin));
                        }
                    }
                }
            },
        );
        Ok(())
    }
}

impl<S: Simd> RopeOp for Rope<S> {
    fn forward(&mut self, qkv: &mut Tensor, positions: Positions<'_>) -> Result<()> {
        self.rotate(qkv, positions, 1.0)
    }

    fn backward(&mut self, qkv_grad: &mut Tensor) -> Result<()> {
        self.rotate(qkv_grad, Positions::From(0), -1.0)
    }
}
