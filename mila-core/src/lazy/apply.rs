//! A user's operation as a node.

use std::any::Any;
use std::sync::{Arc, OnceLock, Weak};

use anyhow::{Context, Result, ensure};

use super::{Kind, LazyTensor, Node, realize_many, tape};
use crate::custom::{Operation, TensorSpec, execute, execute_into, guard, plan_scratch, shapes};
use crate::workspace::Workspace;
use crate::{Slot, Tensor};

/// One call of a user's operation, whatever its type.
pub(super) trait Apply: Any + Send + Sync {
    fn name(&self) -> &str;

    fn output_count(&self) -> usize;

    fn treats_tokens_alone(&self) -> bool;

    /// Computes new outputs, stores each in its node if that is still alive, and returns their total bytes.
    fn settle(&self, inputs: &[Tensor]) -> Result<usize>;

    /// Outside a trace, the nodes of its outputs.
    fn nodes(&self) -> &OnceLock<Vec<Weak<Node>>>;

    fn plan_scratch(&self, workspace: &mut Workspace) -> Result<Slot>;

    /// Computes into outputs that are fitted already.
    fn run_into(&self, inputs: &[Tensor], outputs: &mut [Option<Tensor>], scratch: &Slot) -> Result<()>;

    /// Applies its rule. `node` is its first output, and `found` gets each input that has a gradient, with that.
    fn gradients(
        &self,
        node: &LazyTensor,
        output_grad: &dyn Fn(usize) -> Option<LazyTensor>,
        found: &mut dyn FnMut(&LazyTensor, LazyTensor) -> Result<()>,
    ) -> Result<()>;
}

struct Application<Op, const I: usize, const O: usize> {
    op: Op,
    inputs: [TensorSpec; I],
    outputs: [TensorSpec; O],
    nodes: OnceLock<Vec<Weak<Node>>>,
}

impl<Op: Operation<I, O> + Send + Sync + 'static, const I: usize, const O: usize> Apply
    for Application<Op, I, O>
{
    fn name(&self) -> &str {
        self.op.name()
    }

    fn output_count(&self) -> usize {
        O
    }

    fn treats_tokens_alone(&self) -> bool {
        self.op.treats_tokens_alone()
    }

    fn settle(&self, inputs: &[Tensor]) -> Result<usize> {
        let tensors = execute(&self.op, std::array::from_fn(|index| &inputs[index]))?;
        let bytes = tensors.iter().map(Tensor::bytes).sum();
        for (node, tensor) in self.nodes.get().into_iter().flatten().zip(tensors) {
            if let Some(node) = node.upgrade() {
                node.settle(tensor);
            }
        }
        Ok(bytes)
    }

    fn nodes(&self) -> &OnceLock<Vec<Weak<Node>>> {
        &self.nodes
    }

    fn plan_scratch(&self, workspace: &mut Workspace) -> Result<Slot> {
        plan_scratch(&self.op, &self.inputs, workspace)
    }

    fn run_into(&self, inputs: &[Tensor], outputs: &mut [Option<Tensor>], scratch: &Slot) -> Result<()> {
        // As new outputs do, they start as zeros.
        for output in outputs.iter_mut().flatten() {
            output.clear()?;
        }
        let mut outputs = outputs.iter_mut().flatten();
        let outputs = std::array::from_fn(|_| outputs.next().expect("each output has a buffer"));
        let inputs = std::array::from_fn(|index| &inputs[index]);
        execute_into(&self.op, inputs, outputs, &self.outputs, Some(scratch))
    }

    fn gradients(
        &self,
        node: &LazyTensor,
        output_grad: &dyn Fn(usize) -> Option<LazyTensor>,
        found: &mut dyn FnMut(&LazyTensor, LazyTensor) -> Result<()>,
    ) -> Result<()> {
        let inputs: [LazyTensor; I] =
            std::array::from_fn(|index| node.0.input(index).expect("a tracked node keeps its inputs"));
        let output_grads: [LazyTensor; O] = std::array::from_fn(|index| {
            let spec = &self.outputs[index];
            let zeros = || node.constant(0.0, spec.shape().unwrap_or_default(), spec.dtype()).in_floats();
            output_grad(index).unwrap_or_else(zeros)
        });
        guard(&self.op, || {
            let gradients = self.op.gradients(inputs.each_ref(), output_grads.each_ref())?;
            for (index, (input, gradient)) in inputs.iter().zip(gradients).enumerate() {
                let Some(gradient) = gradient else { continue };
                ensure!(
                    gradient.shape() == input.shape(),
                    "its rule gives a gradient of {} for input {index}, which is {}",
                    gradient.shape(),
                    input.shape()
                );
                found(input, gradient)?;
            }
            Ok(())
        })
    }
}

impl LazyTensor {
    /// The outputs of an operation of your own, which runs once for all of them. If the size of one depends on
    /// the data, it runs now.
    pub fn apply<const I: usize, const O: usize>(
        op: impl Operation<I, O> + Send + Sync + 'static,
        inputs: [&Self; I],
    ) -> Result<[Self; O]> {
        let first = inputs.first().context("an operation needs an input to take its device from")?;
        for input in inputs {
            first.expect_beside(input)?;
        }
        let given = inputs.map(|input| TensorSpec::new(input.shape().iter(), input.dtype()));
        let mut specs = shapes(&op, &given)?;
        let mut computed = None;
        if specs.iter().flat_map(TensorSpec::dims).any(|dim| dim.number().is_none()) {
            realize_many(inputs)?;
            let tensors = inputs.iter().map(|input| input.realize()).collect::<Result<Vec<_>>>()?;
            let outputs = execute(&op, std::array::from_fn(|index| &tensors[index]))?;
            specs = outputs.each_ref().map(TensorSpec::from);
            computed = Some(outputs);
        }
        let mut kinds = [(Default::default(), first.dtype()); O];
        for (kind, spec) in kinds.iter_mut().zip(&specs) {
            *kind = (spec.shape()?, spec.dtype());
        }
        let application =
            tape::share(Application { op, inputs: given, outputs: specs, nodes: OnceLock::new() });
        let mut head: Option<Self> = None;
        let outputs: [Self; O] = std::array::from_fn(|index| {
            let (shape, dtype) = kinds[index];
            match &head {
                Some(head) => head.derive(Kind::Sibling(index), shape, dtype, &[head]),
                None => head
                    .insert(first.derive(Kind::Custom(application.clone()), shape, dtype, &inputs))
                    .clone(),
            }
        });
        if !tape::is_recording() {
            application
                .nodes()
                .get_or_init(|| outputs.iter().map(|output| Arc::downgrade(&output.0)).collect());
        }
        for (output, tensor) in outputs.iter().zip(computed.into_iter().flatten()) {
            output.0.settle(tensor);
        }
        Ok(outputs)
    }
}
