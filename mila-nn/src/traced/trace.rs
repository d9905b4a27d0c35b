//! What a formula gets its parameters, its children and earlier tokens from.

use std::any::type_name;
use std::cell::{Cell, RefCell};
use std::fmt;

use anyhow::{Context, Result, ensure};
use mila_core::lazy::LazyTensor;
use mila_core::lazy::tracing::{Call, Sink, emit, suspended};
use mila_core::{DType, Gradient, Mode, Position, Shape, Tensor};

use super::members::{Callee, Given, Members};
use crate::layer::with_leading_of;
use crate::{Dropout, Layer, Listing, Module, ModuleExt, Named, Parameter, Planner, Tap, limits};

const OTHER_STEPS: &str = "it takes other steps for this shape than for the one that it was built for";

const UNLISTED: &str =
    "is none of its fields, or is marked `#[module(skip)]`, so that would be neither trained nor saved";

/// Why a formula is being recorded.
pub(super) enum Purpose<'a> {
    /// For the first time.
    Build(&'a mut Planner),
    /// To run it on inputs of other shapes.
    Resize,
    /// To prove that it decodes. Its children prove that for themselves.
    Proof,
}

/// What a [`Formula`](super::Formula) gets its parameters, its children and earlier tokens from.
pub struct Trace<'a> {
    formula: &'a dyn Module,
    pub(super) members: RefCell<&'a mut Members>,
    purpose: RefCell<Purpose<'a>>,
    /// How many of the members' callees, states and answers this recording has come to.
    calls: Cell<usize>,
    states: Cell<usize>,
    answers: Cell<usize>,
}

fn next(count: &Cell<usize>) -> usize {
    count.replace(count.get() + 1)
}

