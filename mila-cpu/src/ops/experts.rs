//! MoE experts with stacked weights: permute the tokens by expert, run each layer of all experts as one grouped GEMM,
//! and sum each token's results.
//!
//! A *pick* is one of a token's `top_k` choices, numbered `token * top_k + rank`.

use std::ops::Range;

use anyhow::{Result, ensure};
use mila_core::backend::Workspace;
use mila_core::ops::{ExpertGrads, ExpertsOp, ExpertsSpec, Routing};
use mila_core::{DType, Element, Shape, Slot, Tensor, Weights};
use num_traits::One;

use crate::engine::{Engine, RowBlocks};
use crate::gemm::{Addend, Gemm, Stack};
use crate::matrix::{Matrix, MatrixMut};
use crate::simd::{Simd, math};

pub struct Experts<S> {
    engine: Engine<S>,
    spec: ExpertsSpec,
    /// The three lists of an [`Order`].
    order: Slot,
    /// `[picks, width]`: the tokens in sorted order, which the buffers below have too.
    inputs: Slot,
    /// `[picks, fan * hidden]`, where `fan` is 2 for a gated activation and otherwise 1.
    pre_activation: Slot,
    /// `[picks, hidden]`
    activated: Slot,
    /// `[picks, width]`: the experts' outputs, before the gates.
    results: Slot,
    /// `[picks, width]`: the gradient of `results`, and then that of `inputs`.
    outer_grad: Slot,
    /// `[picks, fan * hidden]`
    pre_activation_grad: Slot,
}

/// The picks sorted by expert, and within an expert by token.
struct Order<'a> {
    /// `[experts + 1]`: where each expert's rows start.
    starts: &'a [i32],
    /// `[picks]`: the sorted row of each pick.
    sorted_rows: &'a [i32],
    /// `[picks]`: the pick in each sorted row.
    picks: &'a [i32],
}

impl<'a> Order<'a> {
    /// A counting sort.
    fn sort(choices: &[i32], experts: usize, lists: &mut [i32]) -> Result<()> {
        ensure!(choices.iter().all(|&expert| (expert as usize) < experts), "a chosen expert is out of range");
        let (starts, rest) = lists.split_at_mut(experts + 1);
        let (sorted_rows, picks) = rest.split_at_mut(choices.len());
        starts.fill(0);
        for &expert in choices {
            starts[expert as usize] += 1;
        }
        for expert in 1..=experts {
            starts[expert] += starts[expert - 1];
        }
        // Filling each expert's rows from the back turns its end into its start.
        for (pick, &expert) in choices.iter().enumerate().rev() {
            starts[expert as usize] -= 1;
            sorted_rows[pick] = starts[expert as usize];
            picks[sorted_rows[pick] as usize] = pick as i32;
        }
        Ok(())
    }

    fn new(lists: &'a Tensor, experts: usize) -> Result<Self> {
        let (starts, rest) = lists.as_slice::<i32>()?.split_at(experts + 1);
        let (sorted_rows, picks) = rest.split_at(rest.len() / 2);
        Ok(Self { starts, sorted_rows, picks })
    }

    fn start(&self, expert: usize) -> usize {
        self.starts[expert] as usize
    }

    fn rows(&self, expert: usize) -> Range<usize> {
        self.start(expert)..self.start(expert + 1)
    }
}

impl<S: Simd> Experts<S> {
    pub fn new(
        engine: Engine<S>,
        spec: &ExpertsSpec,
        input: Shape,
        workspace: &mut Workspace,
    ) -> Result<Self> {
        let dtype = S::T::DTYPE;
        let picks = input.rows().saturating_mul(spec.top_k);
        ensure!(picks < 1 << 30, "{picks} expert choices are too many for one batch; use accumulation");
        let outer = [picks, spec.width];
        let inner = [picks, spec.activation.fan() * spec.hidden];
        Ok(Self {
            engine,
            spec: *spec,
            order: workspace.saved(DType::I32, [spec.experts + 1 + 2 * picks]),
            inputs: workspace.saved(dtype, outer),
            pre_activation: workspace.saved(dtype, inner),
            activated: workspace.saved(dtype, [picks, spec.hidden]),
            results: workspace.saved(dtype, outer),
            outer_grad: workspace.backward_scratch(dtype, outer),
            pre_activation_grad: workspace.backward_scratch(dtype, inner),
        })
    }

