//! What a module plans with.

use std::fmt;

use anyhow::{Result, bail, ensure};
use mila_core::backend::Workspace;
use mila_core::custom::{self, Call, Dim, Operation, TensorSpec, catch};
use mila_core::ops::{Math, Op, Spec};
use mila_core::quantize::{Format, Integers, Rounding};
use mila_core::{CacheLayout, DType, Device, Mode, OperationKind, SequenceState, Shape, Slot};

use crate::capture::Captures;
use crate::model::TeacherHead;
use crate::pass::Pass;
use crate::pattern::dotted;
use crate::{Formats, Module, Parameter, Tap, Usage};

/// In a matmul with a shorter side than this, rounding the operands would cost more than integers save.
const SHORTEST_ROUNDED_SIDE: usize = 96;

/// What [`Module::plan`] reserves memory and plans children with.
pub struct Planner {
    pub(crate) workspace: Workspace,
    pub(crate) cache: CacheLayout,
    pub(crate) pass: Pass,
    /// Whether dropout has its rate, or 0.
    pub(crate) drops: bool,
    pub(crate) recompute: bool,
    /// What large matmuls are rounded to where the profile is silent.
    pub(crate) default_math: Option<Integers>,
    pub(crate) captures: Captures,
    pub(crate) teacher: Option<TeacherHead>,
    /// Whether the module being planned gets a language model's tokens, of which none may see a later one.
    pub(crate) is_causal: bool,
    /// Whether a layer that a user wrote by hand has been planned. Nothing tells it the document boundaries.
    pub(crate) has_hand_written: bool,
    /// The module being planned. An error leaves it at the one that failed.
    pub(crate) path: String,
}

impl Planner {
    /// Where the module will run.
    pub fn device(&self) -> &Device {
        self.workspace.device()
    }

    /// The type of activations.
    pub fn dtype(&self) -> DType {
        self.workspace.dtype()
    }

    /// Whether the build is for training or for evaluation.
    pub fn mode(&self) -> Mode {
        self.workspace.mode()
    }

    /// Reserves a workspace buffer that `forward` writes and `backward` reads.
    pub fn saved(&mut self, shape: impl Into<Shape>) -> Slot {
        self.workspace.saved(self.dtype(), shape)
    }

    /// Reserves a workspace buffer that lasts for one call of this module.
    pub fn scratch(&mut self, shape: impl Into<Shape>) -> Slot {
        self.workspace.scratch(self.dtype(), shape)
    }

    /// Reserves scratch that only `backward` uses, and that an evaluation build leaves out.
    pub fn backward_scratch(&mut self, shape: impl Into<Shape>) -> Slot {
        self.workspace.backward_scratch(self.dtype(), shape)
    }

    /// Reserves a row of `width` elements for each sequence that is decoded, which `Position::state` then gives.
    pub fn sequence_state(&mut self, width: usize, dtype: DType) -> SequenceState {
        self.cache.add_state(width, dtype)
    }

    /// Like [`sequence_state`](Self::sequence_state), in a type that is fit for long sums.
    pub(crate) fn recurrent_state(&mut self, width: usize) -> SequenceState {
        self.sequence_state(width, if self.dtype() == DType::F64 { DType::F64 } else { DType::F32 })
    }

    /// Offers an activation for capture, as `name` within this module.
    pub fn tap(&mut self, name: &str) -> Tap {
        self.captures.offer(|| dotted(&self.path, name))
    }

    /// The spec of activations of this shape.
    pub fn spec(&self, shape: Shape) -> TensorSpec {
        TensorSpec::new(shape.iter(), self.dtype())
    }

    /// Says that `forward` calls `op`, so that a trace lists it. It checks the largest inputs against the shape
    /// rule, and gives the largest outputs.
    pub fn call<const I: usize, const O: usize>(
        &mut self,
        op: &impl Operation<I, O>,
        inputs: [TensorSpec; I],
    ) -> Result<[Shape; O]> {
        custom::plan_outputs(op, &inputs, &self.path)
    }

