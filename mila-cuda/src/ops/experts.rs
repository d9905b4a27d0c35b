//! Stacked experts: sort the tokens by expert on the card, run a product for each, and sum the results.
//!
//! cuBLAS needs the products' sizes on the host, so `forward` waits once, for the experts' counts. With few
//! tokens each one instead meets its own experts in one kernel, which needs no wait and can be part of a graph.

use std::ops::Range;

use anyhow::{Result, ensure};
use mila_core::backend::Workspace;
use mila_core::ops::{ExpertGrads, ExpertsOp, ExpertsSpec, Routing};
use mila_core::{DType, Shape, Slot, Tensor, Weights};

use super::epilogue::{Activate, FewRows, Finish, Finishers};
use super::{AnyWeights, Elementwise};
use crate::blas::Matrix;
use crate::gpu::{Gpu, fresh, kept};
use crate::kernel::{Grid, In, Out, kernels};
use crate::self_check::Fast;

/// Past this, reading an expert once for each of its tokens costs more than the wait.
const FEW_PICKS: usize = 256;

kernels! {
    struct Kernels in "experts.cu" {
        sort_picks(In, Out, Out, usize);
        spread(In, In, In, Out, [usize; 3]);
        collect(In, In, In, In, Out, [usize; 3]);
        gates_backward(In, In, In, Out, [usize; 3]);
    }
}

pub struct Experts {
    gpu: Gpu,
    spec: ExpertsSpec,
    kernels: Kernels,
    elementwise: Elementwise,
    finishers: Finishers,
    few_rows: Option<FewRows>,
    activate: Activate,
    /// `[experts + 1]`: where each expert's sorted rows start, on the host and on the card.
    host_starts: Vec<i32>,
    starts: Slot,
    /// `[picks]`: the sorted row of each of the tokens' choices.
    places: Slot,
    /// In sorted order: `[picks, width]`, `[picks, fan * hidden]`, `[picks, hidden]` and `[picks, width]`.
    inputs: Slot,
    before: Slot,
    activated: Slot,
    results: Slot,
    /// `[picks, width]`: the gradient of `results`, and then that of `inputs`.
    outer_grad: Slot,
    before_grad: Slot,
}

impl Experts {
    pub fn new(gpu: Gpu, spec: &ExpertsSpec, input: Shape, workspace: &mut Workspace) -> Result<Self> {
        let ExpertsSpec { experts, top_k, width, hidden, activation, .. } = *spec;
        let dtype = gpu.dtype;
        let picks = input.rows().saturating_mul(top_k);
        let inner = activation.fan() * hidden;
        ensure!(picks < 1 << 30, "{picks} expert choices are too many for one batch; use accumulation");
        Ok(Self {
            kernels: Kernels::load(&gpu, gpu.variant(Fast::Experts, &[width]))?,
            elementwise: Elementwise::for_weights(&gpu, workspace, experts.saturating_mul(inner * width))?,
            finishers: Finishers::new(&gpu, &[hidden])?,
            few_rows: FewRows::if_useful(&gpu, workspace, &[width, hidden])?,
            activate: Activate::new(activation)?,
            host_starts: vec![0; experts + 1],
            starts: workspace.scratch(DType::I32, [experts + 1]),
            places: workspace.saved(DType::I32, [picks]),
            inputs: workspace.saved(dtype, [picks, width]),
            before: workspace.saved(dtype, [picks, inner]),
            activated: workspace.saved(dtype, [picks, hidden]),
            results: workspace.saved(dtype, [picks, width]),
            outer_grad: workspace.backward_scratch(dtype, [picks, width]),
            before_grad: workspace.backward_scratch(dtype, [picks, inner]),
            spec: *spec,
            gpu,
        })
    }

    /// Gives each pick's place, and reads where the experts start.
    fn sort(&mut self, choices: In, picks: usize) -> Result<In> {
        let turn = self.gpu.turn()?;
        let experts = self.spec.experts;
        let starts = fresh(&self.starts, experts + 1)?;
        let places = fresh(&self.places, picks)?;
        self.kernels.sort_picks.launch(
            &turn,
            Grid::teams(experts, picks, 4),
            (choices, starts, places, picks),
        )?;
        turn.download(starts.0, bytemuck::cast_slice_mut(&mut self.host_starts))?;
        let whole = self.host_starts.is_sorted() && self.host_starts[experts] as usize == picks;
        ensure!(whole && self.host_starts[0] == 0, "a chosen expert is out of range");
        Ok(places.into())
    }