impl Trace<'_> {
    /// The value of one of the formula's parameters or buffers. Floats have the input's type.
    pub fn parameter(&self, parameter: &Parameter) -> Result<LazyTensor> {
        let index = self.index_of(parameter)?;
        let members = &mut **self.members.borrow_mut();
        let member = &mut members.tensors[index];
        let node = member.node.get_or_insert_with(|| {
            let spec = parameter.spec();
            let index = Given::Tensor(index).index();
            let given =
                LazyTensor::given(index, spec.shape, spec.dtype, &members.device, member.has_gradient);
            if spec.dtype.is_float() { given.cast(members.arithmetic) } else { given }
        });
        Ok(node.clone())
    }

    /// Runs a child, which is one of the formula's fields, on its own kernels. It may be called several times.
    ///
    /// A child that is traced too can instead be fused with this layer: call its formula's `forward`.
    pub fn call(&self, child: &(dyn Layer + 'static), x: &LazyTensor) -> Result<LazyTensor> {
        let instance = child.instance();
        let offset = instance.address.wrapping_sub(self.formula.instance().address);
        let index = self.callee(
            || {
                let tree = Listing::of(self.formula);
                let field = tree.children.iter().find(|field| field.module.instance() == instance);
                let field =
                    field.with_context(|| format!("it calls a `{}` that {UNLISTED}", child.kind()))?;
                Ok((field.name.clone(), Named::boxed(dyn_clone::clone_box(child))))
            },
            x,
        )?;
        {
            let callee = &mut self.members.borrow_mut().callees[index];
            // The formula may have moved, but its fields have then moved with it, or are on the heap.
            let (first, first_offset) = *callee.origin.get_or_insert((instance, offset));
            let is_in_place = first.address == instance.address || first_offset == offset;
            ensure!(first.type_name == instance.type_name && is_in_place, OTHER_STEPS);
            callee.call.is_identity = instance.type_name == type_name::<Dropout>();
        }
        self.through(index, x)
    }

    /// Each token with those before it: `[batch, time, ..]` gives `[batch, time, taps, ..]`, in which tap `k` is the
    /// token `k` places back, or zeros before the start of its document. In decoding, the cache keeps them.
    pub fn window(&self, x: &LazyTensor, taps: usize) -> Result<LazyTensor> {
        limits::sizes(&[("taps", taps)])?;
        x.window(taps, self.state(x, taps - 1)?)
    }

    /// The linear recurrence `h[t] = decay[t] * h[t - 1] + x[t]` along the time of `[batch, time, ..]`, which starts
    /// from zeros in each document. `decay` broadcasts to `x`. In decoding, the cache keeps the last `h`.
    pub fn scan(&self, decay: &LazyTensor, x: &LazyTensor) -> Result<LazyTensor> {
        x.scan(decay, self.state(x, 1)?)
    }

    /// Whether the build is for training or for evaluation. A training build also validates, so choose values with
    /// [`if_training`](Self::if_training).
    pub fn mode(&self) -> Mode {
        self.members.borrow().mode
    }

    /// `training` in a training step, and `otherwise` in validation, evaluation and decoding.
    pub fn if_training(&self, training: &LazyTensor, otherwise: &LazyTensor) -> Result<LazyTensor> {
        let members = &mut **self.members.borrow_mut();
        if members.mode != Mode::Training {
            return Ok(otherwise.clone());
        }
        if let Purpose::Build(planner) = &mut *self.purpose.borrow_mut() {
            let mut flag = |value| planner.workspace.table(DType::I32, [], move |_| value);
            members.flags = Some([flag(0.0)?, flag(1.0)?]);
        }
        let flag =
            LazyTensor::given(Given::InStep.index(), Shape::default(), DType::I32, &members.device, false);
        flag.where_(training, otherwise)
    }

    /// Gives a buffer a new value after each forward pass of a training step. Within that pass, it has the old one.
    pub fn update(&self, buffer: &Parameter, value: &LazyTensor) -> Result<()> {
        let index = self.index_of(buffer)?;
        let members = &mut **self.members.borrow_mut();
        let member = &mut members.tensors[index];
        let spec = buffer.spec();
        let name = &member.name;
        ensure!(
            member.is_buffer,
            "`{name}` is trained, so it can't be updated too; mark it `#[module(buffer)]`"
        );
        ensure!(
            value.shape() == spec.shape,
            "`{name}` is {}, and can't become {}",
            spec.shape,
            value.shape()
        );
        if members.mode != Mode::Training {
            return Ok(());
        }
        if let Purpose::Build(planner) = &mut *self.purpose.borrow_mut() {
            ensure!(member.before.is_none(), "`{name}` is updated twice; give it its last value once");
            member.before = Some(planner.workspace.table(spec.dtype, spec.shape, |_| 0.0)?);
            buffer.mark_as_statistic();
        }
        emit(&value.detach(), spec.dtype, Sink::Host(index));
        Ok(())
    }

    /// Offers `value` and its gradient for [capture](crate::Build::capture), as `name` within this layer. Go on from
    /// what this returns. Unless it is captured, that costs nothing.
    pub fn tap(&self, name: &str, value: &LazyTensor) -> Result<LazyTensor> {
        let mut tap = Tap::default();
        let is_captured = self.ask(|planner| {
            tap = planner.tap(name);
            Ok(tap.is_on())
        })?;
        if !is_captured {
            return Ok(value.clone());
        }
        let index = self.callee(|| Ok((name.into(), Box::new(Tapped { tap }))), value)?;
        let call = Call { is_identity: true, ..self.members.borrow().callees[index].call };
        Ok(value.through_child(call, value.shape(), value.dtype()))
    }
}

impl<'a> Trace<'a> {
    pub(super) fn new(formula: &'a dyn Module, members: &'a mut Members, purpose: Purpose<'a>) -> Self {
        let [calls, states, answers] = [0; 3].map(Cell::new);
        Self { formula, members: members.into(), purpose: purpose.into(), calls, states, answers }
    }

    pub(super) fn index_of(&self, parameter: &Parameter) -> Result<usize> {
        let index =
            self.members.borrow().tensors.iter().position(|member| member.parameter.is_same(parameter));
        index.with_context(|| format!("it uses a {parameter:?} that {UNLISTED}"))
    }

