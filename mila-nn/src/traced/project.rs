//! A formula's matmul with a weight that may be quantized.

use anyhow::{Result, bail, ensure};
use mila_core::lazy::LazyTensor;
use mila_core::ops::{GroupedLinearSpec, Math, Op};
use mila_core::quantize::Format;
use mila_core::{Gradient, Mode, Position, Tensor};

use super::Trace;
use crate::{Layer, Module, Parameter};

impl Trace<'_> {
    /// Multiplies each group's columns by that group's matrix, as a convolution does.
    ///
    /// If the weight is [quantizable](Parameter::quantizable), inference runs on the quantized kernels as the profile
    /// says, and training sees the rounded weight.
    ///
    /// # Shapes
    ///
    /// - `weight`: `[groups, outputs, inputs]`
    /// - `columns`: `[batch, groups, inputs, length]`
    /// - the result: `[batch, groups, outputs, length]`
    pub fn project(&self, weight: &Parameter, columns: &LazyTensor) -> Result<LazyTensor> {
        self.index_of(weight)?;
        let shape = weight.spec().shape;
        let [groups, outputs, inputs] = shape.unpack()?;
        let [batch, given_groups, given_inputs, length] = columns.shape().unpack()?;
        ensure!(
            [given_groups, given_inputs] == [groups, inputs],
            "a weight of {shape} takes columns of [batch, {groups}, {inputs}, length], got {}",
            columns.shape()
        );
        let mut math = Math::default();
        let uses_integers = self.ask(|planner| {
            let is_integer = |format: Option<Format>| format.and_then(Format::integers).is_some();
            let formats = weight.formats();
            if planner.mode() == Mode::Training {
                ensure!(
                    !is_integer(formats.forward_math) && !is_integer(formats.backward_math),
                    "it has integer math only in inference; to train it, clear its `forward_math` and `backward_math`"
                );
                return Ok(false);
            }
            math = planner.math(weight, batch * length)?;
            Ok(math.forward.is_some() || is_integer(weight.storage()))
        })?;
        if uses_integers {
            let rows = columns.permute(&[1, 0, 3, 2])?.flatten(1, 2)?;
            let op = Op::new(GroupedLinearSpec { groups, inputs, outputs, math });
            let index = self.callee(
                || Ok(("matmul".into(), Box::new(Quantized { weight: weight.clone(), op }))),
                &rows,
            )?;
            return self.through(index, &rows)?.unflatten(1, &[batch, length])?.permute(&[1, 0, 3, 2]);
        }
        let matrices = self.parameter(weight)?;
        // A matmul of one row would spend its time on packing.
        if outputs == 1 {
            (matrices.transpose(1, 2)? * columns)?.sum_over(&[2])
        } else {
            matrices.matmul(columns)
        }
    }
}

/// A stack of matmuls for inference: `[groups, rows, inputs]` gives `[groups, rows, outputs]`.
#[derive(Clone, Module)]
#[module(chain(op))]
struct Quantized {
    weight: Parameter,
    op: Op<GroupedLinearSpec>,
}

impl Layer for Quantized {
    fn forward(&mut self, input: &Tensor, output: &mut Tensor) -> Result<()> {
        self.op.forward(input, output)?.forward(input, &self.weight.packed()?, output)
    }

    fn backward(&mut self, _: &Tensor, _: &Tensor, _: Gradient<'_>) -> Result<()> {
        bail!("built for evaluation; build for training to call `backward`")
    }

    fn decode_at(&mut self, input: &Tensor, output: &mut Tensor, _: &mut Position<'_>) -> Result<()> {
        self.forward(input, output)
    }
}
