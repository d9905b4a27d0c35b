//! The cell in which a component keeps its operation, and the checks that every call passes.

use anyhow::{Context, Result, anyhow, ensure};

use super::Spec;
use super::timeline::mark;
use crate::workspace::Workspace;
use crate::{Mode, OperationInfo, OperationKind, Shape, Tensor};

/// A spec and, once built, the device's operation for it. A clone is not built.
pub struct Op<S: Spec> {
    /// The settings. Changes count from the next build.
    pub spec: S,
    built: Option<Built<S::Op>>,
}

struct Built<K: ?Sized> {
    op: Box<K>,
    /// The largest input that it was built for.
    capacity: Shape,
    info: OperationInfo,
}

impl<S: Spec> Op<S> {
    /// An operation that is not built yet.
    pub fn new(spec: S) -> Self {
        Self { spec, built: None }
    }

    /// Builds for inputs up to `input`, and gives the output's shape.
    pub fn build(&mut self, input: Shape, workspace: &mut Workspace) -> Result<Shape> {
        self.built = None;
        let kind = self.spec.kind();
        let device = workspace.device().clone();
        let output = self.spec.output(input).with_context(|| format!("{kind:?}"))?;
        ensure!(input.elements() > 0, "{kind:?}: can't build for the empty shape {input}");
        let before = workspace.requested_bytes();
        workspace.enter();
        let op = self.spec.create(device.backend(), input, workspace);
        workspace.leave();
        let info = OperationInfo::new(kind, self.spec.flops(input), workspace, before);
        self.built = Some(Built { op: op?, capacity: input, info });
        Ok(output)
    }

    /// The report of a built operation.
    pub fn info(&self) -> Option<&OperationInfo> {
        self.built.as_ref().map(|built| &built.info)
    }

    /// The operation, with no input to check.
    pub fn get(&mut self) -> Result<&mut S::Op> {
        let kind = self.spec.kind();
        mark(kind, Some(false));
        Ok(&mut self.built.as_mut().ok_or_else(|| not_built(kind))?.op)
    }

    /// Checks `input` against the build, and gives the operation and its output's shape.
    pub fn ready(&mut self, input: &Tensor) -> Result<(&mut S::Op, Shape)> {
        let kind = self.spec.kind();
        let shape = input.shape();
        mark(kind, None);
        let Built { op, capacity, info } = self.built.as_mut().ok_or_else(|| not_built(kind))?;
        let output = self.spec.output(shape).with_context(|| format!("{kind:?}"))?;
        ensure!(shape.elements() > 0, "{kind:?}: the input {shape} is empty");
        ensure!(shape.elements() <= capacity.elements(), too_large(kind, shape, *capacity));
        let here = &info.device;
        let there = input.device();
        ensure!(here.shares_memory_with(there), "{kind:?}: built on {here}, but the input is on {there}");
        Ok((op, output))
    }

    /// Like `ready`, and fits `output` for a forward pass.
    pub fn forward(&mut self, input: &Tensor, output: &mut Tensor) -> Result<&mut S::Op> {
        mark(self.spec.kind(), Some(false));
        let (op, shape) = self.ready(input)?;
        output.fit(shape)?;
        Ok(op)
    }

    /// Like `ready`, and checks the mode and `output_grad` for a backward pass.
    pub fn backward(&mut self, input: &Tensor, output_grad: &Tensor) -> Result<&mut S::Op> {
        let kind = self.spec.kind();
        let evaluating = self.info().is_some_and(|info| info.mode != Mode::Training);
        ensure!(!evaluating, "{kind:?}: built for evaluation; build for training to call `backward`");
        mark(kind, Some(true));
        let (op, shape) = self.ready(input)?;
        output_grad.expect_shape("an output gradient", shape).with_context(|| format!("{kind:?}"))?;
        Ok(op)
    }

    /// For whole sequences: the batch and the sequence must each be within the build.
    pub fn expect_sequences(&self, input: &Tensor) -> Result<()> {
        let kind = self.spec.kind();
        let shape = input.shape();
        let capacity = self.built.as_ref().ok_or_else(|| not_built(kind))?.capacity;
        let within = shape.iter().zip(&*capacity).take(2).all(|(got, most)| got <= most);
        ensure!(within || shape.len() != capacity.len(), too_large(kind, shape, capacity));
        Ok(())
    }
}

fn not_built(kind: OperationKind) -> anyhow::Error {
    anyhow!("{kind:?}: not built; call `build` with the largest input shape first")
}

fn too_large(kind: OperationKind, shape: Shape, capacity: Shape) -> anyhow::Error {
    anyhow!(
        "{kind:?}: the input {shape} is larger than the {capacity} it was built for; build again with more room"
    )
}

impl<S: Spec> Clone for Op<S> {
    fn clone(&self) -> Self {
        Self::new(self.spec.clone())
    }
}