    /// Copies each token's row to its sorted rows, times its gates if they are given.
    fn permute(
        &self,
        order: &Order<'_>,
        tokens: Matrix<'_, S::T>,
        gates: Option<&[S::T]>,
        sorted: MatrixMut<'_, S::T>,
    ) {
        let s = self.engine.simd;
        let top_k = self.spec.top_k;
        self.engine.rows(
            sorted,
            #[inline(always)]
            |sorted_row, row| {
                let pick = order.picks[sorted_row] as usize;
                math::put_scaled(
                    s,
                    row,
                    tokens.row(pick / top_k),
                    gates.map_or(S::T::one(), |gates| gates[pick]),
                    false,
                );
            },
        );
    }

    /// The reverse of `permute`: sums each token's sorted rows, best expert first, onto `addend`.
    fn unpermute(
        &self,
        order: &Order<'_>,
        sorted: Matrix<'_, S::T>,
        gates: Option<&[S::T]>,
        addend: Addend<'_, S::T>,
        tokens: MatrixMut<'_, S::T>,
    ) {
        let s = self.engine.simd;
        let top_k = self.spec.top_k;
        self.engine.rows(
            tokens,
            #[inline(always)]
            |token, row| {
                for pick in token * top_k..(token + 1) * top_k {
                    let add = pick > token * top_k || matches!(addend, Addend::Output);
                    let gate = gates.map_or(S::T::one(), |gates| gates[pick]);
                    math::put_scaled(s, row, sorted.row(order.sorted_rows[pick] as usize), gate, add);
                }
                if let Addend::Matrix(residual) = addend {
                    math::put(s, row, residual.row(token), true);
                }
            },
        );
    }

    /// Adds `output_grad^T * input` of each expert's rows to its matrix of `grad`.
    fn weight_grad(
        &self,
        order: &Order<'_>,
        input: Matrix<'_, S::T>,
        output_grad: Matrix<'_, S::T>,
        grad: Option<&mut Tensor>,
    ) -> Result<()> {
        let Some(grad) = grad else { return Ok(()) };
        let experts = self.spec.experts;
        let outputs = output_grad.cols();
        let gemm = |e| {
            Gemm::dense(
                output_grad.row_block(order.rows(e)).transposed(),
                input.row_block(order.rows(e)),
                true,
            )
            .in_math(self.spec.math.backward)
        };
        let grad = MatrixMut::sized(grad, experts * outputs, input.cols())?;
        self.engine.grouped_gemm(experts, &|expert| expert * outputs, &gemm, grad, None);
        Ok(())
    }
}

