//! Linear: one cuBLAS GEMM forward and two backward, or in decoding one kernel for few rows.

use std::sync::Arc;

use anyhow::{Result, ensure};
use mila_core::backend::Workspace;
use mila_core::ops::{Epilogue, LinearGrads, LinearOp, LinearSpec, Through};
use mila_core::{DType, Mode, Shape, Slot, Tensor, Weights};

use super::bias_sums::{BiasSums, Partials};
use super::epilogue::{
    Activate, ActivationBackward, EpilogueArguments, EpilogueKernels, PartialSums, splits,
};
use super::few_rows::{FewRows, FewRowsMatmul};
use super::fusion::{Fusable, ResidualAdd};
use super::operand::Operand;
use crate::gpu::{Gpu, fresh};
use crate::kernel::{In, Out};
use crate::self_check::Fast;

pub struct Linear {
    gpu: Gpu,
    spec: LinearSpec,
    operand: Operand,
    epilogue_kernels: EpilogueKernels,
    few_rows: Option<FewRows>,
    bias_sums: Arc<BiasSums>,
    /// Whether the backward pass of an activation before this layer leaves sums in `bias_sums`.
    leaves_sums: bool,
    /// `[splits, outputs]`: the bias's partial sums, if no other kernel has left them.
    partials: Slot,
}

impl Linear {
    pub fn new(gpu: Gpu, spec: &LinearSpec, input: Shape, workspace: &mut Workspace) -> Result<Self> {
        let LinearSpec { inputs, outputs, math } = *spec;
        let splits = splits(input.rows());
        // Every pass that is worth a graph has a matmul, so this is where graphs get their check.
        gpu.trusts(Fast::Graphs)?;
        Ok(Self {
            operand: Operand::new(&gpu, workspace, math, inputs * outputs)?,
            epilogue_kernels: EpilogueKernels::new(&gpu, &[inputs, outputs, outputs / 2])?,
            few_rows: FewRows::if_useful(&gpu, workspace, &[inputs], inputs.max(outputs))?,
            bias_sums: BiasSums::of(workspace, splits * 2 * inputs),
            leaves_sums: workspace.mode() == Mode::Training && gpu.trusts(Fast::BiasSums)?,
            partials: workspace.backward_scratch(DType::F32, [splits, outputs]),
            spec: *spec,
            gpu,
        })
    }

    fn bias_backward(&self, output_grad: &Tensor, bias_grad: &mut Tensor) -> Result<()> {
        let gpu = &self.gpu;
        let rows = output_grad.shape().rows();
        let outputs = self.spec.outputs;
        let turn = gpu.turn()?;
        let Partials { address, splits } = match self.bias_sums.find(output_grad) {
            Some(left) => left,
            None => {
                let partials = fresh(&self.partials, splits(rows) * outputs)?;
                let grad = gpu.read(output_grad, rows * outputs)?;
                self.epilogue_kernels.sum_columns(&turn, grad, partials, rows, outputs)?;
                Partials { address: partials.into(), splits: splits(rows) }
            }
        };
        let sums = PartialSums { partials: address, grad: gpu.write_as(DType::F32, bias_grad, outputs)? };
        self.epilogue_kernels.add_partials(&turn, &[sums], splits, outputs)
    }
}

impl LinearOp for Linear {
    fn forward(
        &mut self,
        input: &Tensor,
        weight: &Weights,
        bias: Option<&Tensor>,
        epilogue: Epilogue<'_>,
        output: &mut Tensor,
    ) -> Result<()> {
        let gpu = &self.gpu;
        let LinearSpec { inputs, outputs, .. } = self.spec;
        let rows = input.shape().rows();
        let input = gpu.read(input, rows * inputs)?;
        let output = gpu.write(output, rows * outputs)?;
        let turn = gpu.turn()?;
        let mut fused = EpilogueArguments {
            bias: gpu.stored(bias, outputs)?,
            summed: output,
            ..EpilogueArguments::default()
        };
        match epilogue {
            Epilogue::None => {}
            Epilogue::Residual(residual) => fused.residual = gpu.read(residual, rows * outputs)?,
            Epilogue::Activate(spec, activated) => {
                // The output stays as the GEMM leaves it, and `backward` adds the bias again.
                fused.summed = Out::default();
                fused.activated = gpu.write(activated, rows * outputs / spec.fan())?;
                fused.activate = Activate::new(spec)?;
            }
        }
        if let Some(few_rows) =
            self.few_rows.filter(|few_rows| few_rows.beats_cublas(weight, gpu.dtype, rows))
        {
            let matmul = FewRowsMatmul {
                input,
                repeat: 1,
                weights: weight,
                matrices: 1,
                choices: In::default(),
                rows,
                depth: inputs,
                columns: outputs,
            };
            return few_rows.multiply(gpu, matmul, fused);
        }

        let weight = self.operand.get(gpu, weight, outputs, inputs)?;
        turn.multiply(
            gpu.matrix(input, rows, inputs),
            weight.transposed(),
            gpu.matrix(output, rows, outputs),
            false,
        )?;
        let EpilogueArguments { bias, residual, activated, .. } = fused;
        let finish = || self.epilogue_kernels.forward(&turn, output.into(), fused, rows, outputs);
        if residual != In::default() {
            turn.offer(
                Fusable::ResidualAdd(ResidualAdd { output, bias, residual, shape: [rows, outputs] }),
                finish,
            )?;
        } else if bias.is_present() || activated != Out::default() {
            finish()?;
        }
        Ok(())
    }

    fn backward(
        &mut self,
        input: &Tensor,
        weight: &Weights,
        output_grad: &Tensor,
        grads: LinearGrads<'_>,
    ) -> Result<()> {
        let gpu = &self.gpu;
        let LinearSpec { inputs, outputs, .. } = self.spec;
        let turn = gpu.turn()?;
        let rows = input.shape().rows();
        let stride = inputs * grads.through.map_or(1, |through| through.activation.fan());
        let (target, add) = grads.input.open(input.shape().with_width(stride))?;
        ensure!(
            !add || grads.through.is_none(),
            "a gradient that passes through an activation must be overwritten"
        );
        let input = gpu.matrix(gpu.read(input, rows * inputs)?, rows, inputs);
        let grad = gpu.matrix(gpu.read(output_grad, rows * outputs)?, rows, outputs);
        let input_grad = gpu.write(target, rows * stride)?;

        // The bias goes first, as the activation's sums take the place of those that it may use.
        if let Some(bias_grad) = grads.bias {
            self.bias_backward(output_grad, bias_grad)?;
        }
        let weight = self.operand.get(gpu, weight, outputs, inputs)?;
        turn.multiply(grad, weight, gpu.matrix(input_grad, rows, stride).columns(0..inputs), add)?;
        if let Some(Through { activation, pre_activation, bias }) = grads.through {
            let tensors = ActivationBackward {
                activate: Activate::new(activation)?,
                input: gpu.read(pre_activation, rows * stride)?,
                bias: gpu.stored(bias, stride)?,
                output_grad: input_grad.into(),
                stride,
                input_grad,
                add: 0,
            };
            let leaves_sums = self.leaves_sums && bias.is_some();
            let partials =
                leaves_sums.then(|| self.bias_sums.for_kernel(target, splits(rows))).transpose()?;
            self.epilogue_kernels.backward(&turn, tensors, partials, rows, inputs)?;
        }
        if let Some(weight_grad) = grads.weight {
            turn.multiply(grad.transposed(), input, gpu.grad(weight_grad, outputs, inputs)?, true)?;
        }
        Ok(())
    }
}
