//! The MoE router: each token's top-k experts, and the auxiliary load-balancing loss and z-loss.

use anyhow::{Result, ensure};
use mila_core::backend::Workspace;
use mila_core::ops::{AuxLoss, RouterOp, RouterSpec, Routing};
use mila_core::{DType, Element, Shape, Slot, Tensor};
use num_traits::{Float, One, Zero};

use crate::engine::{Engine, RowBlocks};
use crate::matrix::{Matrix, MatrixMut};
use crate::simd::{Simd, math};

/// The tokens of a task.
const TASK_ROWS: usize = 128;

pub struct Router<S> {
    engine: Engine<S>,
    spec: RouterSpec,
    /// `[rows, experts]`
    probabilities: Slot,
    /// `[batch, 2 * experts + 1]`: each expert's count of choices, each one's summed probability, and the summed
    /// z-loss.
    sums: Slot,
}

/// The sequences of a batch, each with the rows that are not padding.
struct Sequences<'a> {
    count: usize,
    length: usize,
    lengths: Option<&'a [i32]>,
}

impl<'a> Sequences<'a> {
    fn new(logits: &Tensor, aux: &AuxLoss<'a>) -> Result<Self> {
        let count = logits.shape()[0];
        let length = logits.shape()[1];
        let lengths =
            aux.lengths.map(|lengths| Matrix::sized(lengths, 1, count).map(|row| row.row(0))).transpose()?;
        Ok(Self { count, length, lengths })
    }

    #[inline(always)]
    fn rows(&self, sequence: usize) -> std::ops::Range<usize> {
        let real =
            self.lengths.map_or(self.length, |lengths| (lengths[sequence].max(0) as usize).min(self.length));
        sequence * self.length..sequence * self.length + real
    }
}

impl<S: Simd> Router<S> {
    pub fn new(
        engine: Engine<S>,
        spec: &RouterSpec,
        input: Shape,
        workspace: &mut Workspace,
    ) -> Result<Self> {
        let probabilities = workspace.scratch(S::T::DTYPE, input);
        let sums = workspace.scratch(DType::F64, [input[0], 2 * spec.experts + 1]);
        Ok(Self { engine, spec: *spec, probabilities, sums })
    }

    fn choices<'a>(&self, choices: &'a Tensor, rows: usize) -> Result<Matrix<'a, i32>> {
        let valid = choices.as_slice::<i32>()?.iter().all(|&expert| (expert as usize) < self.spec.experts);
        ensure!(valid, "the saved choices are not this router's; call `forward` first");
        Matrix::sized(choices, rows, self.spec.top_k)
    }
}

impl<S: Simd> RouterOp for Router<S> {
    fn forward(&mut self, logits: &Tensor, routing: Routing<&mut Tensor>) -> Result<()> {
        let s = self.engine.simd;
        let spec = self.spec;
        let mut probabilities = self.probabilities.fresh(logits.shape())?;
        let logits = Matrix::<S::T>::of(logits)?;
        let choices =
            RowBlocks(MatrixMut::<i32>::sized(routing.choices, logits.rows(), spec.top_k)?, TASK_ROWS);
        let gates = RowBlocks(MatrixMut::<S::T>::sized(routing.gates, logits.rows(), spec.top_k)?, TASK_ROWS);
        self.engine.split(
            &mut (RowBlocks(MatrixMut::of(&mut probabilities)?, TASK_ROWS), (choices, gates)),
            #[inline(always)]
            |((rows, mut probabilities), ((_, mut choices), (_, mut gates)))| {
                for (within, row) in rows.enumerate() {
                    let p = probabilities.row(within);
                    let gates = gates.row(within);
                    math::put(s, p, logits.row(row), false);
                    math::softmax(s, p, S::T::one());
                    let mut chosen = S::T::zero();
                    for (choice, gate) in choices.row(within).iter_mut().zip(gates.iter_mut()) {
                        let best = (1..p.len())
                            .fold(0, |best, expert| if p[expert] > p[best] { expert } else { best });
                        *choice = best as i32;
                        *gate = p[best];
                        chosen += p[best];
                        p[best] = S::T::neg_infinity();
                    }
                    if spec.normalize {
                        math::scale(s, gates, chosen.recip());
                    }
                }
            },
        );
        Ok(())
    }

