//! A user's operation as a node.

use std::sync::{Arc, OnceLock, Weak};

use anyhow::{Context, Result};

use super::{Kind, LazyTensor, Node, realize_many};
use crate::Tensor;
use crate::custom::{Operation, TensorSpec, execute, shapes};

type Compute = dyn Fn(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync;

/// One call, which the nodes of all its outputs share.
pub(super) struct Application {
    compute: Box<Compute>,
    outputs: OnceLock<Vec<Weak<Node>>>,
}

impl Application {
    /// Computes the outputs, stores each in its node if that is still alive, and returns their total bytes.
    pub fn run(&self, inputs: &[Tensor]) -> Result<usize> {
        let tensors = (self.compute)(inputs)?;
        let bytes = tensors.iter().map(Tensor::bytes).sum();
        for (node, tensor) in self.outputs.get().into_iter().flatten().zip(tensors) {
            if let Some(node) = node.upgrade() {
                node.settle(tensor);
            }
        }
        Ok(bytes)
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
        let specs = shapes(&op, &inputs.map(|input| TensorSpec::new(input.shape().iter(), input.dtype())))?;
        let compute = move |tensors: &[Tensor]| execute(&op, std::array::from_fn(|index| &tensors[index]));
        if specs.iter().flat_map(TensorSpec::dims).any(|dim| dim.number().is_none()) {
            realize_many(inputs)?;
            let tensors = inputs.iter().map(|input| input.realize()).collect::<Result<Vec<_>>>()?;
            return Ok(compute(&tensors)?.map(Self::from));
        }
        let shapes = specs.iter().map(TensorSpec::shape).collect::<Result<Vec<_>>>()?;
        let compute = Box::new(move |tensors: &[Tensor]| compute(tensors).map(Vec::from));
        let call = Arc::new(Application { compute, outputs: OnceLock::new() });
        let outputs: [Self; O] = std::array::from_fn(|index| {
            first.derive(Kind::Custom(call.clone()), shapes[index], specs[index].dtype(), &inputs)
        });
        call.outputs.get_or_init(|| outputs.iter().map(|output| Arc::downgrade(&output.0)).collect());
        Ok(outputs)
    }
}
