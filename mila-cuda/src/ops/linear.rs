//! Linear: three products on cuBLAS, or in decoding one kernel with its epilogue.

use anyhow::{Result, ensure};
use mila_core::backend::Workspace;
use mila_core::ops::{Epilogue, LinearGrads, LinearOp, LinearSpec};
use mila_core::{Shape, Tensor, Weights};

use super::epilogue::{Activate, ColumnSums, FewRows, Finish, Finishers};
use super::{AnyWeights, Elementwise, ResidualAdd};
use crate::gpu::Gpu;
use crate::kernel::{In, Out};

/// Past this, tensor cores beat reading the weights from the cache once for each row: for float weights, and for
/// quantized ones, which they need converted first.
const FEW_ROWS: [usize; 2] = [4, 16];

pub struct Linear {
    gpu: Gpu,
    spec: LinearSpec,
    elementwise: Elementwise,
    finishers: Finishers,
    few_rows: Option<FewRows>,
    bias_sums: ColumnSums,
}

impl Linear {
    pub fn new(gpu: Gpu, spec: &LinearSpec, input: Shape, workspace: &mut Workspace) -> Result<Self> {
        let LinearSpec { inputs, outputs, .. } = *spec;
        Ok(Self {
            elementwise: Elementwise::for_weights(&gpu, workspace, inputs * outputs)?,
            finishers: Finishers::new(&gpu, &[inputs, outputs, outputs / 2])?,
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
        let mut finish = Finish { bias: gpu.stored(bias, outputs)?, summed: output, ..Finish::default() };
        match epilogue {
            Epilogue::None => {}
            Epilogue::Residual(residual) => finish.residual = gpu.read(residual, rows * outputs)?,
            Epilogue::Activate(spec, activated) => {
                finish.activated = gpu.write(activated, rows * outputs / spec.fan())?;
                finish.activate = Activate::new(spec)?;
            }
        }
        if let Some(few_rows) =
            self.few_rows.filter(|_| rows <= FEW_ROWS[usize::from(weight.code_bits().is_some())])
        {
            let weight = (AnyWeights::new(gpu, weight, outputs, inputs)?, In::default());
            return few_rows.multiply(&turn, (input, 1), weight, finish, [rows, inputs, outputs]);
        }

        let weight = self.elementwise.operand(gpu, weight, outputs, inputs)?;
        turn.multiply(
            gpu.matrix(input, rows, inputs),
            weight.transposed(),
            gpu.matrix(output, rows, outputs),
            false,
        )?;
        let has_residual = finish.residual != In::default();
        if !has_residual && !finish.bias.is_present() {
            finish.summed = Out::default();
        }
        if finish.summed != Out::default() || finish.activated != Out::default() {
            self.finishers.finish(&turn, output.into(), finish, rows, outputs)?;
        }
        if has_residual {
            let Finish { bias, residual, .. } = finish;
            turn.offer_residual_add(ResidualAdd { gemm: output, bias, residual, shape: [rows, outputs] });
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
        if let Some((spec, before)) = grads.through {
            let through = (Activate::new(spec)?, gpu.read(before, rows * stride)?);
            self.finishers.backward(
                &turn,
                through,
                (input_grad.into(), stride),
                (input_grad, 0),
                [rows, inputs],
            )?;
        }
        if let Some(weight_grad) = grads.weight {
            let weight_grad = gpu.grad(weight_grad, outputs, inputs)?;
            turn.multiply(grad.transposed(), gpu.matrix(input, rows, inputs), weight_grad, true)?;
        }
        grads
            .bias
            .map_or(Ok(()), |bias| self.finishers.add_columns(gpu, output_grad, rows, &self.bias_sums, bias))
    }
}
