//! Autograd's table: from the gradient of a node, that of each of its inputs.
//!
//! A view passes its gradient on at once, and a user's operation brings its own rule. Both are in `gradients.rs`.

use std::f64::consts::TAU;

use anyhow::{Result, bail};

use super::node::Paste;
use super::{Kind, LazyTensor};
use crate::ops::{Action, ArraySpec, Binary, LookBack, Reduction, Unary};

/// The gradient of input `index` of `y`, from the gradient `g` of `y`. `None` is zero.
pub(super) fn gradient(
    y: &LazyTensor,
    kind: &Kind,
    index: usize,
    g: &LazyTensor,
) -> Result<Option<LazyTensor>> {
    let input = |index| y.0.input(index).expect("a tracked node keeps its inputs");
    let x = &input(index);
    let like_x = |kind, inputs: &[&LazyTensor]| g.derive(kind, x.shape(), g.dtype(), inputs);
    Ok(Some(match (kind, index) {
        (Kind::Elementwise(Action::Cast), _) | (Kind::Assign, 0) => g.clone(),
        (Kind::Reshape, _) => g.reshape(x.shape())?,
        (Kind::Assign, _) => return Ok(None),
        (Kind::Elementwise(Action::Unary(function)), _) => unary(*function, x, y, g)?,
        (Kind::Elementwise(Action::Binary(function)), _) => {
            return binary(*function, index, [&input(0), &input(1)], y, g);
        }
        (Kind::Elementwise(Action::Choose), 1) => input(0).where_(g, 0)?,
        (Kind::Elementwise(Action::Choose), 2) => input(0).where_(0, g)?,

        (Kind::Reduce(Reduction::Sum), _) => g.broadcast(x.shape())?,
        (Kind::Reduce(_), _) => x.indices_within(y.shape())?.eq(x.index_of(y)?)?.where_(g, 0)?,

        (Kind::Paste(Paste::Overlay), 0) => {
            let covered = y.0.place_of(1);
            g.overlaid(covered, &g.constant(0.0, covered.shape(), g.dtype()))
        }
        (Kind::Paste(_), _) => g.at(y.0.place_of(index)),

        (Kind::Matmul, 0) => x.gradient_from(g, &input(1).transpose(-1, -2)?)?,
        (Kind::Matmul, _) => x.gradient_from(&input(0).transpose(-1, -2)?, g)?,

        (&Kind::Array(ArraySpec::Gather(picks)), _) => {
            like_x(Kind::Array(ArraySpec::Scatter(picks)), &[g, &input(1)])
        }
        (&Kind::Array(ArraySpec::Unfold(windows, _)), _) => {
            like_x(Kind::Array(ArraySpec::Fold(windows)), &[g])
        }
        (&Kind::Array(ArraySpec::Fold(windows)), _) => {
            like_x(Kind::Array(ArraySpec::Unfold(windows, 0.0)), &[g])
        }

        (&Kind::LookBack(LookBack::Window(taps), state), _) => {
            like_x(Kind::LookBack(LookBack::WindowBackward(taps), state), &[g])
        }
        (&Kind::LookBack(LookBack::Scan, state), _) => {
            let carried = like_x(Kind::LookBack(LookBack::ScanBackward, state), &[&input(0), g]);
            if index == 1 { carried } else { (carried * y.window(2, state)?.slice(2, 1..)?.squeeze(2)?)? }
        }
        _ => bail!("{y:?} is a step of a backward pass, which has no gradient of its own"),
    }))
}

/// For `y = function(x)`.
fn unary(function: Unary, x: &LazyTensor, y: &LazyTensor, g: &LazyTensor) -> Result<LazyTensor> {
    match function {
        Unary::Neg => Ok(-g),
        Unary::Abs => x.gt(0)?.where_(g, x.lt(0)?.where_(-g, 0)?),
        Unary::Sqrt => g / (y * 2)?,
        Unary::Exp => g * y,
        Unary::ExpM1 => g * x.exp(),
        Unary::Ln => g / x,
        Unary::Ln1p => g / (x + 1)?,
        Unary::Sin => g * x.cos(),
        Unary::Cos => -g * x.sin(),
        Unary::Tanh => g * (1 - y.square())?,
        Unary::Sigmoid => (g * y)? * (1 - y)?,
        Unary::NormalCdf => (g * (x.square() * -0.5)?.exp())? * TAU.sqrt().recip(),
    }
}

/// For `y = function(a, b)`.
fn binary(
    function: Binary,
    index: usize,
    [a, b]: [&LazyTensor; 2],
    y: &LazyTensor,
    g: &LazyTensor,
) -> Result<Option<LazyTensor>> {
    let (own, other) = if index == 0 { (a, b) } else { (b, a) };
    let is_square = function == Binary::Mul && a.0.serial == b.0.serial;
    Ok(Some(match (function, index) {
        (Binary::Add, _) | (Binary::Sub | Binary::Rem, 0) => g.clone(),
        (Binary::Sub, _) => -g,
        (Binary::Mul, 0) if is_square => ((g * 2)? * a)?,
        (Binary::Mul, _) if is_square => return Ok(None),
        (Binary::Mul, _) => (g * other)?,
        (Binary::Div, 0) => (g / b)?,
        (Binary::Div, _) => ((g * y)? / -b)?,
        (Binary::Rem, _) => (g * ((y - a)? / b)?)?,
        // Equal operands share the gradient.
        (Binary::Max, _) => own.lt(other)?.where_(0, a.eq(b)?.where_((g * 0.5)?, g)?)?,
        (Binary::Min, _) => own.gt(other)?.where_(0, a.eq(b)?.where_((g * 0.5)?, g)?)?,
        // The limits at a zero exponent and at a zero base are 0, where the formulas give NaN.
        (Binary::Pow, 0) => b.eq(0)?.where_(0, ((g * b)? * a.pow((b - 1)?)?)?)?,
        (Binary::Pow, _) => (a.eq(0)? * b.ge(0)?)?.where_(0, ((g * y)? * a.ln())?)?,
    }))
}
