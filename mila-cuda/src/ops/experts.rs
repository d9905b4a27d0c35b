//! The experts of an MoE layer: sort the tokens by expert, run grouped matmuls, and sum the results. The host never
//! learns the experts' counts, so it never waits.
//!
//! A pick is one of a token's `top_k` choices. With few picks there is no sort: one kernel multiplies each by its own
//! expert.

use anyhow::{Result, ensure};
use mila_core::backend::Workspace;
use mila_core::ops::{ExpertGrads, ExpertsOp, ExpertsSpec, Routing};
use mila_core::{DType, Shape, Slot, Tensor, Weights};

use super::Runs;
use super::epilogue::{Activate, ActivationBackward, EpilogueArguments, EpilogueKernels};
use super::few_rows::{FewRows, FewRowsMatmul};
use super::grouped_matmul::{Grouped, GroupedMatmul};
use super::operand::Operand;
use crate::gpu::{Gpu, Stored, fresh, kept};
use crate::kernel::{Grid, In, Out, kernels};
use crate::self_check::Fast;

/// The picks for each expert, on average, up to which reading an expert for each of them costs less than the sort and
/// the grouped matmul, which reads it once. Quantized weights would have to be written out as floats for that first.
const FEW_PICKS_EACH: usize = 2;
const FEW_PICKS_EACH_QUANTIZED: usize = 8;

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
    matmul: GroupedMatmul,
    up: Operand,
    down: Operand,
    epilogue_kernels: EpilogueKernels,
    few_rows: Option<FewRows>,
    activate: Activate,
    /// `[experts + 1]`: where each expert's sorted rows start.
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

