//! Activation functions, plain and gated. Linear and the experts use the same kernels as GEMM epilogues.

use std::ops::Range;

use anyhow::Result;
use mila_core::backend::Workspace;
use mila_core::ops::{ActivationOp, ActivationSpec};
use mila_core::{ActivationFunction, Gradient, Shape, Tensor};

use crate::engine::{Engine, RowBlocks, rows_per_task};
use crate::gemm::{self, Gemm, prefetch_row_ahead};
use crate::matrix::{Matrix, MatrixMut};
use crate::simd::{Floats, Simd, Vector, across, math};

/// `f(x)` and `f'(x)`. The one that a caller leaves unused is compiled out.
#[inline(always)]
fn evaluate<S: Floats>(s: S, function: ActivationFunction, x: S::V) -> (S::V, S::V) {
    let zero = s.zero();
    let one = s.constant(1.0);
    match function {
        ActivationFunction::Gelu => {
            let (cdf, density) = math::normal(s, x);
            (x * cdf, x.mul_add(density, cdf))
        }
        ActivationFunction::GeluTanh => {
            // (1 + tanh u) / 2 = sigmoid(2u), with 2u = x (a + b x^2).
            let a = 2.0 * std::f64::consts::FRAC_2_PI.sqrt();
            let b = 0.044715 * a;
            let (gate, slope) = math::sigmoid(s, x * (x * x).mul_add(s.constant(b), s.constant(a)));
            (x * gate, (x * slope).mul_add((x * x).mul_add(s.constant(3.0 * b), s.constant(a)), gate))
        }
        ActivationFunction::Relu => (x.at_least(zero), zero.if_below(x, one, zero)),
        ActivationFunction::ReluSquared => {
            let positive = x.at_least(zero);
            (positive * positive, positive + positive)
        }
        ActivationFunction::Silu => {
            let (gate, slope) = math::sigmoid(s, x);
            (x * gate, x.mul_add(slope, gate))
        }
        ActivationFunction::Sigmoid => math::sigmoid(s, x),
        ActivationFunction::Tanh => {
            let y = math::tanh(s, x);
            (y, one - y * y)
        }
        _ => unreachable!("`specialise` lists the functions"),
    }
}

/// Makes `$function` a constant within `$body`, so that each function gets a loop of its own.
macro_rules! specialise {
    ($function:ident, $body:expr) => {
        specialise!($function, $body, Gelu GeluTanh Relu ReluSquared Silu Sigmoid Tanh)
    };
    ($function:ident, $body:expr, $($name:ident)*) => {
        match $function {
            $(ActivationFunction::$name => {
                let $function = ActivationFunction::$name;
                $body
            })*
            other => unreachable!("the CPU has no kernel for {other:?}"),
        }
    };
}

/// An activation's input: `x`, and if it is gated, the `up` that `f(x)` multiplies.
#[derive(Clone, Copy)]
pub(super) struct Inputs<'a, T> {
    pub x: Matrix<'a, T>,
    pub up: Option<Matrix<'a, T>>,
}

impl<'a, T: mila_core::Element> Inputs<'a, T> {
    fn new(spec: ActivationSpec, input: Matrix<'a, T>) -> Self {
        let width = input.cols() / spec.fan();
        Self { x: input.columns(0..width), up: spec.gated.then(|| input.columns(width..2 * width)) }
    }

    fn block(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        Self { x: self.x.block(rows.clone(), cols.clone()), up: self.up.map(|up| up.block(rows, cols)) }
    }
}

#[inline(never)]
pub(super) fn activate<S: Simd>(
    s: S,
    function: ActivationFunction,
    inputs: Inputs<'_, S::T>,
    mut output: MatrixMut<'_, S::T>,
) {
    s.run(
        #[inline(always)]
        || {
            for row in 0..output.rows() {
                let x = inputs.x.row(row);
                let up = inputs.up.map(|up| up.row(row));
                let y = output.row(row);
                specialise!(function, {
                    across!(s, i in y.len(), {
                        let value = evaluate(s, function, s.load(x, i)).0;
                        s.store(y, i, if let Some(up) = up { value * s.load(up, i) } else { value });
                    });
                });
            }
        },
    );
}

/// Replaces the output's gradient, in `grad`, with the gradient of `x`. If gated, it also writes `up_grad`.
#[inline(never)]
pub(super) fn backward<S: Simd>(
    s: S,
    function: ActivationFunction,
    inputs: Inputs<'_, S::T>,
    mut grad: MatrixMut<'_, S::T>,
    mut up_grad: MatrixMut<'_, S::T>,
) {
    s.run(
        #[inline(always)]
        || {
            for row in 0..grad.rows() {
                let x = inputs.x.row(row);
                let up = inputs.up.map(|up| up.row(row));
                let grad = grad.row(row);
                let up_grad = up_grad.row(row);
                // The input was last seen in the forward pass, so it is far from the cache.
                prefetch_row_ahead(inputs.x, row);
                if let Some(up) = inputs.up {
                    prefetch_row_ahead(up, row);
                }
                specialise!(function, {
                    across!(s, i in grad.len(), {
                        let (value, slope) = evaluate(s, function, s.load(x, i));
                        let mut incoming = s.load(grad, i);
                        if let Some(up) = up {
                            s.store(up_grad, i, incoming * value);
                            incoming = incoming * s.load(up, i);
                        }
                        s.store(grad, i, incoming * slope);
                    });
                });
            }
        },
    );
}

