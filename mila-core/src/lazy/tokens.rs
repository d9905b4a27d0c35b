//! Proving that a trace treats each token alone, except where it looks back through a window, a scan or a child.
//!
//! Only then does decoding give what the forward pass gives, and no token see across a document boundary. The proof
//! follows the batch and the time from the input through every step. It also compares each step with the same one for a
//! single token, which shows what depends on a token's position or on the length of the sequence.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::node::Paste;
use super::tape::{Sink, Tape};
use super::{Kind, Node};
use crate::Shape;
use crate::ops::{Action, ArraySpec, Strided};

/// The sizes and the constants of a recording.
pub struct Outline(Vec<(Shape, Option<Kind>)>);

/// Where a node has its batch or its time: as the digit `index / step % size` of its index along `axis`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Digit {
    axis: usize,
    step: usize,
    size: usize,
}

/// The batch and the time. One of size 1 is left out.
type Digits = [Option<Digit>; 2];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Role {
    /// It is the same for any input.
    Fixed,
    /// It is a fixed value, repeated for each token.
    Repeated,
    /// Each element depends on one token, and in the same way for all.
    Tokens(Digits),
}

const MIXES: &str = "mixes tokens";
const POSITIONAL: &str = "depends on a token's position, or on the number of tokens";

struct Proof<'a> {
    single: &'a Outline,
    /// `[batch, time]`
    tokens: [usize; 2],
    /// The role of each node so far, or why it has none.
    roles: Vec<Result<Role, String>>,
    /// The children whose inputs are fixed.
    fixed_children: Vec<usize>,
}

impl Outline {
    /// The outline of what `tape` recorded last.
    pub fn of(tape: &Tape) -> Self {
        // A user's operation is left out, as the tape reuses its memory.
        let kind = |node: &Node| node.kind().filter(|kind| !matches!(kind, Kind::Custom(_)));
        Self(tape.nodes.iter().map(|node| (node.shape, kind(node))).collect())
    }

    /// Proves that the output of `tape` treats tokens alone. Its input is its first node, and this is its outline for
    /// one token. It gives the children that get no tokens.
    pub fn prove_causal(&self, tape: &Tape) -> Result<Vec<usize>> {
        let input = tape.nodes[0].shape;
        let mut proof = Proof {
            single: self,
            tokens: [input[0], input[1]],
            roles: Vec::new(),
            fixed_children: Vec::new(),
        };
        proof.roles.push(Ok(Role::Tokens(proof.leading())));
        let (output, _) =
            *tape.sinks.iter().find(|sink| sink.1 == Sink::Target(0)).context("it has no output")?;
        for node in &tape.nodes[1..=output] {
            let role = proof.role(node);
            proof.roles.push(role);
        }
        let shape = tape.nodes[output].shape;
        let role = proof.roles[output].clone().map_err(anyhow::Error::msg)?;
        ensure!(
            proof.leads(role, shape),
            "its output {shape} does not start with the batch and the time of {input}"
        );
        Ok(proof.fixed_children)
    }
}

fn place(node: &Node) -> usize {
    node.place.unwrap_or_default()
}

fn name_of(kind: &Kind) -> String {
    match kind {
        Kind::Elementwise(Action::Constant(_)) | Kind::Value(_) => "a constant",
        Kind::Elementwise(_) | Kind::Assign => "an elementwise step",
        Kind::Reshape | Kind::View(_) | Kind::Part(_) => "a slice, reshape or broadcast",
        Kind::Reduce(_) => "a reduction",
        Kind::Paste(_) => "a concatenation",
        Kind::Matmul => "a matmul",
        Kind::Array(ArraySpec::Range) => "an `arange`",
        Kind::Array(ArraySpec::Unfold(..) | ArraySpec::Fold(_) | ArraySpec::Argmax(_)) => "a sliding window",
        Kind::Array(_) => "a gather",
        Kind::Custom(application) => return format!("`{}`", application.name()),
        Kind::Call(_) => "a child",
        _ => "a step",
    }
    .into()
}

