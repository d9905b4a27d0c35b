//! A matmul's epilogue (bias, residual and activation) with its gradients, and the matmul for few rows.
//!
//! Linear, the experts, the norms and the activations all use these kernels.

use anyhow::{Result, bail};
use bytemuck::{Pod, Zeroable};
use mila_core::backend::Workspace;
use mila_core::ops::ActivationSpec;
use mila_core::{ActivationFunction, DType, Slot, Tensor};

use super::AnyWeights;
use crate::context::Turn;
use crate::gpu::{Gpu, Stored, fresh};
use crate::kernel::{Grid, In, Out, WARP, kernels};
use crate::self_check::Fast;

kernels! {
    struct Kernels in "epilogue.cu" {
        apply_epilogue(In, Stored, In, Out, Out, Activate, usize, usize);
        activation_backward(In, In, usize, Out, i32, Activate, usize, usize);
        sum_columns(In, Out, usize, usize);
        add_partials(In, Out, usize, usize);
    }
}

kernels! {
    pub struct FewRows in "few_rows.cu" {
        few_rows(In, AnyWeights, In, Stored, In, Out, Out, Activate, [usize; 4]);
    }
}

/// `Activation` of functions.cuh.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Activate {
    function: i32,
    fan: i32,
}

impl Activate {
    pub fn new(spec: ActivationSpec) -> Result<Self> {
        use ActivationFunction::*;
        match [Gelu, GeluTanh, Relu, ReluSquared, Silu, Sigmoid, Tanh]
            .iter()
            .position(|&known| known == spec.function)
        {
            Some(function) => Ok(Self { function: function as i32, fan: spec.fan() as i32 }),
            None => bail!("CUDA has no kernel for {:?}", spec.function),
        }
    }
}

/// What to do with a matmul's output of `[rows, fan * width]`. Null addresses are skipped, so the default does
/// nothing.
#[derive(Clone, Copy, Zeroable)]
pub struct EpilogueArguments {
    /// `[fan * width]`
    pub bias: Stored,
    /// `[rows, fan * width]`
    pub residual: In,
    /// `[rows, fan * width]`: gets the sum of the matmul's output, the bias and the residual.
    pub summed: Out,
    /// `[rows, width]`: gets the activation of that sum.
    pub activated: Out,
    pub activate: Activate,
}

impl Default for EpilogueArguments {
    fn default() -> Self {
        Self { activate: Activate { function: 0, fan: 1 }, ..Self::zeroed() }
    }
}

/// The tensors of an activation's backward pass.
#[derive(Clone, Copy)]
pub struct ActivationBackward {
    pub activate: Activate,
    /// `[rows, fan * width]`: what the activation was given.
    pub input: In,
    /// `[rows, width]`, with rows `stride` apart. It may be the first columns of `input_grad`.
    pub output_grad: In,
    pub stride: usize,
    /// `[rows, fan * width]`
    pub input_grad: Out,
    /// 1 to add to `input_grad`, or 0 to overwrite it.
    pub add: i32,
}

/// The epilogue's kernels in two variants: the widest that some width allows, and one that suits every width.
/// A Linear needs both, since it learns only when it is called whether a gate halves its output.
#[derive(Clone, Copy)]
pub struct EpilogueKernels([Kernels; 2]);

impl EpilogueKernels {
    /// Loads the kernels for rows of any of these widths.
    pub fn new(gpu: &Gpu, widths: &[usize]) -> Result<Self> {
        let wide = widths
            .iter()
            .map(|&width| gpu.variant(Fast::Epilogue, &[width]))
            .find(|variant| variant.is_wide());
        let all = gpu.variant(Fast::Epilogue, widths);
        Ok(Self([Kernels::load(gpu, wide.unwrap_or(all))?, Kernels::load(gpu, all)?]))
    }

    fn for_width(&self, width: usize) -> &Kernels {
        &self.0[usize::from(!width.is_multiple_of(self.0[0].lanes))]
    }

    /// Applies an epilogue to `input`, which is `[rows, columns]`.
    pub fn forward(
        &self,
        turn: &Turn<'_>,
        input: In,
        epilogue: EpilogueArguments,
        rows: usize,
        columns: usize,
    ) -> Result<()> {
        let EpilogueArguments { bias, residual, summed, activated, activate } = epilogue;
        let width = columns / activate.fan as usize;
        let kernels = self.for_width(width);
        let arguments = (input, bias, residual, summed, activated, activate, rows, width);
        kernels.apply_epilogue.launch(turn, Grid::threads(rows * width / kernels.lanes), arguments)
    }