    /// What the planner says to `question`, or said to it in the build.
    pub(super) fn ask(&self, question: impl FnOnce(&mut Planner) -> Result<bool>) -> Result<bool> {
        let answers = &mut self.members.borrow_mut().answers;
        if let Purpose::Build(planner) = &mut *self.purpose.borrow_mut() {
            answers.push(question(planner)?);
        }
        answers.get(next(&self.answers)).copied().context(OTHER_STEPS)
    }

    /// The index of the state that keeps `rows` tokens of `x` for each sequence.
    fn state(&self, x: &LazyTensor, rows: usize) -> Result<usize> {
        let shape = x.shape();
        ensure!(shape.len() >= 2, "only [batch, time, ..] can look back, and {shape} has no time");
        let members = &mut **self.members.borrow_mut();
        if let Purpose::Build(planner) = &mut *self.purpose.borrow_mut() {
            let width = Shape::try_from(&shape[2..])?.elements().saturating_mul(rows);
            let dtype = if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
            members.states.push(planner.sequence_state(width, dtype));
        }
        Ok(next(&self.states))
    }

    /// The index of the next callee. The build gets its name and its layer from `make`, and plans it for `x`.
    pub(super) fn callee(
        &self,
        make: impl FnOnce() -> Result<(String, Box<dyn Layer>)>,
        x: &LazyTensor,
    ) -> Result<usize> {
        let index = next(&self.calls);
        let members = &mut **self.members.borrow_mut();
        if let Purpose::Build(planner) = &mut *self.purpose.borrow_mut() {
            let (name, mut layer) = make()?;
            // Each call has its own name, and so its own captures and dropout masks. The layer's own input has the
            // first `input`.
            let earlier = members.callees.iter().filter(|callee| callee.name == name).count()
                + usize::from(name == "input");
            let path = if earlier == 0 { name.clone() } else { format!("{name}#{}", earlier + 1) };
            let output = suspended(|| planner.child(&path, &mut *layer, x.shape()))?;
            let is_wanted = layer.trainable_count() > 0 || !planner.captures.is_empty();
            let call = Call {
                child: index,
                learns: members.mode == Mode::Training && is_wanted,
                is_identity: false,
            };
            members.callees.push(Callee {
                name,
                layer,
                call,
                built: [x.shape(), output],
                origin: None,
                is_fixed: false,
            });
        }
        ensure!(index < members.callees.len(), OTHER_STEPS);
        Ok(index)
    }

    /// The output of the callee at `index`, which works in the type of the build's activations.
    pub(super) fn through(&self, index: usize, x: &LazyTensor) -> Result<LazyTensor> {
        let members = &mut **self.members.borrow_mut();
        let callee = &mut members.callees[index];
        let shape = match *self.purpose.borrow() {
            Purpose::Build(_) => callee.built[1],
            Purpose::Resize => suspended(|| callee.layer.output_for(x.shape(), callee.built))?,
            Purpose::Proof => with_leading_of(x.shape(), callee.built),
        };
        let input = if x.dtype().is_float() { x.cast(members.dtype) } else { x.clone() };
        Ok(input.through_child(callee.call, shape, members.dtype).cast(members.arithmetic))
    }
}

impl Drop for Trace<'_> {
    /// The next recording reuses only the nodes that nothing holds.
    fn drop(&mut self) {
        for member in &mut self.members.get_mut().tensors {
            member.node = None;
        }
    }
}

impl fmt::Debug for Trace<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trace").field("formula", &self.formula.kind()).finish_non_exhaustive()
    }
}

/// Records what passes through it.
#[derive(Clone, Module)]
#[module(chain())]
struct Tapped {
    tap: Tap,
}

impl Layer for Tapped {
    fn forward(&mut self, input: &Tensor, output: &mut Tensor) -> Result<()> {
        self.tap.record(input)?;
        output.copy_from(input)
    }

    fn backward(&mut self, _: &Tensor, output_grad: &Tensor, input_grad: Gradient<'_>) -> Result<()> {
        self.tap.record_gradient(output_grad)?;
        input_grad.put_scaled(output_grad, 1.0)
    }

    fn decode_at(&mut self, input: &Tensor, output: &mut Tensor, _: &mut Position<'_>) -> Result<()> {
        self.forward(input, output)
    }
}
