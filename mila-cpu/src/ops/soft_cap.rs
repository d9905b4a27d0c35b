//! Logit soft-capping, `cap * tanh(z / cap)`: within the fused loss, and as an operation of its own.

use anyhow::Result;
use mila_core::backend::Workspace;
use mila_core::ops::{Math, SoftCapOp, SoftCapSpec};
use mila_core::{Element, Shape, Slot, Tensor, Weights};
use num_traits::Float;

use crate::engine::{Engine, Runs};
use crate::gemm::{Gemm, Stack};
use crate::matrix::{Matrix, MatrixMut, pieces};
use crate::simd::{Simd, Vector, math};

/// The rows whose logits `backward` holds at once.
const CHUNK: usize = 64;

/// Caps raw logits in place.
#[inline(always)]
pub fn apply<S: Simd>(s: S, logits: &mut [S::T], cap: f64) {
    for i in s.steps(logits.len()) {
        s.store(logits, i, math::tanh(s, s.load(logits, i) * s.constant(cap.recip())) * s.constant(cap));
    }
}

/// The cap's derivative, from its output `capped`.
#[inline(always)]
pub fn slope<S: Simd>(s: S, capped: S::V, cap: f64) -> S::V {
    let tanh = capped * s.constant(cap.recip());
    s.constant(1.0) - tanh * tanh
}

/// Gives the loss of one row of raw logits, and turns the row into the gradient of `scale` times that loss.
#[inline(always)]
pub fn cross_entropy<S: Simd>(s: S, row: &mut [S::T], target: usize, scale: S::T, cap: f64) -> f64 {
    apply(s, row, cap);
    let wanted = row[target].into_f64();
    let shift = math::largest(s, row);
    let mut sum = s.zero();
    for i in s.steps(row.len()) {
        let capped = s.load_or(row, i, S::T::neg_infinity());
        let power = math::exp(s, capped - s.splat(shift));
        s.store(row, i, power * slope(s, capped, cap));
        sum = sum + power;
    }
    math::scale(s, row, scale / sum.sum());
    row[target] += scale * S::T::from_f64((wanted / cap).powi(2) - 1.0);
    shift.into_f64() + sum.sum().into_f64().ln() - wanted
}

pub struct SoftCap<S> {
    engine: Engine<S>,
    spec: SoftCapSpec,
    /// `[CHUNK, vocab]`: the raw logits, and then their gradient.
    logits: Slot,
}

impl<S: Simd> SoftCap<S> {
    pub fn new(
        engine: Engine<S>,
        spec: &SoftCapSpec,
        input: Shape,
        workspace: &mut Workspace,
    ) -> Result<Self> {
        let logits = workspace.backward_scratch(S::T::DTYPE, [CHUNK.min(input.rows()), spec.vocab]);
        Ok(Self { engine, spec: *spec, logits })
    }
}

impl<S: Simd> SoftCapOp for SoftCap<S> {
    fn forward(&mut self, logits: &mut Tensor) -> Result<()> {
        self.engine.split(
            &mut Runs::new(logits.as_mut_slice()?),
            #[inline(always)]
            |(_, run)| apply(self.engine.simd, run, self.spec.cap),
        );
        Ok(())
    }

    fn backward(
        &mut self,
        input: &Tensor,
        weight: &Weights,
        logits_grad: &Tensor,
        mut weight_grad: Option<&mut Tensor>,
        input_grad: &mut Tensor,
    ) -> Result<()> {
        let engine = &self.engine;
        let SoftCapSpec { width, vocab, cap, unpacks } = self.spec;
        let s = engine.simd;
        let rows = input.shape().rows();
        let weight = Stack::new::<S>(weight, 1, vocab, width)?;
        let math = Math { unpacks, ..Math::default() };
        let input = Matrix::sized(input, rows, width)?;
        let incoming = Matrix::sized(logits_grad, rows, vocab)?;
        let mut input_grad = MatrixMut::sized(input_grad, rows, width)?;
        for chunk in pieces(0..rows, CHUNK) {
            let mut logits = self.logits.fresh([chunk.len(), vocab])?;
            let mut logits = MatrixMut::of(&mut logits)?;
            let input = input.row_block(chunk.clone());
            engine.gemm(weight.forward(0, input, math), logits.reborrow(), None);
            engine.rows(
                logits.reborrow(),
                #[inline(always)]
                |within, row| {
                    apply(s, row, cap);
                    let incoming = incoming.row(chunk.start + within);
                    for i in s.steps(vocab) {
                        s.store(row, i, s.load(incoming, i) * slope(s, s.load(row, i), cap));
                    }
                },
            );
            let gemm = weight.backward(0, logits.view(), math);
            engine.gemm(gemm, input_grad.row_block(chunk.clone()), None);
            if let Some(weight_grad) = &mut weight_grad {
                let gemm = Gemm::dense(logits.view().transposed(), input, true);
                engine.gemm(gemm, MatrixMut::sized(weight_grad, vocab, width)?, None);
            }
        }
        Ok(())
    }
}