impl<S: Simd> ExpertsOp for Experts<S> {
    fn forward(
        &mut self,
        input: &Tensor,
        routing: Routing<&Tensor>,
        [up, down]: [&Weights; 2],
        residual: Option<&Tensor>,
        output: &mut Tensor,
    ) -> Result<()> {
        let ExpertsSpec { experts, top_k, width, hidden, activation, .. } = self.spec;
        let tokens = input.shape().rows();
        let inner = activation.fan() * hidden;
        let picks = tokens * top_k;
        let up = Stack::new::<S>(up, experts, inner, width)?;
        let down = Stack::new::<S>(down, experts, width, hidden)?;
        let gates = Matrix::sized(routing.gates, 1, picks)?.row(0);
        let residual = residual.map(|residual| Matrix::sized(residual, tokens, width)).transpose()?;

        let mut order = self.order.fresh([experts + 1 + 2 * picks])?;
        Order::sort(Matrix::sized(routing.choices, 1, picks)?.row(0), experts, order.as_output_slice()?)?;
        let order = Order::new(&order, experts)?;
        let start = |expert| order.start(expert);

        let mut inputs = self.inputs.fresh([picks, width])?;
        let mut pre_activation = self.pre_activation.fresh([picks, inner])?;
        let mut activated = self.activated.fresh([picks, hidden])?;
        let mut results = self.results.fresh([picks, width])?;
        self.permute(&order, Matrix::of(input)?, None, MatrixMut::of(&mut inputs)?);

        let a = Matrix::of(&inputs)?;
        let gemm = |e| up.forward(e, a.row_block(order.rows(e)), self.spec.math);
        self.engine.gemm_then_activation(
            experts,
            &start,
            &gemm,
            activation,
            MatrixMut::of(&mut pre_activation)?,
            MatrixMut::of(&mut activated)?,
        );

        let a = Matrix::of(&activated)?;
        let gemm = |e| down.forward(e, a.row_block(order.rows(e)), self.spec.math);
        self.engine.grouped_gemm(experts, &start, &gemm, MatrixMut::of(&mut results)?, None);

        let addend = residual.map_or(Addend::Zero, Addend::Matrix);
        let output = MatrixMut::sized(output, tokens, width)?;
        self.unpermute(&order, Matrix::of(&results)?, Some(gates), addend, output);
        Ok(())
    }

    fn backward(
        &mut self,
        gates: &Tensor,
        [up, down]: [&Weights; 2],
        output_grad: &Tensor,
        grads: ExpertGrads<'_>,
    ) -> Result<()> {
        let s = self.engine.simd;
        let ExpertsSpec { experts, top_k, width, hidden, activation, .. } = self.spec;
        let (input_grad, add) = grads.input.open(output_grad.shape())?;
        let output_grad = Matrix::of(output_grad)?;
        let inner = activation.fan() * hidden;
        let picks = output_grad.rows() * top_k;
        let up = Stack::new::<S>(up, experts, inner, width)?;
        let down = Stack::new::<S>(down, experts, width, hidden)?;
        let order = self.order.kept()?;
        let inputs = self.inputs.kept()?;
        let pre_activation = self.pre_activation.kept()?;
        let activated = self.activated.kept()?;
        let results = self.results.kept()?;
        let order = Order::new(&order, experts)?;
        let results = Matrix::sized(&results, picks, width)?;
        let start = |expert| order.start(expert);

        self.engine.split(
            &mut RowBlocks(MatrixMut::<S::T>::sized(grads.gates, picks, 1)?, 64),
            #[inline(always)]
            |(picks, mut grads)| {
                for (within, pick) in picks.enumerate() {
                    let result = results.row(order.sorted_rows[pick] as usize);
                    grads.row(within)[0] = math::dot(s, output_grad.row(pick / top_k), result);
                }
            },
        );

        let mut outer = self.outer_grad.fresh([picks, width])?;
        let mut inner_grad = self.pre_activation_grad.fresh([picks, inner])?;
        self.permute(
            &order,
            output_grad,
            Some(Matrix::sized(gates, 1, picks)?.row(0)),
            MatrixMut::of(&mut outer)?,
        );
        let a = Matrix::of(&outer)?;
        self.weight_grad(&order, Matrix::of(&activated)?, a, grads.down)?;
        let gemm = |e| down.backward(e, a.row_block(order.rows(e)), self.spec.math);
        let target = MatrixMut::of(&mut inner_grad)?;
        self.engine.gemm_then_activation_backward(
            experts,
            &start,
            &gemm,
            activation,
            Matrix::of(&pre_activation)?,
            target,
        );

        let a = Matrix::of(&inner_grad)?;
        self.weight_grad(&order, Matrix::of(&inputs)?, a, grads.up)?;
        let gemm = |e| up.backward(e, a.row_block(order.rows(e)), self.spec.math);
        self.engine.grouped_gemm(experts, &start, &gemm, MatrixMut::of(&mut outer)?, None);
        self.unpermute(&order, Matrix::of(&outer)?, None, Addend::output_if(add), MatrixMut::of(input_grad)?);
        Ok(())
    }
}