impl<S: Simd> Engine<S> {
    fn activate(&self, spec: ActivationSpec, input: Matrix<'_, S::T>, output: MatrixMut<'_, S::T>) {
        let inputs = Inputs::new(spec, input);
        let width = output.cols();
        self.split(&mut RowBlocks(output, rows_per_task(width)), |(rows, block)| {
            activate(self.simd, spec.function, inputs.block(rows, 0..width), block);
        });
    }

    /// Writes a [`grouped_gemm`](Self::grouped_gemm) to `output`, and `f(output)` to `activated`.
    pub fn gemm_then_activation<'a>(
        &self,
        groups: usize,
        start: &(dyn Fn(usize) -> usize + Sync),
        gemm: &(dyn Fn(usize) -> Gemm<'a, S::T> + Sync),
        spec: ActivationSpec,
        mut output: MatrixMut<'_, S::T>,
        activated: MatrixMut<'_, S::T>,
    ) {
        if spec.gated {
            // A gate and its `up` fall to different tasks, so the activation can't be an epilogue.
            self.grouped_gemm(groups, start, gemm, output.reborrow(), None);
            return self.activate(spec, output.view(), activated);
        }
        let epilogue = |rows, cols, block: MatrixMut<'_, S::T>| {
            // SAFETY: each block is finished once, and blocks do not overlap.
            let target = unsafe { activated.claim(rows, cols) };
            activate(self.simd, spec.function, Inputs::new(spec, block.view()), target);
        };
        self.grouped_gemm(groups, start, gemm, output, Some(&epilogue));
    }

    /// Runs a [`grouped_gemm`](Self::grouped_gemm) that gives the gradient of `f(input)`. Its epilogue is the
    /// activation's backward pass, so `input_grad` gets the gradient of `input`.
    pub fn gemm_then_activation_backward<'a>(
        &self,
        groups: usize,
        start: &(dyn Fn(usize) -> usize + Sync),
        gemm: &(dyn Fn(usize) -> Gemm<'a, S::T> + Sync),
        spec: ActivationSpec,
        input: Matrix<'_, S::T>,
        input_grad: MatrixMut<'_, S::T>,
    ) {
        let inputs = Inputs::new(spec, input);
        let (grad, up_grad) = input_grad.split_columns(inputs.x.cols());
        let epilogue = |rows: Range<usize>, cols: Range<usize>, block: MatrixMut<'_, S::T>| {
            // SAFETY: each block is finished once, and blocks do not overlap.
            let up_grad =
                unsafe { up_grad.claim(rows.clone(), if spec.gated { cols.clone() } else { 0..0 }) };
            backward(self.simd, spec.function, inputs.block(rows, cols), block, up_grad);
        };
        self.grouped_gemm(groups, start, gemm, grad, Some(&epilogue));
    }
}

pub struct Activation<S> {
    engine: Engine<S>,
    spec: ActivationSpec,
}

impl<S: Simd> Activation<S> {
    pub fn new(engine: Engine<S>, spec: &ActivationSpec, _: Shape, _: &mut Workspace) -> Result<Self> {
        Ok(Self { engine, spec: *spec })
    }

    /// The output's rows and width. Without a gate a row may span several axes, as an image's lines are short.
    fn sizes(&self, input: Shape) -> [usize; 2] {
        const WIDE_ENOUGH: usize = 256;
        if self.spec.gated {
            return [input.rows(), input.width() / 2];
        }
        let width =
            input.iter().rfold(1, |width, size| if width < WIDE_ENOUGH { width * size } else { width });
        [input.elements() / width.max(1), width]
    }
}

impl<S: Simd> ActivationOp for Activation<S> {
    fn forward(&mut self, input: &Tensor, output: &mut Tensor) -> Result<()> {
        let [rows, width] = self.sizes(input.shape());
        let input = Matrix::sized(input, rows, width * self.spec.fan())?;
        self.engine.activate(self.spec, input, MatrixMut::sized(output, rows, width)?);
        Ok(())
    }

    fn backward(&mut self, input: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        const CHUNK: usize = 256;
        let s = self.engine.simd;
        let spec = self.spec;
        let (input_grad, add) = input_grad.open(input.shape())?;
        let [rows, width] = self.sizes(input.shape());
        let inputs = Inputs::new(spec, Matrix::sized(input, rows, width * spec.fan())?);
        let incoming = Matrix::<S::T>::sized(output_grad, rows, width)?;
        let input_grad = MatrixMut::sized(input_grad, rows, width * spec.fan())?;
        if !add {
            self.engine.split(&mut RowBlocks(input_grad, rows_per_task(width)), |(rows, target)| {
                let (mut grad, up_grad) = target.split_columns(width);
                gemm::copy(s, incoming.row_block(rows.clone()), grad.reborrow());
                backward(s, spec.function, inputs.block(rows, 0..width), grad, up_grad);
            });
            return Ok(());
        }
        self.engine.rows(
            input_grad,
            #[inline(always)]
            |row, target| {
                let mut grad = [bytemuck::Zeroable::zeroed(); CHUNK];
                let mut up_grad = grad;
                for cols in crate::matrix::pieces(0..width, CHUNK) {
                    let len = cols.len();
                    math::put(s, &mut grad[..len], &incoming.row(row)[cols.clone()], false);
                    let first = MatrixMut::new(&mut grad, 1, len);
                    let second = MatrixMut::new(&mut up_grad, 1, len);
                    backward(s, spec.function, inputs.block(row..row + 1, cols.clone()), first, second);
                    for (half, grad) in [&grad, &up_grad].into_iter().take(spec.fan()).enumerate() {
                        math::put(s, &mut target[half * width..][cols.clone()], grad, true);
                    }
                }
            },
        );
        Ok(())
    }
}