    /// The backward pass of an activation whose output is `[rows, width]`.
    pub fn backward(
        &self,
        turn: &Turn<'_>,
        tensors: ActivationBackward,
        rows: usize,
        width: usize,
    ) -> Result<()> {
        let ActivationBackward { activate, input, output_grad, stride, input_grad, add } = tensors;
        let kernels = self.for_width(width);
        let arguments = (input, output_grad, stride, input_grad, add, activate, rows, width);
        kernels.activation_backward.launch(turn, Grid::threads(rows * width / kernels.lanes), arguments)
    }

    /// Adds the sums of the columns of `[rows, width]` to `grad`.
    pub fn add_columns(
        &self,
        gpu: &Gpu,
        input: In,
        rows: usize,
        sums: &ColumnSums,
        grad: &mut Tensor,
    ) -> Result<()> {
        let kernels = self.for_width(sums.width);
        let partials = sums.partials(rows)?;
        kernels.sum_columns.launch(
            &gpu.turn()?,
            sums.grid(rows, kernels.lanes),
            (input, partials, rows, sums.width),
        )?;
        self.add_partials(gpu, partials, rows, sums, grad)
    }

    /// The second stage of `add_columns`: adds the partial sums, `[splits, width]`, to `grad`.
    pub fn add_partials(
        &self,
        gpu: &Gpu,
        partials: Out,
        rows: usize,
        sums: &ColumnSums,
        grad: &mut Tensor,
    ) -> Result<()> {
        let arguments =
            (partials.into(), gpu.write_as(DType::F32, grad, sums.width)?, splits(rows), sums.width);
        self.for_width(sums.width).add_partials.launch(&gpu.turn()?, Grid::threads(sums.width), arguments)
    }
}

/// How many partial sums each column has. It depends on `rows` alone, so the order of the sums does too.
fn splits(rows: usize) -> usize {
    rows.div_ceil(64).min(128)
}

/// The workspace buffer for summing columns in two stages, without atomics.
pub struct ColumnSums {
    width: usize,
    /// `[splits, width]`
    partials: Slot,
}

impl ColumnSums {
    pub fn new(rows: usize, width: usize, workspace: &mut Workspace) -> Self {
        Self { width, partials: workspace.backward_scratch(DType::F32, [splits(rows), width]) }
    }

    pub fn partials(&self, rows: usize) -> Result<Out> {
        fresh(&self.partials, splits(rows) * self.width)
    }

    /// The grid that `partial_column_sums` in reduce.cuh expects.
    pub fn grid(&self, rows: usize, lanes: usize) -> Grid {
        Grid::new([(self.width / lanes).div_ceil(WARP), splits(rows), 1], 256)
    }
}

/// A matmul in which each row may have its own weights: output row `r` is row `r / repeat` of `input` times the
/// transpose of matrix `choices[r]`.
#[derive(Clone, Copy)]
pub struct FewRowsMatmul {
    /// `[rows / repeat, depth]`
    pub input: In,
    pub repeat: usize,
    /// A stack of `[columns, depth]` matrices.
    pub weights: AnyWeights,
    /// `[rows]`, or null if there is one matrix.
    pub choices: In,
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
}

impl FewRows {
    /// Loads the kernel, but only for inference, and only if it passed the self-check.
    pub fn if_useful(gpu: &Gpu, workspace: &Workspace, depths: &[usize]) -> Result<Option<Self>> {
        let useful = workspace.mode() == mila_core::Mode::Evaluation && gpu.trusted.has(Fast::FewRows);
        useful.then(|| Self::load(gpu, gpu.variant(Fast::FewRows, depths))).transpose()
    }

    /// Runs the matmul and its epilogue in one launch.
    pub fn multiply(
        &self,
        turn: &Turn<'_>,
        matmul: FewRowsMatmul,
        epilogue: EpilogueArguments,
    ) -> Result<()> {
        let FewRowsMatmul { input, repeat, weights, choices, rows, depth, columns } = matmul;
        let EpilogueArguments { bias, residual, summed, activated, activate } = epilogue;
        let width = columns / activate.fan as usize;
        let arguments = (
            input,
            weights,
            choices,
            bias,
            residual,
            summed,
            activated,
            activate,
            [rows, repeat, depth, width],
        );
        self.few_rows.launch(turn, Grid::threads(rows * width * WARP), arguments)
    }
}