    /// The scratch that `op` asks for on its largest inputs, for `dispatch_into`.
    pub fn scratch_for<const I: usize, const O: usize>(
        &mut self,
        op: &impl Operation<I, O>,
        inputs: [TensorSpec; I],
    ) -> Result<Slot> {
        custom::plan_scratch(op, &inputs, &mut self.workspace)
    }

    /// Plans a child for `input` and gives its output's shape. Children share their scratch with each other.
    pub fn child(&mut self, name: &str, child: &mut dyn Module, input: Shape) -> Result<Shape> {
        let own = self.path.len();
        self.path.extend([if own == 0 { "" } else { "." }, name]);
        let is_causal = self.is_causal;
        if !child.instance().is_built_in() {
            self.has_hand_written = true;
            // What it gives its own children, and how it decodes with them, is up to it.
            self.is_causal = false;
        }
        self.workspace.enter();
        let output = catch(|| child.plan(input, self));
        self.workspace.leave();
        self.is_causal = is_causal;
        let output = output?;
        self.path.truncate(own);
        Ok(output)
    }

    /// The build's default math, if matmuls of `rows` rows with `weight` gain from it.
    fn default_math(&self, weight: &Parameter, rows: usize) -> Option<Integers> {
        let is_large =
            weight.spec().shape.iter().rev().take(2).all(|&side| side.min(rows) >= SHORTEST_ROUNDED_SIDE);
        // A router's choices hang on small differences.
        self.default_math.filter(|_| is_large && weight.usage() != Usage::Router)
    }

    /// How matmuls of `rows` rows with `weight` are done, or why the profile can't be served here.
    pub(crate) fn math(&self, weight: &Parameter, rows: usize) -> Result<Math> {
        let Formats { forward_math, backward_math, .. } = weight.formats();
        let device = self.device();
        let dtype = self.dtype();
        let training = self.mode() == Mode::Training;
        let serve = |field: &str, format: Option<Format>| match format {
            Some(Format::Integer(integers)) => {
                let bits = integers.bits();
                ensure!(
                    device.backend().has_integer_math(),
                    "`{field}` is int{bits}, and only the CPU has integer math; use `--device cpu`, or clear the field, as `--weights` does"
                );
                // Inference must not depend on a row's place in its batch.
                Ok(Some(if training { integers } else { Integers::new(bits, Rounding::Nearest)? }))
            }
            // Inference may be more exact than the field, as validation is beside mixed precision.
            Some(Format::Float(wanted))
                if wanted != dtype && (training || wanted.bytes() >= dtype.bytes()) =>
            {
                bail!(
                    "`{field}` is {wanted}, but this build computes in {dtype} on {device}; change the field, or `train.precision` on a GPU"
                )
            }
            Some(_) => Ok(None),
            None => Ok(self.default_math(weight, rows)),
        };
        let forward = serve("forward_math", forward_math)?;
        let backward = serve("backward_math", backward_math.filter(|_| training))?;
        Ok(Math { forward, backward, unpacks: training && weight.trains_packed() })
    }

    /// Builds an operation of the forward pass.
    pub(crate) fn operation<S: Spec>(&mut self, op: &mut Op<S>, input: Shape) -> Result<Shape> {
        let output = op.build(input, &mut self.workspace)?;
        let kind = op.spec.kind();
        custom::record(|| {
            let takes_ids = matches!(kind, OperationKind::Embedding | OperationKind::Lpe);
            let taken = TensorSpec::new(input.iter(), if takes_ids { DType::I32 } else { self.dtype() });
            let flops = Dim::of_number(op.spec.flops(input) as i128);
            Ok(Call::new(&self.path, &format!("{kind:?}"), &[taken], &[self.spec(output)], flops))
        })?;
        Ok(output)
    }
}

impl fmt::Debug for Planner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Planner")
            .field("module", &self.path)
            .field("device", self.device())
            .field("dtype", &self.dtype())
            .field("mode", &self.mode())
            .finish_non_exhaustive()
    }
}
