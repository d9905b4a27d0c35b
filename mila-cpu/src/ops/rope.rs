//! Rotary position embeddings (RoPE), applied in place.

use std::f64::consts::TAU;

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
    /// `[sequence, 2 * pairs]`: the cosines, then the sines, times the magnitude. Later positions are worked out as they come,
    /// to the same bits, so a long context costs no memory.
    table: Tensor,
}

/// The cosine and the sine, to f64's accuracy. It has no branch and no call, so a loop over it is vectorised.
#[inline(always)]
fn cos_sin(angle: f64) -> (f64, f64) {
    // Adding 1.5 * 2^52 rounds to a whole number.
    const ROUNDER: f64 = 6_755_399_441_055_744.0;
    let turns = angle * (1.0 / TAU);
    let quarter = (turns - ((turns + ROUNDER) - ROUNDER)) * (TAU / 4.0);
    // Taylor's series within an eighth of a turn, from the highest term; then the angle is doubled twice.
    let square = quarter * quarter;
    let mut cos = 1.0;
    let mut sin = 1.0;
    for n in [16.0, 14.0, 12.0, 10.0, 8.0, 6.0, 4.0, 2.0] {
        cos = 1.0 - square * (1.0 / (n * (n - 1.0))) * cos;
        sin = 1.0 - square * (1.0 / (n * (n + 1.0))) * sin;
    }
    let double = |(cos, sin): (f64, f64)| ((cos - sin) * (cos + sin), 2.0 * cos * sin);
    double(double((cos, sin * quarter)))
}

/// Entry `at` of a position's row of the table.
fn table_entry(spec: &RopeSpec, position: usize, at: usize) -> f64 {
    let pairs = spec.frequencies.len();
    let (cos, sin) = cos_sin(position as f64 * spec.frequencies[at % pairs]);
    spec.magnitude * if at < pairs { cos } else { sin }
}

impl<S: Simd> Rope<S> {
    pub fn new(engine: Engine<S>, spec: &RopeSpec, input: Shape, workspace: &mut Workspace) -> Result<Self> {
        let size = 2 * spec.frequencies.len();
        // Training and batches meet each position many times; one sequence would only pay for the table while loading.
        let kept = if workspace.mode() == Mode::Training || input[0] > 1 { input[1] } else { 0 };
        let table = workspace.table(S::T::DTYPE, [kept, size], |i| table_entry(spec, i / size, i % size))?;
        if workspace.has_storage() {
            engine.pool.reserve(Scratch::bytes::<S::T>(&[size]))?;
        }
        Ok(Self { engine, spec: spec.clone(), table })
    }

    /// Rotates forwards for a `direction` of 1, and back for -1.
    fn rotate(&self, qkv: &mut Tensor, positions: Positions<'_>, direction: f64) -> Result<()> {
        let s = self.engine.simd;
        let spec = &self.spec;
        let pairs = self.spec.frequencies.len();
        let positions = RowPositions::new(positions, qkv)?;
        let table = Matrix::<S::T>::of(&self.table)?;
        let qkv = MatrixMut::<S::T>::of(qkv)?;
        let grain = rows_per_task(spec.stride);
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
                        let (cos, sin) = computed.split_at_mut(pairs);
                        for ((cos, sin), frequency) in cos.iter_mut().zip(sin).zip(&spec.frequencies) {
                            let exact = cos_sin(position as f64 * frequency);
                            *cos = S::T::from_f64(spec.magnitude * exact.0);
                            *sin = S::T::from_f64(spec.magnitude * exact.1);
                        }
                        computed.split_at(pairs)
                    };
                    // SAFETY: each task has its own rows.
                    let heads =
                        unsafe { qkv.claim(row..row + 1, 0..spec.heads * spec.head_size) }.into_row(0);
                    for head in heads.chunks_exact_mut(spec.head_size) {
                        let (first, second) = head[..2 * pairs].split_at_mut(pairs);
                        for i in s.steps(pairs) {
                            let x = s.load(first, i);
                            let y = s.load(second, i);
                            let cos = s.load(cos, i);
                            let sin = s.load(sin, i) * s.constant(direction);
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

#[cfg(test)]
mod tests {
    #[test]
    fn angles_match_the_scalar_library() {
        for angle in (0..20_000).map(|step| f64::from(step).powi(2) * 0.003) {
            let (cos, sin) = super::cos_sin(angle);
            // An angle is itself only known to its last bit.
            assert!((cos - angle.cos()).hypot(sin - angle.sin()) < 2e-15 + 3e-16 * angle, "{angle}");
        }
    }
}
