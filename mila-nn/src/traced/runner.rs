//! Building a formula, and running its passes. Nothing here is generic, so a formula adds little code.

use anyhow::{Context, Result, bail, ensure};
use mila_core::custom::{self, Call, Dim, TensorSpec};
use mila_core::lazy::LazyTensor;
use mila_core::lazy::tracing::{Direction, Outline, Program, Sink, Tape, backpropagate, emit};
use mila_core::{DType, Gradient, Mode, OperationInfo, OperationKind, Position, Shape, Tensor};
use smallvec::SmallVec;

use super::host::Visit;
use super::members::{Given, Member, Members};
use super::trace::{Purpose, Trace};
use crate::pass::Pass;
use crate::{Listing, Module, Planner, Role, Visitor};

/// One for each input.
type Each<T> = SmallVec<[T; 8]>;

/// A formula of any kind.
pub(super) trait Body {
    fn module(&self) -> &dyn Module;

    fn output(&self, inputs: &[LazyTensor], trace: &Trace) -> Result<LazyTensor>;
}

/// What a formula takes.
#[derive(Clone, Copy)]
pub(super) struct Input {
    largest: Shape,
    is_float: bool,
    has_gradient: bool,
}

impl Input {
    pub fn floats(largest: Shape) -> Self {
        Self { largest, is_float: true, has_gradient: true }
    }

    /// Floats without a gradient.
    pub fn targets(largest: Shape) -> Self {
        Self { largest, is_float: true, has_gradient: false }
    }

    pub fn integers(largest: Shape) -> Self {
        Self { largest, is_float: false, has_gradient: false }
    }

    fn dtype(&self, members: &Members) -> DType {
        if self.is_float { members.dtype } else { DType::I32 }
    }
}

/// A formula's program, once it is built. A clone is not built.
#[derive(Default)]
pub(super) struct Runner(Option<Box<Built>>);

struct Built {
    inputs: Each<Input>,
    members: Members,
    program: Program,
    /// The shapes of the inputs and of the output that the program is set to.
    current: Option<(Each<Shape>, Shape)>,
    is_proven_causal: bool,
    /// Whether the last forward pass was part of a training step.
    in_step: bool,
    pass: Pass,
    info: OperationInfo,
}

/// Records the formula on this thread's tape, and gives its output's shape.
fn record(
    body: &dyn Body,
    inputs: &[Input],
    shapes: &[Shape],
    members: &mut Members,
    purpose: Purpose<'_>,
) -> Result<Shape> {
    let Members { dtype, arithmetic, mode, .. } = *members;
    let device = members.device.clone();
    let has_backward = mode == Mode::Training && !matches!(purpose, Purpose::Proof);
    let given = Each::from_iter(inputs.iter().zip(shapes).enumerate().map(|(index, (input, &shape))| {
        let index = Given::Input(index).index();
        let given = LazyTensor::given(index, shape, input.dtype(members), &device, input.has_gradient);
        if input.is_float { given.cast(arithmetic) } else { given }
    }));
    let output = match purpose {
        // A new borrow gives the planner the lifetime of the others.
        Purpose::Build(planner) => {
            body.output(&given, &Trace::new(body.module(), members, Purpose::Build(planner)))
        }
        Purpose::Resize => body.output(&given, &Trace::new(body.module(), members, Purpose::Resize)),
        Purpose::Proof => body.output(&given, &Trace::new(body.module(), members, Purpose::Proof)),
    }?;
    let shape = output.shape();
    ensure!(shape.elements() > 0, "its output {shape} is empty");
    emit(&output, dtype, Sink::Target(0));
    if !has_backward {
        return Ok(shape);
    }

    let mut lacks_gradient = Each::from_iter(inputs.iter().map(|input| input.has_gradient));
    let output_grad = || LazyTensor::given(Given::OutputGrad.index(), shape, dtype, &device, false);
    backpropagate(&output, output_grad, |index, gradient| {
        match Given::at(index) {
            Given::Tensor(tensor) => {
                emit(&gradient, members.tensors[tensor].parameter.spec().dtype, Sink::Target(index))
            }
            Given::Input(input) => {
                lacks_gradient[input] = false;
                emit(&gradient, dtype, Sink::Target(index));
            }
            Given::OutputGrad | Given::InStep => {}
        }
        Ok(())
    })?;
    for input in (0..inputs.len()).filter(|&input| lacks_gradient[input]) {
        let zeros = LazyTensor::full(0.0, shapes[input], arithmetic, &device);
        emit(&zeros, dtype, Sink::Target(Given::Input(input).index()));
    }
    Ok(shape)
}

