//! A matmul's epilogue (bias, residual and activation) with its gradients.
//!
//! Linear, the experts, the norms and the activations all use these kernels.

use anyhow::{Result, bail};
use bytemuck::{Pod, Zeroable};
use mila_core::ActivationFunction;
use mila_core::ops::ActivationSpec;

use crate::compile::Variant;
use crate::context::Turn;
use crate::gpu::{Gpu, Stored};
use crate::kernel::{Grid, In, Out, WARP, kernels};
use crate::self_check::Fast;

kernels! {
    struct Kernels in "epilogue.cu" {
        apply_epilogue(In, EpilogueArguments, usize, usize);
        activation_backward(ActivationBackward, usize, usize);
        activation_backward_with_sums(ActivationBackward, Out, usize, usize);
        sum_columns(In, Out, usize, usize);
        add_partials(PartialSums, PartialSums, usize, usize);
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

    /// The input's width over the output's.
    pub fn fan(self) -> usize {
        self.fan as usize
    }
}

/// What to do with a matmul's output of `[rows, fan * width]`. Null addresses are skipped, so the default does
/// nothing.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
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
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct ActivationBackward {
    /// `[rows, fan * width]`: what the activation was given, but for `bias`.
    pub input: In,
    pub bias: Stored,
    /// `[rows, width]`, with rows `stride` apart. It may be the first columns of `input_grad`.
    pub output_grad: In,
    pub stride: usize,
    /// `[rows, fan * width]`
    pub input_grad: Out,
    /// 1 to add to `input_grad`, or 0 to overwrite it.
    pub add: i64,
    pub activate: Activate,
}

/// Partial column sums, `[splits, width]`, and the gradient that they are to be added to.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct PartialSums {
    pub partials: In,
    pub grad: Out,
}

/// How many partial sums the kernels here leave for each column. It depends on `rows` alone, so the order of the sums
/// does too.
pub fn splits(rows: usize) -> usize {
    rows.div_ceil(64).min(128)
}

/// The epilogue's kernels in two variants: the widest that some width allows, and one that suits every width.
/// A Linear needs both, since it learns only when it is called whether a gate halves its output.
#[derive(Clone, Copy)]
pub struct EpilogueKernels([Kernels; 2]);

impl EpilogueKernels {
    /// Loads the kernels for rows of any of these widths.
    pub fn new(gpu: &Gpu, widths: &[usize]) -> Result<Self> {
        let is_any_aligned = widths.iter().any(|&width| gpu.is_aligned(&[width]));
        let widest = if is_any_aligned { gpu.variant(Fast::Epilogue, &[])? } else { Variant::Plain };
        Ok(Self([Kernels::load(gpu, widest)?, Kernels::load(gpu, gpu.variant(Fast::Epilogue, widths)?)?]))
    }

    fn for_width(&self, width: usize) -> &Kernels {
        &self.0[usize::from(!width.is_multiple_of(self.0[0].lanes))]
    }

    /// The grid of `ColumnSplit` in epilogue.cu.
    fn split_grid(&self, rows: usize, width: usize) -> Grid {
        Grid::new([(width / self.for_width(width).lanes).div_ceil(WARP), splits(rows), 1], 256)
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
        let width = columns / epilogue.activate.fan();
        let kernels = self.for_width(width);
        kernels.apply_epilogue.launch(
            turn,
            Grid::threads(rows * width / kernels.lanes),
            (input, epilogue, rows, width),
        )
    }

    /// The backward pass of an activation whose output is `[rows, width]`. `partials` gets the result's column sums.
    pub fn backward(
        &self,
        turn: &Turn<'_>,
        tensors: ActivationBackward,
        partials: Option<Out>,
        rows: usize,
        width: usize,
    ) -> Result<()> {
        let kernels = self.for_width(width);
        match partials {
            Some(partials) => {
                let grid = self.split_grid(rows, width);
                kernels.activation_backward_with_sums.launch(turn, grid, (tensors, partials, rows, width))
            }
            None => {
                let grid = Grid::threads(rows * width / kernels.lanes);
                kernels.activation_backward.launch(turn, grid, (tensors, rows, width))
            }
        }
    }

    /// Leaves the column sums of `[rows, width]` in `partials`.
    pub fn sum_columns(
        &self,
        turn: &Turn<'_>,
        input: In,
        partials: Out,
        rows: usize,
        width: usize,
    ) -> Result<()> {
        self.for_width(width).sum_columns.launch(
            turn,
            self.split_grid(rows, width),
            (input, partials, rows, width),
        )
    }

    /// Adds up to two sets of partial sums to their gradients, in one launch.
    pub fn add_partials(
        &self,
        turn: &Turn<'_>,
        sums: &[PartialSums],
        splits: usize,
        width: usize,
    ) -> Result<()> {
        let [first, second] = [0, 1].map(|index| sums.get(index).copied().unwrap_or_default());
        let grid = Grid::new([width.div_ceil(WARP), sums.len(), 1], WARP * splits.div_ceil(8).clamp(1, 32));
        self.0[0].add_partials.launch(turn, grid, (first, second, splits, width))
    }
}
