//! LayerNorm and RMSNorm, fused with the residual add before them and, in `backward`, with the one after.

use std::sync::Arc;

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use mila_core::backend::Workspace;
use mila_core::ops::{Affine, NormOp, NormSpec};
use mila_core::{DType, Gradient, Mode, Shape, Slot, Tensor};

use super::bias_sums::BiasSums;
use super::epilogue::{EpilogueKernels, PartialSums};
use super::fusion::{Fusable, RowNorm};
use crate::gpu::{Gpu, Stored, are_apart, fresh};
use crate::kernel::{Grid, In, Out, WARP, kernels};
use crate::self_check::Fast;

/// The largest block of `norm_backward`.
const MOST_THREADS: usize = 512;

kernels! {
    struct Kernels in "norm.cu" {
        norm_forward(In, Stored, In, Stored, Stored, Out, NormShape);
        norm_backward(In, Stored, In, In, Out, [Out; 3], NormShape);
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct NormShape {
    rows: usize,
    groups: usize,
    width: usize,
    offset: usize,
    stride: usize,
    epsilon: f32,
    centred: i32,
}

pub struct Norm {
    gpu: Gpu,
    spec: NormSpec,
    kernels: Kernels,
    epilogue_kernels: EpilogueKernels,
    takes_residual_add: bool,
    /// Where `backward` leaves its result's column sums. It does if it has a bias, as the layers before it then do too.
    bias_sums: Option<Arc<BiasSums>>,
    /// `[splits, width]`: the partial sums of the gain's gradient, and of the bias's.
    partials: [Slot; 2],
}

/// The blocks of `norm_backward` that share the groups, each of which leaves a row of partial sums. Narrow rows have
/// small blocks, so it takes more to fill a GPU. The number depends on the sizes alone, so the order of the sums does.
fn splits(groups: usize, width: usize) -> usize {
    groups.div_ceil(16).min(((3 << 18) / width).clamp(256, 4096))
}

impl Norm {
    pub fn new(gpu: Gpu, spec: &NormSpec, input: Shape, workspace: &mut Workspace) -> Result<Self> {
        let splits = splits(input.rows().saturating_mul(spec.groups), spec.width);
        let is_whole = spec.width == spec.stride;
        let leaves_sums =
            is_whole && spec.centred && workspace.mode() == Mode::Training && gpu.trusts(Fast::BiasSums)?;
        Ok(Self {
            kernels: Kernels::load(&gpu, gpu.variant(Fast::Norm, &[spec.width, spec.offset, spec.stride])?)?,
            epilogue_kernels: EpilogueKernels::new(&gpu, &[spec.width])?,
            takes_residual_add: is_whole && gpu.trusts(Fast::NormWithResidual)?,
            bias_sums: leaves_sums.then(|| BiasSums::of(workspace, splits * spec.width)),
            partials: [(); 2].map(|()| workspace.backward_scratch(DType::F32, [splits, spec.width])),
            spec: *spec,
            gpu,
        })
    }

    fn shape(&self, rows: usize) -> NormShape {
        let NormSpec { centred, epsilon, width, groups, offset, stride } = self.spec;
        NormShape { rows, groups, width, offset, stride, epsilon: epsilon as f32, centred: centred.into() }
    }

    /// `sum` becomes the input's gradient plus `addend`, which may be null or `sum` itself.
    fn run_backward(
        &self,
        input: &Tensor,
        gain: Option<&Tensor>,
        output_grad: &Tensor,
        grads: Affine<&mut Tensor>,
        addend: In,
        sum: &mut Tensor,
    ) -> Result<()> {
        let gpu = &self.gpu;
        let shape = self.shape(input.shape().rows());
        let turn = gpu.turn()?;
        let count = shape.rows * shape.stride;
        let width = shape.width;
        let splits = splits(shape.rows * shape.groups, width);
        let input = gpu.read(input, count)?;
        let output_grad = gpu.read(output_grad, count)?;
        let gain = gpu.stored(gain, width)?;
        let input_grad = gpu.write(sum, count)?;

        let bias_sums = self.bias_sums.as_ref().filter(|_| grads.bias.is_some());
        let mut partials = [Out::default(); 3];
        let mut sums = [PartialSums::default(); 2];
        let mut trained = 0;
        for (index, grad) in [grads.gain, grads.bias].into_iter().enumerate() {
            let Some(grad) = grad else { continue };
            partials[index] = fresh(&self.partials[index], splits * width)?;
            sums[trained] = PartialSums {
                partials: partials[index].into(),
                grad: gpu.write_as(DType::F32, grad, width)?,
            };
            trained += 1;
        }
        if let Some(bias_sums) = bias_sums {
            partials[2] = bias_sums.for_kernel(sum, splits)?;
        }
        let packs = width / self.kernels.lanes;
        let parts = packs.div_ceil(MOST_THREADS);
        let grid = Grid::new([splits, parts, 1], packs.div_ceil(parts).next_multiple_of(WARP));
        self.kernels.norm_backward.launch(
            &turn,
            grid,
            (input, gain, output_grad, addend, input_grad, partials, shape),
        )?;
        self.epilogue_kernels.add_partials(&turn, &sums[..trained], splits, width)
    }
}

impl NormOp for Norm {
    fn forward(&mut self, input: &Tensor, affine: Affine<&Tensor>, output: &mut Tensor) -> Result<()> {
        let gpu = &self.gpu;
        let shape = self.shape(input.shape().rows());
        let turn = gpu.turn()?;
        let count = shape.rows * shape.stride;
        let input = gpu.read(input, count)?;
        let output = gpu.write(output, count)?;
        let gain = gpu.stored(affine.gain, shape.width)?;
        let bias = gpu.stored(affine.bias, shape.width)?;
        let bytes = count * gpu.dtype.bytes();
        let rows = [shape.rows, shape.width];
        let add = turn.take_offer(|work| {
            let Fusable::ResidualAdd(add) = work else { return None };
            let is_own = self.takes_residual_add && In::from(add.output) == input && add.shape == rows;
            // The residual's workspace buffer has been released, so the output may overlap it.
            (is_own && are_apart((add.residual.0, bytes), (output.0, bytes))).then_some(add)
        });
        let launch = || {
            let add = add.unwrap_or_default();
            let arguments = (input, add.bias, add.residual, gain, bias, output, shape);
            self.kernels.norm_forward.launch(&turn, Grid::warps(shape.rows * shape.groups), arguments)
        };
        if add.is_some() || shape.width != shape.stride {
            return launch();
        }
        let NormSpec { centred, .. } = self.spec;
        let norm = RowNorm { input, output, shape: rows, gain, bias, epsilon: shape.epsilon, centred };
        turn.offer(Fusable::Norm(norm), launch)
    }

    fn backward(
        &mut self,
        input: &Tensor,
        gain: Option<&Tensor>,
        output_grad: &Tensor,
        grads: Affine<&mut Tensor>,
        input_grad: Gradient<'_>,
    ) -> Result<()> {
        let (sum, add) = input_grad.open(input.shape())?;
        let addend = if add { self.gpu.write(sum, input.shape().elements())?.into() } else { In::default() };
        self.run_backward(input, gain, output_grad, grads, addend, sum)
    }

    fn backward_onto(
        &mut self,
        input: &Tensor,
        gain: Option<&Tensor>,
        output_grad: &Tensor,
        grads: Affine<&mut Tensor>,
        addend: &Tensor,
        sum: &mut Tensor,
    ) -> Result<()> {
        if self.spec.groups * self.spec.width != self.spec.stride {
            // The kernel leaves the other columns alone.
            sum.copy_from(addend)?;
        }
        sum.fit(input.shape())?;
        let addend = self.gpu.read(addend, input.shape().elements())?;
        self.run_backward(input, gain, output_grad, grads, addend, sum)
    }
}