/// The context of an error in a recording.
fn subject(body: &dyn Body, shapes: &[Shape]) -> String {
    format!(
        "`{}` can't take {}",
        body.module().kind(),
        Vec::from_iter(shapes.iter().map(Shape::to_string)).join(" and ")
    )
}

fn members_of(module: &dyn Module, planner: &Planner) -> Members {
    let mode = planner.mode();
    let tensors = Listing::of(module).entries.into_iter().map(|entry| {
        let is_buffer = entry.role != Role::Parameter;
        let is_trained =
            !is_buffer && !entry.parameter.is_frozen() && entry.parameter.spec().dtype.is_float();
        Member {
            name: entry.name,
            parameter: entry.parameter.clone(),
            is_buffer,
            has_gradient: is_trained && mode == Mode::Training,
            node: None,
            before: None,
        }
    });
    Members {
        device: planner.device().clone(),
        dtype: planner.dtype(),
        arithmetic: if planner.dtype() == DType::F64 { DType::F64 } else { DType::F32 },
        mode,
        tensors: tensors.collect(),
        callees: Vec::new(),
        states: Vec::new(),
        answers: Vec::new(),
        flags: None,
    }
}

impl Runner {
    pub fn plan(&mut self, body: &dyn Body, inputs: &[Input], planner: &mut Planner) -> Result<Shape> {
        self.0 = None;
        let shapes = Each::from_iter(inputs.iter().map(|input| input.largest));
        ensure!(
            shapes.iter().all(|shape| shape.elements() > 0),
            "{}: an input is empty",
            subject(body, &shapes)
        );
        let mut members = members_of(body.module(), planner);
        let mut tape = Tape::default();
        let output = tape.record(|| record(body, inputs, &shapes, &mut members, Purpose::Build(planner)));
        let output = output.with_context(|| subject(body, &shapes))?;

        let bytes_before = planner.workspace.requested_bytes();
        let program = Program::compile(tape, &mut planner.workspace)?;
        let info =
            OperationInfo::new(OperationKind::Traced, program.flops(), &planner.workspace, bytes_before);
        custom::record(|| {
            let taken =
                inputs.iter().map(|input| TensorSpec::new(input.largest.iter(), input.dtype(&members)));
            let flops = Dim::of_number(info.flops as i128);
            Ok(Call::new(&planner.path, "Traced", &Vec::from_iter(taken), &[planner.spec(output)], flops))
        })?;
        let mut built = Built {
            inputs: inputs.into(),
            members,
            program,
            current: None,
            is_proven_causal: false,
            in_step: false,
            pass: planner.pass.share(),
            info,
        };
        // The tape gets the memory for a replay from its first one.
        built.resize(body, &shapes)?;
        if planner.is_causal {
            built.prove_causal(body)?;
        }
        self.0 = Some(Box::new(built));
        Ok(output)
    }

