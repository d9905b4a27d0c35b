//! The gradient norm, then clipping, the update and clearing in one pass.

use anyhow::{Result, bail};
use mila_core::backend::Workspace;
use mila_core::ops::{OptimizerOp, OptimizerSpec, Rule, Step, Trainable, Trainables};
use mila_core::{DType, Element, Shape, Slot, Tensor};

use super::muon::Muon;
use crate::engine::{Engine, GRAIN, RowBlocks, Runs};
use crate::matrix::{MatrixMut, piece};
use crate::simd::{Simd, Vector, math};

pub struct Optimizer<S> {
    engine: Engine<S>,
    spec: OptimizerSpec,
    /// `[chunks]`: the sum of squares of each chunk of one gradient.
    partials: Slot,
    muon: Option<Muon<S>>,
}

/// Flushes tiny moments to zero. That of an unused row decays for ever, and as a subnormal would slow every step.
#[inline(always)]
pub fn flushed<S: Simd>(s: S, moment: S::V) -> S::V {
    moment.abs().if_below(s.constant(1e-35), s.zero(), moment)
}

pub fn runs<T: Element>(tensor: &mut Tensor, len: usize) -> Result<Runs<'_, T>> {
    Ok(Runs::new(MatrixMut::sized(tensor, 1, len)?.into_row(0)))
}

impl<S: Simd> Optimizer<S> {
    pub fn new(engine: Engine<S>, spec: &OptimizerSpec, _: Shape, workspace: &mut Workspace) -> Result<Self> {
        let runs = spec.sizes.iter().max().map_or(0, |size| size.div_ceil(GRAIN));
        let muon = spec.muon.as_ref().map(|rule| Muon::new(engine.clone(), rule, workspace));
        Ok(Self { engine, spec: spec.clone(), partials: workspace.scratch(DType::F64, [runs]), muon })
    }

    fn sum_of_squares(&self, grad: &[S::T]) -> Result<f64> {
        let s = self.engine.simd;
        let mut partials = self.partials.fresh([grad.len().div_ceil(GRAIN), 1])?;
        self.engine.split(
            &mut RowBlocks(MatrixMut::<f64>::of(&mut partials)?, 1),
            #[inline(always)]
            |(task, partial)| {
                let run = &grad[piece(task.start, GRAIN, grad.len())];
                partial.into_row(0)[0] = math::dot(s, run, run).into_f64();
            },
        );
        Ok(partials.as_slice::<f64>()?.iter().sum())
    }

    fn adamw(
        &self,
        tensor: Trainable<'_>,
        betas: [f64; 2],
        epsilon: f64,
        step: Step,
        clip: f64,
    ) -> Result<()> {
        let s = self.engine.simd;
        let len = tensor.value.shape().elements();
        let Trainable { value, grad, moments, lr, weight_decay } = tensor;
        let [first, second] = moments else { bail!("AdamW needs two moments") };
        let first_bias = 1.0 - betas[0].powf(step.number as f64);
        let second_bias = 1.0 - betas[1].powf(step.number as f64);
        self.engine.split(
            &mut ((runs(value, len)?, runs(grad, len)?), (runs(first, len)?, runs(second, len)?)),
            #[inline(always)]
            |(((_, value), (_, grad)), ((_, first), (_, second)))| {
                let rate = s.constant(-lr / first_bias);
                let unbias = s.constant(second_bias.sqrt().recip());
                let keep = s.constant(1.0 - lr * weight_decay);
                let epsilon = s.constant(epsilon);
                let clip = s.constant(clip);
                let beta1 = s.constant(betas[0]);
                let rest1 = s.constant(1.0 - betas[0]);
                let beta2 = s.constant(betas[1]);
                let rest2 = s.constant(1.0 - betas[1]);
                for i in s.steps(value.len()) {
                    let g = s.load(grad, i) * clip;
                    let m = flushed(s, s.load(first, i).mul_add(beta1, g * rest1));
                    let v = flushed(s, s.load(second, i).mul_add(beta2, g * g * rest2));
                    let update = m / v.sqrt().mul_add(unbias, epsilon);
                    s.store(value, i, update.mul_add(rate, s.load(value, i) * keep));
                    s.store(first, i, m);
                    s.store(second, i, v);
                    s.store(grad, i, s.zero());
                }
            },
        );
        Ok(())
    }

    fn sgd(&self, tensor: Trainable<'_>, momentum: f64, clip: f64) -> Result<()> {
        let s = self.engine.simd;
        let len = tensor.value.shape().elements();
        let Trainable { value, grad, moments, lr, weight_decay } = tensor;
        let velocity = match moments.first_mut() {
            Some(velocity) => runs(velocity, len)?,
            None => Runs::new(&mut []),
        };
        self.engine.split(
            &mut ((runs(value, len)?, runs(grad, len)?), velocity),
            #[inline(always)]
            |(((_, value), (_, grad)), (_, velocity))| {
                for i in s.steps(value.len()) {
                    let mut g = s
                        .load(value, i)
                        .mul_add(s.constant(weight_decay), s.load(grad, i) * s.constant(clip));
                    if !velocity.is_empty() {
                        g = flushed(s, s.load(velocity, i).mul_add(s.constant(momentum), g));
                        s.store(velocity, i, g);
                    }
                    s.store(value, i, g.mul_add(s.constant(-lr), s.load(value, i)));
                    s.store(grad, i, s.zero());
                }
            },
        );
        Ok(())
    }
}

impl<S: Simd> OptimizerOp for Optimizer<S> {
    fn step(&mut self, tensors: &mut dyn Trainables, step: Step, norm: &mut Tensor) -> Result<()> {
        let mut squares = 0.0;
        for index in 0..self.spec.sizes.len() {
            squares += self.sum_of_squares(tensors.get(index)?.grad.as_slice()?)?;
        }
        let grad_norm = squares.sqrt();
        norm.write(&[grad_norm])?;
        if !grad_norm.is_finite() {
            return Ok(());
        }
        // The 1e-6 is PyTorch's, so that clipped runs can be compared.
        let clip = if step.clip > 0.0 { (step.clip / (grad_norm + 1e-6)).min(1.0) } else { 1.0 };
        // Backwards, as the gradients that were read last are still in the cache.
        for index in (0..self.spec.sizes.len()).rev() {
            if let Some((muon, matrices)) = self.muon.as_ref().zip(self.spec.matrices(index)) {
                muon.update(tensors.get(index)?, matrices, clip)?;
                continue;
            }
            match self.spec.rule {
                Rule::AdamW { betas, epsilon } => {
                    self.adamw(tensors.get(index)?, betas, epsilon, step, clip)?
                }
                Rule::Sgd { momentum } => self.sgd(tensors.get(index)?, momentum, clip)?,
            }
        }
        Ok(())
    }
}
