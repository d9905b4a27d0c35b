//! Calling an operation: the checks around its code, and where its outputs come from.

use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Context as _, Result, anyhow, ensure};

use super::{Call, Context, Operation, TensorSpec, record};
use crate::ops::mark;
use crate::workspace::Workspace;
use crate::{DType, Device, OperationKind, Shape, Slot, Tensor};

/// What [`dispatch`] takes and gives: a tensor, or in a trace only its spec.
#[derive(Clone, Debug)]
pub struct Operand {
    spec: TensorSpec,
    tensor: Option<Tensor>,
}

impl Operand {
    /// Its dimensions and dtype.
    pub fn spec(&self) -> &TensorSpec {
        &self.spec
    }

    /// Its values, which a traced call does not have.
    pub fn tensor(&self) -> Result<&Tensor> {
        let spec = &self.spec;
        self.tensor.as_ref().with_context(|| format!("{spec} has no storage; use it only within `trace`"))
    }
}

impl From<&Tensor> for Operand {
    fn from(tensor: &Tensor) -> Self {
        Self { spec: tensor.into(), tensor: Some(tensor.clone()) }
    }
}

impl From<TensorSpec> for Operand {
    fn from(spec: TensorSpec) -> Self {
        Self { spec, tensor: None }
    }
}

impl From<&Operand> for Operand {
    fn from(operand: &Operand) -> Self {
        operand.clone()
    }
}

/// Runs `op` on new outputs, which start as zeros. Within [`trace`](super::trace) it only records the call, and
/// the inputs need no storage.
pub fn dispatch<const I: usize, const O: usize>(
    op: &impl Operation<I, O>,
    inputs: [impl Into<Operand>; I],
) -> Result<[Operand; O]> {
    let inputs: [Operand; I] = inputs.map(Into::into);
    let specs = inputs.each_ref().map(|input| input.spec.clone());
    let wanted = shapes(op, &specs)?;
    if traced(op, "", &specs, &wanted)? {
        return Ok(wanted.map(Operand::from));
    }
    let tensors = guard(op, || try_map(inputs.each_ref(), Operand::tensor))?;
    Ok(execute(op, tensors)?.each_ref().map(Operand::from))
}

/// Like [`dispatch`] without allocating, for a layer: the outputs are fitted and keep their contents, so `op`
/// may add to them. One with a symbol in its rule keeps its shape. `scratch` comes from the layer's planner.
pub fn dispatch_into<const I: usize, const O: usize>(
    op: &impl Operation<I, O>,
    inputs: [&Tensor; I],
    mut outputs: [&mut Tensor; O],
    scratch: Option<&Slot>,
) -> Result<()> {
    let specs = inputs.map(TensorSpec::from);
    let wanted = shapes(op, &specs)?;
    guard(op, || {
        for (output, spec) in outputs.iter_mut().zip(&wanted) {
            if !spec.has_symbol() {
                output.fit(spec.largest()?)?;
            }
        }
        Ok(())
    })?;
    if traced(op, "", &specs, &wanted)? {
        return Ok(());
    }
    execute_into(op, inputs, outputs, &wanted, scratch)
}

/// Runs `op` on outputs that are fitted to what its rule gave, whether or not this thread is tracing.
pub(crate) fn execute_into<const I: usize, const O: usize>(
    op: &impl Operation<I, O>,
    inputs: [&Tensor; I],
    outputs: [&mut Tensor; O],
    wanted: &[TensorSpec; O],
    scratch: Option<&Slot>,
) -> Result<()> {
    guard(op, || {
        let lend = |shape| {
            scratch
                .context("it needs scratch; pass the `Slot` that `Planner::scratch_for` gives")?
                .fresh(shape)
        };
        let shape = scratch_shape(op, &inputs.map(TensorSpec::from))?;
        compute(op, inputs, outputs, wanted, shape.map(lend).transpose()?)
    })
}

/// Runs `op` on new outputs and scratch, whether or not this thread is tracing.
pub(crate) fn execute<const I: usize, const O: usize>(
    op: &impl Operation<I, O>,
    inputs: [&Tensor; I],
) -> Result<[Tensor; O]> {
    let specs = inputs.map(TensorSpec::from);
    let wanted = shapes(op, &specs)?;
    guard(op, || {
        let device = first_device(&inputs)?;
        let mut outputs =
            try_map(wanted.each_ref(), |spec| Tensor::zeros(spec.largest()?, spec.dtype(), device))?;
        let scratch = scratch_shape(op, &specs)?.map(|shape| Tensor::zeros(shape, real(&specs), device));
        compute(op, inputs, outputs.each_mut(), &wanted, scratch.transpose()?)?;
        Ok(outputs)
    })
}