    /// Each expert's sorted rows, and its `height` rows of the stacked weights.
    fn groups(&self, height: usize) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let rows = self.host_starts.windows(2).map(|ends| ends[0] as usize..ends[1] as usize);
        rows.enumerate().map(move |(expert, rows)| (rows, expert * height..(expert + 1) * height))
    }

    /// `output = input * weights^T`, for weights of `[experts * outputs, inputs]`.
    fn project(
        &self,
        input: In,
        weights: &Weights,
        output: Out,
        [picks, inputs, outputs]: [usize; 3],
    ) -> Result<()> {
        let gpu = &self.gpu;
        let turn = self.gpu.turn()?;
        let input = gpu.matrix(input, picks, inputs);
        let output = gpu.matrix(output, picks, outputs);
        let weights = self.elementwise.operand(gpu, weights, self.spec.experts * outputs, inputs)?;
        self.groups(outputs).try_for_each(|(rows, own)| {
            turn.multiply(
                input.row_block(rows.clone()),
                weights.row_block(own).transposed(),
                output.row_block(rows),
                false,
            )
        })
    }

    /// The two gradients of `project`.
    fn project_back(
        &self,
        input: In,
        (weights, weights_grad): (&Weights, Option<&mut Tensor>),
        output_grad: Out,
        input_grad: Matrix,
        [picks, inputs, outputs]: [usize; 3],
    ) -> Result<()> {
        let gpu = &self.gpu;
        let turn = self.gpu.turn()?;
        let height = self.spec.experts * outputs;
        let input = gpu.matrix(input, picks, inputs);
        let grad = gpu.matrix(output_grad, picks, outputs);
        let weights = self.elementwise.operand(gpu, weights, height, inputs)?;
        let weights_grad = weights_grad.map(|grad| gpu.grad(grad, height, inputs)).transpose()?;
        self.groups(outputs).try_for_each(|(rows, own)| {
            let grad = grad.row_block(rows.clone());
            if let Some(weights_grad) = weights_grad {
                turn.multiply(
                    grad.transposed(),
                    input.row_block(rows.clone()),
                    weights_grad.row_block(own.clone()),
                    true,
                )?;
            }
            turn.multiply(grad, weights.row_block(own), input_grad.row_block(rows), false)
        })
    }

    /// The shape that the kernels take, and a thread for each pack of the tokens.
    fn over_tokens(&self, tokens: usize) -> ([usize; 3], Grid) {
        (
            [tokens, self.spec.top_k, self.spec.width],
            Grid::threads(tokens * self.spec.width / self.kernels.lanes),
        )
    }
}

impl ExpertsOp for Experts {
    fn forward(
        &mut self,
        input: &Tensor,
        routing: Routing<&Tensor>,
        [up, down]: [&Weights; 2],
        residual: Option<&Tensor>,
        output: &mut Tensor,
    ) -> Result<()> {
        let ExpertsSpec { experts, top_k, width, hidden, activation, .. } = self.spec;
        let gpu = self.gpu.clone();
        let tokens = input.shape().rows();
        let inner = activation.fan() * hidden;
        let turn = gpu.turn()?;
        let picks = tokens * top_k;
        let (shape, grid) = self.over_tokens(tokens);
        let input = gpu.read(input, tokens * width)?;
        let choices = gpu.read_as(DType::I32, routing.choices, picks)?;
        let activated = fresh(&self.activated, picks * hidden)?;
        let results = fresh(&self.results, picks * width)?;
        let activating = Finish { activated, activate: self.activate, ..Finish::default() };

        let mut places = In::default();
        if let Some(few_rows) = self.few_rows.filter(|_| picks <= FEW_PICKS) {
            let up = AnyWeights::new(&gpu, up, experts * inner, width)?;
            let down = AnyWeights::new(&gpu, down, experts * width, hidden)?;
            few_rows.multiply(&turn, (input, top_k), (up, choices), activating, [picks, width, inner])?;
            let finish = Finish { summed: results, ..Finish::default() };
            few_rows.multiply(
                &turn,
                (activated.into(), 1),
                (down, choices),
                finish,
                [picks, hidden, width],
            )?;
        } else {
            places = self.sort(choices, picks)?;
            let inputs = fresh(&self.inputs, picks * width)?;
            let before = fresh(&self.before, picks * inner)?;
            self.kernels.spread.launch(&turn, grid, (input, In::default(), places, inputs, shape))?;
            self.project(inputs.into(), up, before, [picks, width, inner])?;
            self.finishers.finish(&turn, before.into(), activating, picks, inner)?;
            self.project(activated.into(), down, results, [picks, hidden, width])?;
        }
        let gates = gpu.read(routing.gates, picks)?;
        let residual = gpu.read_optional(residual, tokens * width)?;
        let arguments = (results.into(), gates, places, residual, gpu.write(output, tokens * width)?, shape);
        self.kernels.collect.launch(&turn, grid, arguments)
    }

    fn backward(
        &mut self,
        gates: &Tensor,
        [up, down]: [&Weights; 2],
        output_grad: &Tensor,
        grads: ExpertGrads<'_>,
    ) -> Result<()> {
        let ExpertsSpec { top_k, width, hidden, activation, .. } = self.spec;
        let Self { gpu, kernels, .. } = &*self;
        let tokens = output_grad.shape().rows();
        let inner = activation.fan() * hidden;
        let turn = gpu.turn()?;
        let picks = tokens * top_k;
        let (shape, grid) = self.over_tokens(tokens);
        let (input_grad, add) = gpu.deliver(grads.input, output_grad.shape())?;
        let output_grad = gpu.read(output_grad, tokens * width)?;
        let places = kept(&self.places, picks)?;
        let arguments =
            (kept(&self.results, picks * width)?, output_grad, places, gpu.write(grads.gates, picks)?, shape);
        kernels.gates_backward.launch(&turn, Grid::warps(picks), arguments)?;

        let outer = fresh(&self.outer_grad, picks * width)?;
        let inner_grad = fresh(&self.before_grad, picks * inner)?;
        kernels.spread.launch(&turn, grid, (output_grad, gpu.read(gates, picks)?, places, outer, shape))?;
        let activated = kept(&self.activated, picks * hidden)?;
        let target = gpu.matrix(inner_grad, picks, inner);
        self.project_back(
            activated,
            (down, grads.down),
            outer,
            target.columns(0..hidden),
            [picks, hidden, width],
        )?;
        let through = (self.activate, kept(&self.before, picks * inner)?);
        self.finishers.backward(
            &turn,
            through,
            (inner_grad.into(), inner),
            (inner_grad, 0),
            [picks, hidden],
        )?;
        let inputs = kept(&self.inputs, picks * width)?;
        let target = gpu.matrix(outer, picks, width);
        self.project_back(inputs, (up, grads.up), inner_grad, target, [picks, width, inner])?;
        let addend = if add == 0 { In::default() } else { input_grad.into() };
        kernels.collect.launch(&turn, grid, (outer.into(), In::default(), places, addend, input_grad, shape))
    }
}
