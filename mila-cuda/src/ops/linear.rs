//! Linear: one cuBLAS GEMM forward and two backward, or in decoding one GEMV kernel with a fused epilogue.

use anyhow::{Result, ensure};
use mila_core::backend::Workspace;
use mila_core::ops::{Epilogue, LinearGrads, LinearOp, LinearSpec};
use mila_core::{Shape, Tensor, Weights};

use super::epilogue::{
    Activate, ActivationBackward, ColumnSums, EpilogueArguments, EpilogueKernels, FewRows, FewRowsMatmul,
};
use super::{AnyWeights, Elementwise, ResidualAdd};
use crate::gpu::Gpu;
use crate::kernel::{In, Out};

/// With more rows than this, tensor cores beat reading float weights from the cache once for each row.
const FEW_ROWS: usize = 4;
/// The limit is higher for quantized weights, since cuBLAS needs them dequantized first.
const FEW_ROWS_QUANTIZED: usize = 16;

pub struct Linear {
    gpu: Gpu,
    spec: LinearSpec,
    elementwise: Elementwise,
    epilogue_kernels: EpilogueKernels,
    few_rows: Option<FewRows>,
    bias_sums: ColumnSums,
}

impl Linear {
    pub fn new(gpu: Gpu, spec: &LinearSpec, input: Shape, workspace: &mut Workspace) -> Result<Self> {
        let LinearSpec { inputs, outputs, .. } = *spec;
        Ok(Self {
            elementwise: Elementwise::for_weights(&gpu, workspace, inputs * outputs)?,
            epilogue_kernels: EpilogueKernels::new(&gpu, &[inputs, outputs, outputs / 2])?,
            few_rows: FewRows::if_useful(&gpu, workspace, &[inputs])?,
            bias_sums: ColumnSums::new(input.rows(), outputs, workspace),
            spec: *spec,
            gpu,
        })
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
                fused.activated = gpu.write(activated, rows * outputs / spec.fan())?;
                fused.activate = Activate::new(spec)?;
            }
        }
        let limit = if weight.code_bits().is_some() { FEW_ROWS_QUANTIZED } else { FEW_ROWS };
        if let Some(few_rows) = self.few_rows
            && rows <= limit
        {
            let weights = AnyWeights::new(gpu, weight, outputs, inputs)?;
            let matmul = FewRowsMatmul {
                input,
                repeat: 1,
                weights,
                choices: In::default(),
                rows,
                depth: inputs,
                columns: outputs,
            };
            return few_rows.multiply(&turn, matmul, fused);
        }

        let weight = self.elementwise.operand(gpu, weight, outputs, inputs)?;
        turn.multiply(
            gpu.matrix(input, rows, inputs),
            weight.transposed(),
            gpu.matrix(output, rows, outputs),
            false,
        )?;
        let has_residual = fused.residual != In::default();
        if !has_residual && !fused.bias.is_present() {
            fused.summed = Out::default();
        }
        if fused.summed != Out::default() || fused.activated != Out::default() {
            self.epilogue_kernels.forward(&turn, output.into(), fused, rows, outputs)?;
        }
        if has_residual {
            let EpilogueArguments { bias, residual, .. } = fused;
            turn.offer_residual_add(ResidualAdd { output, bias, residual, shape: [rows, outputs] });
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
        let shape = input.shape();
        let turn = gpu.turn()?;
        let rows = shape.rows();
        let input = gpu.read(input, rows * inputs)?;
        let output_grad = gpu.read(output_grad, rows * outputs)?;
        let stride = inputs * grads.through.map_or(1, |(spec, _)| spec.fan());
        let (input_grad, add) = gpu.deliver(grads.input, shape.with_width(stride))?;
        ensure!(
            add == 0 || grads.through.is_none(),
            "a gradient that passes through an activation must be overwritten"
        );

        let grad = gpu.matrix(output_grad, rows, outputs);
        let weight = self.elementwise.operand(gpu, weight, outputs, inputs)?;
        turn.multiply(grad, weight, gpu.matrix(input_grad, rows, stride).columns(0..inputs), add != 0)?;
        if let Some((spec, pre_activation)) = grads.through {
            let tensors = ActivationBackward {
                activate: Activate::new(spec)?,
                input: gpu.read(pre_activation, rows * stride)?,
                output_grad: input_grad.into(),
                stride,
                input_grad,
                add: 0,
            };
            self.epilogue_kernels.backward(&turn, tensors, rows, inputs)?;
        }
        if let Some(weight_grad) = grads.weight {
            let weight_grad = gpu.grad(weight_grad, outputs, inputs)?;
            turn.multiply(grad.transposed(), gpu.matrix(input, rows, inputs), weight_grad, true)?;
        }
        if let Some(bias_grad) = grads.bias {
            self.epilogue_kernels.add_columns(gpu, output_grad, rows, &self.bias_sums, bias_grad)?;
        }
        Ok(())
    }
}