fn compute<const I: usize, const O: usize>(
    op: &impl Operation<I, O>,
    inputs: [&Tensor; I],
    mut outputs: [&mut Tensor; O],
    wanted: &[TensorSpec; O],
    mut scratch: Option<Tensor>,
) -> Result<()> {
    let device = first_device(&inputs)?;
    let check = |outputs: &[&mut Tensor; O]| {
        for tensor in inputs.into_iter().chain(outputs.iter().map(|output| &**output)) {
            let here = tensor.device().shares_memory_with(device);
            ensure!(here, "{tensor:?} is not on {device} with the first input; move it with `to`");
        }
        for (spec, output) in wanted.iter().zip(outputs) {
            spec.admit(output)?;
        }
        Ok(())
    };
    check(&outputs)?;
    mark(OperationKind::Custom, None);
    // The operation may replace an output, so its tie to the workspace is taken off and put back afterwards.
    let loans = outputs.each_mut().map(|output| output.take_loan());
    let context = Context { device, scratch: scratch.as_mut() };
    let lent = outputs.each_mut().map(|t| &mut **t);
    if inputs.iter().any(|input| input.dtype() == DType::F64) {
        op.compute::<f64>(inputs, lent, context)?;
    } else {
        op.compute::<f32>(inputs, lent, context)?;
    }
    for (output, loan) in outputs.iter_mut().zip(loans) {
        output.set_loan(loan);
    }
    check(&outputs).context("`compute` changed an output")
}

/// The shape rule's result.
pub(crate) fn shapes<const I: usize, const O: usize>(
    op: &impl Operation<I, O>,
    inputs: &[TensorSpec; I],
) -> Result<[TensorSpec; O]> {
    guard(op, || op.output_shapes(inputs.clone()))
}

/// The largest outputs of a call in the forward pass of `module`, which a trace lists.
pub fn plan_outputs<const I: usize, const O: usize>(
    op: &impl Operation<I, O>,
    inputs: &[TensorSpec; I],
    module: &str,
) -> Result<[Shape; O]> {
    let outputs = shapes(op, inputs)?;
    traced(op, module, inputs, &outputs)?;
    guard(op, || try_map(outputs.each_ref(), TensorSpec::largest))
}

/// Reserves the scratch of a call.
pub fn plan_scratch<const I: usize, const O: usize>(
    op: &impl Operation<I, O>,
    inputs: &[TensorSpec; I],
    workspace: &mut Workspace,
) -> Result<Slot> {
    let shape = guard(op, || scratch_shape(op, inputs))?;
    Ok(shape.map_or(Slot::default(), |shape| workspace.scratch(real(inputs), shape)))
}

/// Records the call if this thread is tracing, and says whether it is.
fn traced<const I: usize, const O: usize>(
    op: &impl Operation<I, O>,
    module: &str,
    inputs: &[TensorSpec; I],
    outputs: &[TensorSpec; O],
) -> Result<bool> {
    record(|| guard(op, || Ok(Call::new(module, op.name(), inputs, outputs, op.flops(inputs)))))
}

fn scratch_shape<const I: usize, const O: usize>(
    op: &impl Operation<I, O>,
    inputs: &[TensorSpec; I],
) -> Result<Option<Shape>> {
    let shape = TensorSpec::new([op.scratch(inputs)], real(inputs)).largest().context("its scratch")?;
    Ok((shape.elements() > 0).then_some(shape))
}

/// The dtype of `compute`'s `T`.
fn real(inputs: &[TensorSpec]) -> DType {
    if inputs.iter().any(|input| input.dtype() == DType::F64) { DType::F64 } else { DType::F32 }
}

fn first_device<'a>(inputs: &[&'a Tensor]) -> Result<&'a Device> {
    inputs.first().map(|input| input.device()).context("an operation needs an input to take its device from")
}

/// Maps an array, and stops at the first error. Unlike `array::map`, it allocates.
fn try_map<A, B, const N: usize>(items: [A; N], work: impl FnMut(A) -> Result<B>) -> Result<[B; N]> {
    let mapped = items.into_iter().map(work).collect::<Result<Vec<_>>>()?;
    Ok(mapped.try_into().unwrap_or_else(|_| unreachable!("there is one result for each item")))
}

/// Runs `work`, and names `op` in its error or panic.
pub(crate) fn guard<R, const I: usize, const O: usize>(
    op: &impl Operation<I, O>,
    work: impl FnOnce() -> Result<R>,
) -> Result<R> {
    catch(work).with_context(|| catch(|| Ok(format!("`{}`", op.name()))).unwrap_or("an operation".into()))
}

/// Runs a user's code, and turns its panic into an error.
pub fn catch<R>(work: impl FnOnce() -> Result<R>) -> Result<R> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Err(anyhow!("it panicked: {}", text.unwrap_or("no message")))
    })
}
