//! A short causal convolution along time, in which each channel has a filter of its own.

use anyhow::Result;

use super::{Spec, map_sequences};
use crate::{Shape, StateView, Tensor};

/// `conv(x)[t] = bias + sum over k of weight[k] * x[t + 1 + k - kernel]`, where tokens before a document's first are zero.
#[derive(Clone, Copy, Debug)]
pub struct ShortConvSpec {
    pub channels: usize,
    /// The tokens that a filter covers, its own included.
    pub kernel: usize,
    pub form: ConvForm,
}

/// What surrounds the convolution.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ConvForm {
    /// A row is `[b | c | x]`, and gives `c * conv(b * x)`.
    Gated,
    /// A row of `stride` columns starts with `x`, and gives `silu(conv(x))`.
    Silu { stride: usize },
}

impl ShortConvSpec {
    /// The columns of the input.
    pub fn stride(&self) -> usize {
        match self.form {
            ConvForm::Gated => 3 * self.channels,
            ConvForm::Silu { stride } => stride,
        }
    }

    /// A sequence's state is `[kernel - 1, channels]`: what is convolved, with position `p` in row `p % (kernel - 1)`.
    pub fn state_width(&self) -> usize {
        (self.kernel - 1) * self.channels
    }
}

/// A weight of `[kernel, channels]` and any bias of `[channels]`.
#[derive(Clone, Copy)]
pub struct Filters<'a> {
    pub weight: &'a Tensor,
    pub bias: Option<&'a Tensor>,
}

/// The gradients that a backward pass gives. Those of frozen parameters are absent.
pub struct ShortConvGrads<'a> {
    pub weight: Option<&'a mut Tensor>,
    pub bias: Option<&'a mut Tensor>,
    /// Of the input's shape. The columns that the convolution reads are overwritten, and the others left alone.
    pub input: &'a mut Tensor,
}

/// Nothing is saved. `starts` gives the document boundaries, as for attention.
pub trait ShortConvOp: Send {
    fn forward(
        &mut self,
        input: &Tensor,
        filters: Filters<'_>,
        starts: Option<&Tensor>,
        output: &mut Tensor,
    ) -> Result<()>;

    fn backward(
        &mut self,
        input: &Tensor,
        filters: Filters<'_>,
        starts: Option<&Tensor>,
        output_grad: &Tensor,
        grads: ShortConvGrads<'_>,
    ) -> Result<()>;

    /// Goes on from each sequence's state, and leaves the next one there.
    fn decode(
        &mut self,
        input: &Tensor,
        filters: Filters<'_>,
        step: StateView<'_>,
        output: &mut Tensor,
    ) -> Result<()>;
}

impl Spec for ShortConvSpec {
    fn output(&self, input: Shape) -> Result<Shape> {
        map_sequences(input, self.stride(), self.channels)
    }

    fn flops(&self, input: Shape) -> f64 {
        2.0 * input.rows() as f64 * (self.kernel * self.channels) as f64
    }
}
