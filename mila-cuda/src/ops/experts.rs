//! The experts of an MoE layer: sort the tokens by expert on the GPU, run a GEMM for each, and sum the results.
//!
//! A pick is one of a token's `top_k` choices. cuBLAS needs the GEMMs' sizes on the host, so `forward` waits once,
//! for the experts' counts. With few tokens, one kernel instead multiplies each token by its own experts, which
//! needs no wait and can be part of a CUDA graph.

use std::ops::Range;

use anyhow::{Result, ensure};
use mila_core::backend::Workspace;
use mila_core::ops::{ExpertGrads, ExpertsOp, ExpertsSpec, Routing};
use mila_core::{DType, Shape, Slot, Tensor, Weights};

use super::epilogue::{
    Activate, ActivationBackward, EpilogueArguments, EpilogueKernels, FewRows, FewRowsMatmul,
};
use super::{AnyWeights, Elementwise};
use crate::blas::Matrix;
use crate::gpu::{Gpu, fresh, kept};
use crate::kernel::{Grid, In, Out, kernels};
use crate::self_check::Fast;

/// With more picks than this, reading an expert once for each of its tokens costs more than the wait.
const FEW_PICKS: usize = 256;

kernels! {
    struct Kernels in "experts.cu" {
        sort_picks(In, Out, Out, usize);
        permute_rows(In, In, In, Out, [usize; 3]);
        unpermute_rows(In, In, In, In, Out, [usize; 3]);
        gates_backward(In, In, In, Out, [usize; 3]);
    }
}

pub struct Experts {
    gpu: Gpu,
    spec: ExpertsSpec,
    kernels: Kernels,
    elementwise: Elementwise,
    epilogue_kernels: EpilogueKernels,
    few_rows: Option<FewRows>,
    activate: Activate,
    /// `[experts + 1]`: where each expert's sorted rows start, on the host and on the GPU.
    host_starts: Vec<i32>,
    starts: Slot,
    /// `[picks]`: the sorted row of each of the tokens' choices.
    sorted_rows: Slot,
    /// `[picks, width]`: the tokens, in sorted order like the buffers below.
    inputs: Slot,
    /// `[picks, fan * hidden]`: the up projection's output.
    pre_activation: Slot,
    /// `[picks, hidden]`: the activation's output.
    activated: Slot,
    /// `[picks, width]`: the down projection's output.
    results: Slot,
    /// `[picks, width]`: the gradient of `results`, and then that of `inputs`.
    outer_grad: Slot,
    /// `[picks, fan * hidden]`
    pre_activation_grad: Slot,
}