impl Experts {
    pub fn new(gpu: Gpu, spec: &ExpertsSpec, input: Shape, workspace: &mut Workspace) -> Result<Self> {
        let ExpertsSpec { experts, top_k, width, hidden, activation, math } = *spec;
        let dtype = gpu.dtype;
        let picks = input.rows().saturating_mul(top_k);
        let inner = activation.fan() * hidden;
        ensure!(picks < 1 << 30, "{picks} expert choices are too many for one batch; use accumulation");
        ensure!(width.max(inner) < 1 << 30, "experts of {width} x {inner} are too large for CUDA");
        let few_rows = FewRows::if_useful(&gpu, workspace, &[width, hidden], width.max(inner))?;
        Ok(Self {
            kernels: Kernels::load(&gpu, gpu.variant(Fast::Experts, &[width])?)?,
            matmul: GroupedMatmul::new(&gpu, &[width, hidden])?,
            up: Operand::new(&gpu, workspace, math, experts.saturating_mul(inner * width))?,
            down: Operand::new(&gpu, workspace, math, experts.saturating_mul(hidden * width))?,
            epilogue_kernels: EpilogueKernels::new(&gpu, &[hidden])?,
            few_rows: if few_rows.is_some() && gpu.trusts(Fast::FewPicks)? { few_rows } else { None },
            activate: Activate::new(activation)?,
            starts: workspace.saved(DType::I32, [experts + 1]),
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

    /// The kernel for few rows, if it is the better way for this many picks.
    fn for_few(&self, weights: [&Weights; 2], picks: usize) -> Option<FewRows> {
        let each = if weights[0].code_layout().is_some() { FEW_PICKS_EACH_QUANTIZED } else { FEW_PICKS_EACH };
        let takes =
            |few_rows: &FewRows| weights.iter().all(|weights| few_rows.takes(weights, self.gpu.dtype));
        self.few_rows.filter(|few_rows| picks <= each * self.spec.experts && takes(few_rows))
    }

    /// The shapes of the up and of the down projection, for the sort that left these `starts`.
    fn projections(&self, starts: In) -> [Grouped; 2] {
        let ExpertsSpec { experts, width, hidden, activation, .. } = self.spec;
        let runs = Runs { starts, count: experts };
        [Grouped::new(runs, width, activation.fan() * hidden), Grouped::new(runs, hidden, width)]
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

        let is_known = |[least, greatest]: [i32; 2]| least >= 0 && (greatest as usize) < experts;
        ensure!(routing.choices.bounds().is_none_or(is_known), "a chosen expert is out of range");
        let mut sorted_rows = In::default();
        if let Some(few_rows) = self.for_few([up, down], picks) {
            let first = FewRowsMatmul {
                input,
                repeat: top_k,
                weights: up,
                matrices: experts,
                choices,
                rows: picks,
                depth: width,
                columns: inner,
            };
            let second = FewRowsMatmul {
                input: activated.into(),
                repeat: 1,
                weights: down,
                depth: hidden,
                columns: width,
                ..first
            };
            few_rows.multiply(&gpu, first, activating)?;
            few_rows.multiply(
                &gpu,
                second,
                EpilogueArguments { summed: results, ..EpilogueArguments::default() },
            )?;
        } else {
            let starts = fresh(&self.starts, experts + 1)?;
            let sorted = fresh(&self.sorted_rows, picks)?;
            let inputs = fresh(&self.inputs, picks * width)?;
            let pre_activation = fresh(&self.pre_activation, picks * inner)?;
            let [up_shape, down_shape] = self.projections(starts.into());
            sorted_rows = sorted.into();
            self.kernels.sort_picks.launch(
                &turn,
                Grid::teams(experts, picks, 4),
                (choices, starts, sorted, picks),
            )?;
            self.kernels.permute_rows.launch(
                &turn,
                grid,
                (input, In::default(), sorted_rows, inputs, shape),
            )?;
            let up = self.up.get(&gpu, up, experts * inner, width)?.start().into();
            self.matmul.forward(&turn, up_shape, picks, inputs.into(), up, pre_activation)?;
            self.epilogue_kernels.forward(&turn, pre_activation.into(), activating, picks, inner)?;
            let down = self.down.get(&gpu, down, experts * width, hidden)?.start().into();
            self.matmul.forward(&turn, down_shape, picks, activated.into(), down, results)?;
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
        let ExpertsSpec { experts, top_k, width, hidden, activation, .. } = self.spec;
        let gpu = &self.gpu;
        let kernels = &self.kernels;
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
        let [up_shape, down_shape] = self.projections(kept(&self.starts, experts + 1)?);
        if let Some(down_grad) = grads.down {
            let down_grad = gpu.write_as(DType::F32, down_grad, experts * width * hidden)?;
            let activated = kept(&self.activated, picks * hidden)?;
            self.matmul.weights_backward(&turn, down_shape, outer.into(), activated, down_grad)?;
        }
        let down = self.down.get(gpu, down, experts * width, hidden)?.start().into();
        self.matmul.input_backward(&turn, down_shape, picks, outer.into(), down, (inner_grad, inner))?;
        let tensors = ActivationBackward {
            activate: self.activate,
            input: kept(&self.pre_activation, picks * inner)?,
            bias: Stored::default(),
            output_grad: inner_grad.into(),
            stride: inner,
            input_grad: inner_grad,
            add: 0,
        };
        self.epilogue_kernels.backward(&turn, tensors, None, picks, hidden)?;
        if let Some(up_grad) = grads.up {
            let up_grad = gpu.write_as(DType::F32, up_grad, experts * inner * width)?;
            let inputs = kept(&self.inputs, picks * width)?;
            self.matmul.weights_backward(&turn, up_shape, inner_grad.into(), inputs, up_grad)?;
        }
        let up = self.up.get(gpu, up, experts * inner, width)?.start().into();
        self.matmul.input_backward(&turn, up_shape, picks, inner_grad.into(), up, (outer, width))?;
        let addend = if add == 0 { In::default() } else { input_grad.into() };
        kernels.unpermute_rows.launch(
            &turn,
            grid,
            (outer.into(), In::default(), sorted_rows, addend, input_grad, shape),
        )
    }
}