impl Proof<'_> {
    /// The digits of `[batch, time, ..]`.
    fn leading(&self) -> Digits {
        [0, 1].map(|axis| (self.tokens[axis] > 1).then_some(Digit { axis, step: 1, size: self.tokens[axis] }))
    }

    /// Whether a node has the tokens along its first two axes.
    fn leads(&self, role: Role, shape: Shape) -> bool {
        shape.starts_with(&self.tokens) && (role == Role::Tokens(self.leading()) || role == Role::Repeated)
    }

    /// The role of `node`, whose inputs have theirs.
    fn role(&mut self, node: &Node) -> Result<Role, String> {
        let parts = node.pending(|kind, inputs, _| (kind.clone(), inputs.to_vec()));
        let Some((kind, inputs)) = parts else { return Ok(Role::Fixed) };
        let roles =
            inputs.iter().map(|input| self.roles[place(input)].clone()).collect::<Result<Vec<_>, _>>()?;
        self.derive(node, &kind, &inputs, &roles).map_err(|reason| {
            let from = inputs.first().map_or(String::new(), |input| format!(" from {}", input.shape));
            format!("{}{from} to {} {reason}", name_of(&kind), node.shape)
        })
    }

    fn derive(&mut self, node: &Node, kind: &Kind, inputs: &[Arc<Node>], roles: &[Role]) -> Result<Role> {
        let alone = self.single.0[place(node)].0;
        let has_no_tokens = roles.iter().all(|role| !matches!(role, Role::Tokens(_)));
        let role = match kind {
            Kind::LookBack(..) => {
                let all_lead = inputs.iter().zip(roles).all(|(input, &role)| self.leads(role, input.shape));
                ensure!(
                    all_lead || self.tokens == [1, 1],
                    "looks back along axes that are not [batch, time]"
                );
                Role::Tokens(self.leading())
            }
            Kind::Call(call) if call.is_identity => roles[0],
            Kind::Call(call) if roles[0] == Role::Fixed => {
                self.fixed_children.push(call.child);
                Role::Fixed
            }
            Kind::Call(_) => {
                // Along the last axis of floats, a layer mixes what it gets.
                let has_features = inputs[0].shape.len() > 2 || !inputs[0].dtype.is_float();
                let keeps_tokens =
                    self.leads(roles[0], inputs[0].shape) && node.shape.starts_with(&self.tokens);
                ensure!(has_features && keeps_tokens, "must take and give [batch, time, ..]");
                Role::Tokens(self.leading())
            }
            _ if has_no_tokens => return self.without_tokens(node, kind, inputs, roles),
            Kind::Custom(application) => {
                ensure!(application.treats_tokens_alone(), "does not say that it `treats_tokens_alone`");
                let fits =
                    |(input, &role): (&Arc<Node>, _)| role == Role::Fixed || self.leads(role, input.shape);
                ensure!(inputs.iter().zip(roles).all(fits), "must take [batch, time, ..]");
                ensure!(node.shape.starts_with(&self.tokens), MIXES);
                Role::Tokens(self.leading())
            }
            Kind::Sibling(_) => {
                ensure!(node.shape.starts_with(&self.tokens), MIXES);
                roles[0]
            }
            Kind::Reshape => viewed(roles[0], inputs[0].shape, &Strided::whole(node.shape))?,
            Kind::View(view) | Kind::Part(view) => viewed(roles[0], inputs[0].shape, view)?,
            _ => self.side_by_side(node, kind, inputs, roles)?,
        };
        let count = self.tokens[0] * self.tokens[1];
        let is_for_each =
            !matches!(role, Role::Tokens(_)) || node.shape.elements() == count * alone.elements();
        ensure!(is_for_each, MIXES);
        Ok(role)
    }

    /// The role of a node whose inputs hold no tokens.
    fn without_tokens(&self, node: &Node, kind: &Kind, inputs: &[Arc<Node>], roles: &[Role]) -> Result<Role> {
        let (alone, kind_alone) = &self.single.0[place(node)];
        if let (Kind::View(view) | Kind::Part(view), [Role::Repeated]) = (kind, roles)
            && Strided::whole(inputs[0].shape).broadcast(node.shape).is_ok_and(|repeated| repeated == *view)
        {
            return Ok(Role::Repeated);
        }
        let is_same_step = match (kind, kind_alone) {
            (Kind::Elementwise(own), Some(Kind::Elementwise(other))) => own == other,
            (Kind::Array(own), Some(Kind::Array(other))) => own == other,
            (Kind::Value(own), Some(Kind::Value(other))) => own.to_vec::<f64>()? == other.to_vec::<f64>()?,
            (Kind::View(own) | Kind::Part(own), Some(Kind::View(other) | Kind::Part(other))) => {
                let [own, other] = [own, other].map(|view| view.without_repeats());
                (own.shape(), own.axes(), own.offset()) == (other.shape(), other.axes(), other.offset())
            }
            _ => true,
        };
        ensure!(is_same_step, POSITIONAL);
        let are_fixed = roles.iter().all(|&role| role == Role::Fixed);
        if are_fixed && node.shape == *alone {
            return Ok(Role::Fixed);
        }
        let is_constant =
            |input: &Arc<Node>| matches!(input.kind(), Some(Kind::Elementwise(Action::Constant(_))));
        // Whether it is joined along an axis that does not grow with the tokens.
        let keeps_repeats = |input: &Arc<Node>| {
            let alone = self.single.0[place(input)].0;
            (0..alone.len()).all(|axis| [alone[axis], node.shape[axis]].contains(&input.shape[axis]))
        };
        match kind {
            Kind::Elementwise(_) | Kind::Assign => Ok(Role::Repeated),
            Kind::Paste(Paste::Join) if inputs.iter().all(keeps_repeats) => Ok(Role::Repeated),
            Kind::View(_) | Kind::Part(_) if are_fixed => Ok(Role::Repeated),
            Kind::Reshape if is_constant(&inputs[0]) => Ok(Role::Repeated),
            _ => bail!(POSITIONAL),
        }
    }

    /// The role of a node that works on some axes of its inputs, and treats the indices along the others alike.
    fn side_by_side(&self, node: &Node, kind: &Kind, inputs: &[Arc<Node>], roles: &[Role]) -> Result<Role> {
        let mut found = None;
        for (index, (input, role)) in inputs.iter().zip(roles).enumerate() {
            let onward = |axis: usize| passed_on(node, kind, inputs, index, axis).context(MIXES);
            match *role {
                Role::Tokens(mut digits) => {
                    for digit in digits.iter_mut().flatten() {
                        digit.axis = onward(digit.axis)?;
                    }
                    ensure!(*found.get_or_insert(digits) == digits, MIXES);
                }
                _ => {
                    let alone = self.single.0[place(input)].0;
                    for axis in (0..alone.len()).filter(|&axis| alone[axis] != input.shape[axis]) {
                        onward(axis)?;
                    }
                }
            }
        }
        Ok(Role::Tokens(found.context(MIXES)?))
    }
}