    /// Lists its own operation, and those of the clones that it calls.
    pub fn list_operations<'a>(&'a self, visitor: &mut Visitor<'a>) {
        let Some(built) = &self.0 else { return };
        visitor.operations.push(&built.info);
        for callee in &built.members.callees {
            visitor
                .operations
                .extend(Listing::of(&*callee.layer).operations.into_iter().map(|(_, info)| info));
        }
    }

    pub fn updates_buffers(&self) -> bool {
        self.0.iter().flat_map(|built| &built.members.tensors).any(|member| member.before.is_some())
    }

    fn built(&mut self, body: &dyn Body) -> Result<&mut Built> {
        let kind = body.module().kind();
        self.0
            .as_deref_mut()
            .with_context(|| format!("`{kind}`: not built; call `build` with the largest input shape first"))
    }

    pub fn output_for(&mut self, body: &dyn Body, input: Shape) -> Result<Shape> {
        self.built(body)?.resize(body, &[input])
    }

    pub fn forward(&mut self, body: &dyn Body, inputs: &[&Tensor], output: &mut Tensor) -> Result<()> {
        let built = self.built(body)?;
        built.prepare(body, inputs)?;
        built.forward(inputs, output, None)
    }

    pub fn decode(
        &mut self,
        body: &dyn Body,
        input: &Tensor,
        output: &mut Tensor,
        position: &mut Position<'_>,
    ) -> Result<()> {
        let built = self.built(body)?;
        built.prove_causal(body)?;
        let shape = input.shape();
        let largest = built.inputs[0].largest;
        // A build for one row or one column of tokens has no other. A step's tokens are in order either way.
        let mut tokens = input.clone();
        if shape.len() == largest.len() && (shape[0] > largest[0] || shape[1] > largest[1]) {
            for axis in (0..2).filter(|&axis| largest[axis] == 1).take(1) {
                tokens.fit(shape.with_size(axis, 1).with_size(1 - axis, shape[0] * shape[1]))?;
            }
        }
        let result = built.prepare(body, &[&tokens])?;
        built.forward(&[&tokens], output, Some(position))?;
        output.fit(result.with_size(0, shape[0]).with_size(1, shape[1]))
    }

    /// Checks that a backward pass can follow on these inputs, and gives the output's shape.
    pub fn prepare_backward(&mut self, body: &dyn Body, inputs: &[&Tensor]) -> Result<Shape> {
        let built = self.built(body)?;
        let kind = body.module().kind();
        let is_training = built.members.mode == Mode::Training;
        ensure!(is_training, "`{kind}`: built for evaluation; build for training to call `backward`");
        built.prepare(body, inputs)
    }

    pub fn backward(
        &mut self,
        body: &dyn Body,
        inputs: &[&Tensor],
        output_grad: &Tensor,
        input_grads: &mut [Gradient<'_>],
    ) -> Result<()> {
        let output = self.prepare_backward(body, inputs)?;
        let built = self.built(body)?;
        let kind = body.module().kind();
        output_grad.expect_shape("an output gradient", output).with_context(|| format!("`{kind}`"))?;
        let wanted_among =
            |count: usize| built.inputs[..count].iter().filter(|input| input.has_gradient).count();
        let wanted = wanted_among(inputs.len());
        ensure!(
            input_grads.len() == wanted,
            "`{kind}` gives {wanted} gradients, got places for {}",
            input_grads.len()
        );
        let target_of = Each::from_iter((0..inputs.len()).map(wanted_among));
        let mut visit = Visit {
            members: &mut built.members,
            pass: &built.pass,
            direction: Direction::Backward,
            inputs,
            output_grad: Some(output_grad),
            targets: input_grads,
            target_of: &target_of,
            position: None,
            in_step: built.in_step,
            updates: false,
        };
        built.program.run(Direction::Backward, &mut visit)
    }
}

impl Clone for Runner {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl Built {
    /// Sets the program to inputs of these shapes, and gives the output's.
    fn resize(&mut self, body: &dyn Body, shapes: &[Shape]) -> Result<Shape> {
        if let Some((_, output)) = self.current.as_ref().filter(|(current, _)| **current == *shapes) {
            return Ok(*output);
        }
        for (index, (Input { largest, .. }, shape)) in self.inputs.iter().zip(shapes).enumerate() {
            let kind = body.module().kind();
            let fix =
                if index == 0 { "build again" } else { "give it to `set_other_shapes`, and build again" };
            ensure!(shape.elements() > 0, "`{kind}`: the input {shape} is empty");
            ensure!(
                shape.len() == largest.len(),
                "`{kind}`: the input {shape} has another rank than the {largest} it was built for; {fix}"
            );
            ensure!(
                shape.elements() <= largest.elements(),
                "`{kind}`: the input {shape} is larger than the {largest} it was built for; {fix} with more room"
            );
        }
        self.current = None;
        let output =
            self.program.replay(|| record(body, &self.inputs, shapes, &mut self.members, Purpose::Resize));
        let output = output.with_context(|| subject(body, shapes))?;
        self.current = Some((shapes.into(), output));
        Ok(output)
    }