/// The sizes of the up or the down projection, from `[picks, inputs]` to `[picks, outputs]`.
#[derive(Clone, Copy)]
struct Projection {
    picks: usize,
    inputs: usize,
    outputs: usize,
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
            epilogue_kernels: EpilogueKernels::new(&gpu, &[hidden])?,
            few_rows: FewRows::if_useful(&gpu, workspace, &[width, hidden])?,
            activate: Activate::new(activation)?,
            host_starts: vec![0; experts + 1],
            starts: workspace.scratch(DType::I32, [experts + 1]),
            sorted_rows: workspace.saved(DType::I32, [picks]),
            inputs: workspace.saved(dtype, [picks, width]),
            pre_activation: workspace.saved(dtype, [picks, inner]),
            activated: workspace.saved(dtype, [picks, hidden]),
            results: workspace.saved(dtype, [picks, width]),
            outer_grad: workspace.backward_scratch(dtype, [picks, width]),
            pre_activation_grad: workspace.backward_scratch(dtype, [picks, inner]),
            spec: *spec,
            gpu,
        })
    }

    /// Sorts the picks by expert, and gives each one's sorted row. It waits for the GPU, to fill `host_starts`.
    fn sort(&mut self, choices: In, picks: usize) -> Result<In> {
        let turn = self.gpu.turn()?;
        let experts = self.spec.experts;
        let starts = fresh(&self.starts, experts + 1)?;
        let sorted_rows = fresh(&self.sorted_rows, picks)?;
        self.kernels.sort_picks.launch(
            &turn,
            Grid::teams(experts, picks, 4),
            (choices, starts, sorted_rows, picks),
        )?;
        turn.download(starts.0, bytemuck::cast_slice_mut(&mut self.host_starts))?;
        let whole = self.host_starts.is_sorted() && self.host_starts[experts] as usize == picks;
        ensure!(whole && self.host_starts[0] == 0, "a chosen expert is out of range");
        Ok(sorted_rows.into())
    }

    /// Each expert's sorted rows, and its `height` rows of the stacked weights.
    fn groups(&self, height: usize) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let rows = self.host_starts.windows(2).map(|ends| ends[0] as usize..ends[1] as usize);
        rows.enumerate().map(move |(expert, rows)| (rows, expert * height..(expert + 1) * height))
    }

    /// `output = input * weights^T`, for weights of `[experts * outputs, inputs]`.
    fn project(&self, input: In, weights: &Weights, output: Out, sizes: Projection) -> Result<()> {
        let Projection { picks, inputs, outputs } = sizes;
        let gpu = &self.gpu;
        let turn = self.gpu.turn()?;
        let input = gpu.matrix(input, picks, inputs);
        let output = gpu.matrix(output, picks, outputs);
        let weights = self.elementwise.operand(gpu, weights, self.spec.experts * outputs, inputs)?;
        for (rows, own) in self.groups(outputs) {
            let weights = weights.row_block(own).transposed();
            turn.multiply(input.row_block(rows.clone()), weights, output.row_block(rows), false)?;
        }
        Ok(())
    }

    /// The backward pass of `project`: adds to `weights_grad`, and overwrites `input_grad`.
    fn project_backward(
        &self,
        input: In,
        weights: &Weights,
        weights_grad: Option<&mut Tensor>,
        output_grad: Out,
        input_grad: Matrix,
        sizes: Projection,
    ) -> Result<()> {
        let Projection { picks, inputs, outputs } = sizes;
        let gpu = &self.gpu;
        let turn = self.gpu.turn()?;
        let height = self.spec.experts * outputs;
        let input = gpu.matrix(input, picks, inputs);
        let grad = gpu.matrix(output_grad, picks, outputs);
        let weights = self.elementwise.operand(gpu, weights, height, inputs)?;
        let weights_grad = weights_grad.map(|grad| gpu.grad(grad, height, inputs)).transpose()?;
        for (rows, own) in self.groups(outputs) {
            let grad = grad.row_block(rows.clone());
            if let Some(weights_grad) = weights_grad {
                turn.multiply(
                    grad.transposed(),
                    input.row_block(rows.clone()),
                    weights_grad.row_block(own.clone()),
                    true,
                )?;
            }
            turn.multiply(grad, weights.row_block(own), input_grad.row_block(rows), false)?;
        }
        Ok(())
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
        let activating =
            EpilogueArguments { activated, activate: self.activate, ..EpilogueArguments::default() };

        let mut sorted_rows = In::default();
        if let Some(few_rows) = self.few_rows.filter(|_| picks <= FEW_PICKS) {
            let up = AnyWeights::new(&gpu, up, experts * inner, width)?;
            let down = AnyWeights::new(&gpu, down, experts * width, hidden)?;
            let matmul = FewRowsMatmul {
                input,
                repeat: top_k,
                weights: up,
                choices,
                rows: picks,
                depth: width,
                columns: inner,
            };
            few_rows.multiply(&turn, matmul, activating)?;
            let matmul = FewRowsMatmul {
                input: activated.into(),
                repeat: 1,
                weights: down,
                choices,
                rows: picks,
                depth: hidden,
                columns: width,
            };
            few_rows.multiply(
                &turn,
                matmul,
                EpilogueArguments { summed: results, ..EpilogueArguments::default() },
            )?;
        } else {
            sorted_rows = self.sort(choices, picks)?;
            let inputs = fresh(&self.inputs, picks * width)?;
            let pre_activation = fresh(&self.pre_activation, picks * inner)?;
            self.kernels.permute_rows.launch(
                &turn,
                grid,
                (input, In::default(), sorted_rows, inputs, shape),
            )?;
            self.project(
                inputs.into(),
                up,
                pre_activation,
                Projection { picks, inputs: width, outputs: inner },
            )?;
            self.epilogue_kernels.forward(&turn, pre_activation.into(), activating, picks, inner)?;
            self.project(
                activated.into(),
                down,
                results,
                Projection { picks, inputs: hidden, outputs: width },
            )?;
        }
        let gates = gpu.read(routing.gates, picks)?;
        let residual = gpu.read_optional(residual, tokens * width)?;
        let arguments =
            (results.into(), gates, sorted_rows, residual, gpu.write(output, tokens * width)?, shape);
        self.kernels.unpermute_rows.launch(&turn, grid, arguments)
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
        let sorted_rows = kept(&self.sorted_rows, picks)?;
        let arguments = (
            kept(&self.results, picks * width)?,
            output_grad,
            sorted_rows,
            gpu.write(grads.gates, picks)?,
            shape,
        );
        kernels.gates_backward.launch(&turn, Grid::warps(picks), arguments)?;

        let outer = fresh(&self.outer_grad, picks * width)?;
        let inner_grad = fresh(&self.pre_activation_grad, picks * inner)?;
        kernels.permute_rows.launch(
            &turn,
            grid,
            (output_grad, gpu.read(gates, picks)?, sorted_rows, outer, shape),
        )?;
        let activated = kept(&self.activated, picks * hidden)?;
        let target = gpu.matrix(inner_grad, picks, inner);
        let sizes = Projection { picks, inputs: hidden, outputs: width };
        self.project_backward(activated, down, grads.down, outer, target.columns(0..hidden), sizes)?;
        let tensors = ActivationBackward {
            activate: self.activate,
            input: kept(&self.pre_activation, picks * inner)?,
            output_grad: inner_grad.into(),
            stride: inner,
            input_grad: inner_grad,
            add: 0,
        };
        self.epilogue_kernels.backward(&turn, tensors, picks, hidden)?;
        let inputs = kept(&self.inputs, picks * width)?;
        let target = gpu.matrix(outer, picks, width);
        let sizes = Projection { picks, inputs: width, outputs: inner };
        self.project_backward(inputs, up, grads.up, inner_grad, target, sizes)?;
        let addend = if add == 0 { In::default() } else { input_grad.into() };
        kernels.unpermute_rows.launch(
            &turn,
            grid,
            (outer.into(), In::default(), sorted_rows, addend, input_grad, shape),
        )
    }
}