    fn tally(
        &mut self,
        logits: &Tensor,
        choices: &Tensor,
        aux: AuxLoss<'_>,
        totals: &mut Tensor,
    ) -> Result<()> {
        let s = self.engine.simd;
        let experts = self.spec.experts;
        let sequences = Sequences::new(logits, &aux)?;
        let mut probabilities = self.probabilities.fresh(logits.shape())?;
        let mut sums = self.sums.fresh([sequences.count, 2 * experts + 1])?;
        let logits = Matrix::<S::T>::of(logits)?;
        let choices = self.choices(choices, logits.rows())?;
        self.engine.split(
            &mut (
                RowBlocks(MatrixMut::<f64>::of(&mut sums)?, 1),
                RowBlocks(MatrixMut::of(&mut probabilities)?, sequences.length),
            ),
            #[inline(always)]
            |((sequence, mut sums), (_, probabilities))| {
                sums.clear();
                let sums = sums.into_row(0);
                let p = probabilities.into_row(0);
                for row in sequences.rows(sequence.start) {
                    math::put(s, p, logits.row(row), false);
                    sums[2 * experts] += math::softmax(s, p, S::T::one()).powi(2);
                    for &expert in choices.row(row) {
                        sums[expert as usize] += 1.0;
                    }
                    for (sum, p) in sums[experts..].iter_mut().zip(&*p) {
                        *sum += p.into_f64();
                    }
                }
            },
        );
        let totals = MatrixMut::<f64>::sized(totals, 1, RouterSpec::TALLY_HEAD + experts)?.into_row(0);
        for (sequence, sums) in sums.as_slice::<f64>()?.chunks_exact(2 * experts + 1).enumerate() {
            let tokens = sequences.rows(sequence).len() as f64;
            if tokens > 0.0 {
                let (counts, mass) = sums[..2 * experts].split_at(experts);
                let balance = counts.iter().zip(mass).map(|(count, mass)| count * mass).sum::<f64>();
                let balance = balance * experts as f64 / (tokens * tokens);
                let z = sums[2 * experts] / tokens;
                let head = [aux.balance * balance + aux.z * z, 1.0, balance, z];
                for (total, part) in totals.iter_mut().zip(head.iter().chain(counts)) {
                    *total += part;
                }
            }
        }
        Ok(())
    }

    fn backward(
        &mut self,
        logits: &Tensor,
        routing: Routing<&Tensor>,
        gates_grad: &Tensor,
        aux: AuxLoss<'_>,
        logits_grad: &mut Tensor,
    ) -> Result<()> {
        let s = self.engine.simd;
        let spec = self.spec;
        let sequences = Sequences::new(logits, &aux)?;
        let mut sums = self.sums.fresh([sequences.count, spec.experts])?;
        let logits = Matrix::<S::T>::of(logits)?;
        let rows = logits.rows();
        let choices = self.choices(routing.choices, logits.rows())?;
        let gates = Matrix::<S::T>::sized(routing.gates, rows, spec.top_k)?;
        let gates_grad = Matrix::<S::T>::sized(gates_grad, rows, spec.top_k)?;
        let logits_grad =
            RowBlocks(MatrixMut::<S::T>::sized(logits_grad, rows, spec.experts)?, sequences.length);
        self.engine.split(
            &mut (logits_grad, RowBlocks(MatrixMut::<f64>::of(&mut sums)?, 1)),
            #[inline(always)]
            |((rows, mut logits_grad), (sequence, mut balance_grads))| {
                // The balance loss's gradient with respect to any real token's probabilities.
                let real = sequences.rows(sequence.start);
                let tokens = real.len() as f64;
                balance_grads.clear();
                let balance_grads = balance_grads.into_row(0);
                let unit = aux.balance * spec.experts as f64 / (tokens * tokens);
                for &expert in real.clone().flat_map(|row| choices.row(row)) {
                    balance_grads[expert as usize] += unit;
                }

                for (within, row) in rows.enumerate() {
                    let p = logits_grad.row(within);
                    math::put(s, p, logits.row(row), false);
                    let log_sum_exp = math::softmax(s, p, S::T::one());
                    // A gate is a softmax over the chosen if it is normalised, and over all if not.
                    let mean = math::dot(s, gates.row(row), gates_grad.row(row));
                    let (over_chosen, over_all) =
                        if spec.normalize { (mean, 0.0) } else { (S::T::zero(), mean.into_f64()) };
                    if real.contains(&row) {
                        let mean_grad: f64 =
                            p.iter().zip(&*balance_grads).map(|(p, grad)| p.into_f64() * grad).sum();
                        let common = 2.0 * aux.z * log_sum_exp / tokens - mean_grad - over_all;
                        for (p, grad) in p.iter_mut().zip(&*balance_grads) {
                            *p *= S::T::from_f64(grad + common);
                        }
                    } else {
                        math::scale(s, p, S::T::from_f64(-over_all));
                    }
                    for ((&expert, &gate), &grad) in
                        choices.row(row).iter().zip(gates.row(row)).zip(gates_grad.row(row))
                    {
                        p[expert as usize] += gate * (grad - over_chosen);
                    }
                }
            },
        );
        Ok(())
    }
}