    /// Checks the inputs of a pass, sets the program to them, and gives the output's shape.
    fn prepare(&mut self, body: &dyn Body, inputs: &[&Tensor]) -> Result<Shape> {
        let kind = body.module().kind();
        ensure!(
            inputs.len() == self.inputs.len(),
            "`{kind}` takes {} inputs, got {}",
            self.inputs.len(),
            inputs.len()
        );
        let device = &self.members.device;
        for (input, tensor) in self.inputs.iter().zip(inputs) {
            let dtype = input.dtype(&self.members);
            let fits = tensor.dtype() == dtype && tensor.device().shares_memory_with(device);
            ensure!(fits, "`{kind}`: built for {dtype} on {device}, but got {tensor:?}");
        }
        self.resize(body, &Each::from_iter(inputs.iter().map(|input| input.shape())))
    }

    fn forward(
        &mut self,
        inputs: &[&Tensor],
        output: &mut Tensor,
        position: Option<&mut Position<'_>>,
    ) -> Result<()> {
        let context = self.pass.context();
        let is_repeat = context.repeating;
        self.in_step = self.members.mode == Mode::Training && context.is_in_step() && position.is_none();
        drop(context);
        for Member { parameter, before, .. } in self.members.tensors.iter_mut().filter(|_| !is_repeat) {
            if let Some(before) = before {
                before.copy_from(&parameter.dense()?)?;
            }
        }
        let mut visit = Visit {
            members: &mut self.members,
            pass: &self.pass,
            direction: Direction::Forward,
            inputs,
            output_grad: None,
            targets: &mut [Gradient::Overwrite(output)],
            target_of: &[],
            position,
            in_step: self.in_step,
            updates: self.in_step && !is_repeat,
        };
        self.program.run(Direction::Forward, &mut visit)
    }

    /// Fails unless decoding gives what the forward pass gives, and no token sees another document.
    fn prove_causal(&mut self, body: &dyn Body) -> Result<()> {
        if self.is_proven_causal {
            return Ok(());
        }
        let fixed = self.fixed_children(body).map_err(|reason| {
            anyhow::anyhow!(
                "`{}` would not decode as its forward pass runs, or would see across documents: {reason:#}. Treat each \
                 token alone, and look back only with `Trace::window`, `Trace::scan` or a child that takes [batch, time, ..]",
                body.module().kind()
            )
        })?;
        for child in fixed {
            self.members.callees[child].is_fixed = true;
        }
        self.is_proven_causal = true;
        Ok(())
    }

    /// The proof, which gives the children that get no tokens.
    fn fixed_children(&mut self, body: &dyn Body) -> Result<Vec<usize>> {
        let [Input { largest, is_float, .. }] = self.inputs[..] else { bail!("it has several inputs") };
        ensure!(largest.len() >= 2 + usize::from(is_float), "its input {largest} is not [batch, time, ..]");
        let tokens = |batch: usize, time: usize| largest.with_size(0, batch).with_size(1, time);
        let mut fixed = Vec::new();
        // With one sequence or one token, mixing them would not show.
        for shape in [largest, tokens(largest[0].max(2), largest[1].max(2))] {
            let mut tape = Tape::default();
            let mut record_for = |tape: &mut Tape, shape: Shape| {
                let recorded =
                    tape.record(|| record(body, &self.inputs, &[shape], &mut self.members, Purpose::Proof));
                recorded.with_context(|| format!("it must also take other numbers of tokens, as in {shape}"))
            };
            record_for(&mut tape, shape)?;
            record_for(&mut tape, tokens(1, 1))?;
            let single = Outline::of(&tape);
            record_for(&mut tape, shape)?;
            fixed = single.prove_causal(&tape)?;
        }
        Ok(fixed)
    }
}
