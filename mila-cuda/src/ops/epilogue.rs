//! What follows a product, shared by Linear, the experts, the norms and the activations.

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
    pub struct Epilogues in "epilogue.cu" {
        finish_product(In, Stored, In, Out, Out, Activate, usize, usize);
        activation_backward(In, In, usize, Out, i32, Activate, usize, usize);
        sum_columns(In, Out, usize, usize);
        add_bands(In, Out, usize, usize);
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

/// What becomes of a product of `[rows, fan * width]`. The default does nothing.
#[derive(Clone, Copy, Zeroable)]
pub struct Finish {
    pub bias: Stored,
    pub residual: In,
    /// The sum of the three.
    pub summed: Out,
    /// `[rows, width]`
    pub activated: Out,
    pub activate: Activate,
}

impl Default for Finish {
    fn default() -> Self {
        Self { activate: Activate { function: 0, fan: 1 }, ..Self::zeroed() }
    }
}

/// The kernels for any widths, and for those that are multiples of 16 bytes: a Linear learns only when it is
/// called whether its output is halved by a gate.
#[derive(Clone, Copy)]
pub struct Finishers([Epilogues; 2]);

impl Finishers {
    /// For rows of any of these widths.
    pub fn new(gpu: &Gpu, widths: &[usize]) -> Result<Self> {
        let wide = widths
            .iter()
            .map(|&width| gpu.variant(Fast::Epilogue, &[width]))
            .find(|variant| variant.is_wide());
        let all = gpu.variant(Fast::Epilogue, widths);
        Ok(Self([Epilogues::load(gpu, wide.unwrap_or(all))?, Epilogues::load(gpu, all)?]))
    }

    fn of(&self, width: usize) -> &Epilogues {
        &self.0[usize::from(!width.is_multiple_of(self.0[0].lanes))]
    }

    pub fn finish(
        &self,
        turn: &Turn<'_>,
        gemm: In,
        finish: Finish,
        rows: usize,
        columns: usize,
    ) -> Result<()> {
        let Finish { bias, residual, summed, activated, activate } = finish;
        let width = columns / activate.fan as usize;
        let kernels = self.of(width);
        let arguments = (gemm, bias, residual, summed, activated, activate, rows, width);
        kernels.finish_product.launch(turn, Grid::threads(rows * width / kernels.lanes), arguments)
    }

    /// Carries `[rows, width]` of gradient, with rows `stride` apart, back through an activation of `input`.
    pub fn backward(
        &self,
        turn: &Turn<'_>,
        (activate, input): (Activate, In),
        (output_grad, stride): (In, usize),
        (input_grad, add): (Out, i32),
        [rows, width]: [usize; 2],
    ) -> Result<()> {
        let kernels = self.of(width);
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
        let kernels = self.of(sums.width);
        let partials = sums.partials(rows)?;
        kernels.sum_columns.launch(
            &gpu.turn()?,
            sums.grid(rows, kernels.lanes),
            (input, partials, rows, sums.width),
        )?;
        self.add_partials(gpu, partials, rows, sums, grad)
    }

    /// The second stage of that, for a caller with a first of its own.
    pub fn add_partials(
        &self,
        gpu: &Gpu,
        partials: Out,
        rows: usize,
        sums: &ColumnSums,
        grad: &mut Tensor,
    ) -> Result<()> {
        let arguments =
            (partials.into(), gpu.write_as(DType::F32, grad, sums.width)?, bands(rows), sums.width);
        self.of(sums.width).add_bands.launch(&gpu.turn()?, Grid::threads(sums.width), arguments)
    }
}

/// It depends on the rows alone, so the order of the sums does too.
fn bands(rows: usize) -> usize {
    rows.div_ceil(64).min(128)
}

/// Room to sum columns in two stages, without atomics.
pub struct ColumnSums {
    width: usize,
    /// `[bands, width]`
    partials: Slot,
}

impl ColumnSums {
    pub fn new(rows: usize, width: usize, workspace: &mut Workspace) -> Self {
        Self { width, partials: workspace.backward_scratch(DType::F32, [bands(rows), width]) }
    }

    pub fn partials(&self, rows: usize) -> Result<Out> {
        fresh(&self.partials, bands(rows) * self.width)
    }

    /// That of `sum_bands` in reduce.cuh.
    pub fn grid(&self, rows: usize, lanes: usize) -> Grid {
        Grid::new([(self.width / lanes).div_ceil(WARP), bands(rows), 1], 256)
    }
}

impl FewRows {
    /// For inference, if the kernel is trusted.
    pub fn if_useful(gpu: &Gpu, workspace: &Workspace, depths: &[usize]) -> Result<Option<Self>> {
        let useful = workspace.mode() == mila_core::Mode::Evaluation && gpu.trusted.has(Fast::FewRows);
        useful.then(|| Self::load(gpu, gpu.variant(Fast::FewRows, depths))).transpose()
    }

    /// Row `r` is row `r / repeat` of `input` times matrix `choices[r]`, of `[columns, depth]`.
    pub fn multiply(
        &self,
        turn: &Turn<'_>,
        (input, repeat): (In, usize),
        (weights, choices): (AnyWeights, In),
        Finish { bias, residual, summed, activated, activate }: Finish,
        [rows, depth, columns]: [usize; 3],
    ) -> Result<()> {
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
