//! Linear: one GEMM forward and two backward, with fused epilogues.

use anyhow::{Result, ensure};
use mila_core::backend::Workspace;
use mila_core::ops::{Epilogue, LinearGrads, LinearOp, LinearSpec, Through};
use mila_core::{Shape, Tensor, Weights};

use super::Widened;
use super::gradients::Gradients;
use crate::engine::Engine;
use crate::gemm::{Addend, Stack};
use crate::matrix::{Matrix, MatrixMut};
use crate::simd::{Simd, math::put};

pub struct Linear<S: Simd> {
    engine: Engine<S>,
    spec: LinearSpec,
    bias: Widened<S::T>,
    gradients: Gradients,
}

impl<S: Simd> Linear<S> {
    pub fn new(
        engine: Engine<S>,
        spec: &LinearSpec,
        input: Shape,
        workspace: &mut Workspace,
    ) -> Result<Self> {
        let bias = Widened::new(if workspace.has_storage() { spec.outputs } else { 0 });
        let gradients = Gradients::new(input.rows(), spec.outputs, spec.inputs, workspace);
        Ok(Self { engine, spec: *spec, bias, gradients })
    }
}

impl<S: Simd> LinearOp for Linear<S> {
    fn forward(
        &mut self,
        input: &Tensor,
        weight: &Weights,
        bias: Option<&Tensor>,
        epilogue: Epilogue<'_>,
        output: &mut Tensor,
    ) -> Result<()> {
        let s = self.engine.simd;
        let LinearSpec { inputs, outputs, math } = self.spec;
        let rows = input.shape().rows();
        let bias = self.bias.of(bias, outputs)?;
        let mut gemm = Stack::new::<S>(weight, 1, outputs, inputs)?.forward(
            0,
            Matrix::sized(input, rows, inputs)?,
            math,
        );
        gemm.addend = bias.map_or(Addend::Zero, |bias| Addend::Matrix(Matrix::repeat(bias, rows)));
        let output = MatrixMut::sized(output, rows, outputs)?;
        match epilogue {
            Epilogue::None => self.engine.thin_gemm(gemm, output),
            Epilogue::Residual(residual) => {
                // The microkernel adds the residual, and hides its loads. The bias is in the cache anyway.
                gemm.addend = Addend::Matrix(Matrix::sized(residual, rows, outputs)?);
                let add_bias = |_, cols: std::ops::Range<usize>, mut block: MatrixMut<'_, S::T>| {
                    let bias = &bias.unwrap_or_default()[cols];
                    s.run(
                        #[inline(always)]
                        || {
                            for row in 0..block.rows() {
                                put(s, block.row(row), bias, true);
                            }
                        },
                    );
                };
                self.engine.gemm(gemm, output, bias.map(|_| &add_bias as _));
            }
            Epilogue::Activate(spec, activated) => {
                let activated = MatrixMut::sized(activated, rows, outputs / spec.fan())?;
                self.engine.gemm_then_activation(
                    1,
                    &|group| group * rows,
                    &|_| gemm,
                    spec,
                    output,
                    activated,
                );
            }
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
        let LinearSpec { inputs, outputs, math } = self.spec;
        let shape = input.shape();
        let rows = shape.rows();
        let engine = &self.engine;
        let input = Matrix::sized(input, rows, inputs)?;
        let output_grad = Matrix::sized(output_grad, rows, outputs)?;

        let (input_grad, add) =
            grads.input.open(grads.through.map_or(shape, |through| through.pre_activation.shape()))?;
        ensure!(
            !add || grads.through.is_none(),
            "a gradient that passes through an activation must be overwritten"
        );
        let mut gemm = Stack::new::<S>(weight, 1, outputs, inputs)?.backward(0, output_grad, math);
        gemm.addend = Addend::output_if(add);
        let input_grad = MatrixMut::of(input_grad)?;
        // `forward` has put the bias into the pre-activation.
        if let Some(Through { activation: spec, pre_activation, .. }) = grads.through {
            let pre_activation = Matrix::sized(pre_activation, rows, inputs * spec.fan())?;
            engine.gemm_then_activation_backward(
                1,
                &|group| group * rows,
                &|_| gemm,
                spec,
                pre_activation,
                input_grad,
            );
        } else {
            engine.thin_gemm(gemm, input_grad);
        }

        if let Some(weight_grad) = grads.weight {
            self.gradients.of_weight(engine, output_grad, input, math.backward, weight_grad)?;
        }
        if let Some(bias_grad) = grads.bias {
            self.gradients.of_bias(engine, output_grad, inputs, bias_grad)?;
        }
        Ok(())
    }
}