/// The axis of `node` that `axis` of its input at `index` becomes, unless the node works along it.
fn passed_on(node: &Node, kind: &Kind, inputs: &[Arc<Node>], index: usize, axis: usize) -> Option<usize> {
    let input = inputs[index].shape;
    let rank = input.len();
    // The product of the sizes before an axis, with that axis.
    let through = |shape: Shape, axis: usize| shape[..=axis].iter().product::<usize>();
    let is_kept = match kind {
        Kind::Elementwise(_) | Kind::Assign => true,
        Kind::Reduce(_) | Kind::Paste(Paste::Join | Paste::Overlay) => {
            inputs.iter().all(|input| input.shape[axis] == node.shape[axis])
        }
        Kind::Matmul => axis != rank - 1 - index,
        Kind::Array(ArraySpec::Gather(picks)) if index == 1 && picks.is_shared => {
            return (0..node.shape.len()).find(|&axis| through(node.shape, axis) > picks.outer);
        }
        Kind::Array(ArraySpec::Gather(picks)) => {
            index == 1
                || through(input, axis) <= picks.outer
                || input[axis..].iter().product::<usize>() <= picks.inner
        }
        Kind::Array(
            ArraySpec::Unfold(windows, _) | ArraySpec::Fold(windows) | ArraySpec::Argmax(windows),
        ) => through(input, axis) <= windows.volumes,
        _ => false,
    };
    is_kept.then_some(axis)
}

/// The role of `view` of tokens in `shape`.
fn viewed(role: Role, shape: Shape, view: &Strided) -> Result<Role> {
    let Role::Tokens(mut digits) = role else { return Ok(role) };
    let sizes = view.shape();
    for digit in digits.iter_mut().flatten() {
        // The digit's unit in the source's flat index, and the unit of the digit above it.
        let unit = Strided::whole(shape).strides()[digit.axis] * digit.step;
        let above = unit * digit.size;
        let axes = || sizes.iter().zip(view.strides()).map(|(&size, &stride)| (size, stride)).enumerate();
        let covers = |&(_, (size, stride)): &(usize, (usize, usize))| {
            stride > 0 && unit.is_multiple_of(stride) && (size * stride).is_multiple_of(above)
        };
        let (axis, (_, stride)) = axes().find(covers).context("mixes tokens, or leaves some out")?;
        // Nothing else may carry into the digit.
        let others = axes().filter(|&(other, _)| other != axis);
        let reach: usize = others.map(|(_, (size, stride))| size.saturating_sub(1) * (stride % above)).sum();
        ensure!(view.offset() % above + reach + unit - stride < unit, MIXES);
        *digit = Digit { axis, step: unit / stride, size: digit.size };
    }
    Ok(Role::Tokens(digits))
}
