//! The gated delta rule: the recurrence of Gated DeltaNet, without its projections, its convolution or its norm.
//!
//! Each value head has a state `S` of `[key size, value size]`, which is zero where a document starts. For each token,
//! with `q` and `k` scaled to length 1, and `q` then divided by the root of the key size:
//!
//! ```text
//! alpha = exp(-exp(a_log) * softplus(a + dt_bias))      how much of the state is kept
//! beta  = sigmoid(b)                                    how strongly the token writes
//! u     = beta * (v - alpha * S^T k)                    its update
//! S     = alpha * S + k u^T
//! o     = S^T q
//! ```
//!
//! Back ends compute this a chunk of tokens at a time, as matmuls. Within a chunk that starts from `S`, let `D[i, j]`
//! be the product of the alphas after token `j` up to token `i`, and `gamma[i]` that of all alphas up to `i`. Then:
//!
//! ```text
//! u[i] = beta[i] * (v[i] - gamma[i] * (K S)[i] - sum over j < i of (D * K K^T)[i, j] * u[j])
//! O    = gamma * (Q S) + (D * Q K^T) U
//! S    = gamma[last] * S + K^T (D[last] * U)            once the chunk is full
//! ```
//!
//! A token's row needs only the rows before it. So a sequence's state holds the chunk that is not yet full beside `S`,
//! and decoding adds rows to that. Chunks count from a document's first token, so training, prefill and decoding do
//! the same arithmetic, however the tokens are cut into steps.

use std::ops::Range;

use anyhow::Result;

use super::{Spec, map_sequences};
use crate::{Shape, StateView, Tensor};

/// A row of `qkv` holds every query head, then the keys, then the values. Value head `h` has the query and the key of
/// head `h / (value_heads / key_heads)`.
#[derive(Clone, Copy, Debug)]
pub struct DeltaRuleSpec {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    /// The columns of the projection, which ends with each value head's `b`, and then each one's `a`.
    pub stride: usize,
}

impl DeltaRuleSpec {
    /// The tokens of a chunk.
    pub const CHUNK: usize = 32;
    /// What is added to the squared length of a query or a key.
    pub const EPSILON: f64 = 1e-6;

    /// The value heads that share a key head.
    pub fn group(&self) -> usize {
        self.value_heads / self.key_heads
    }

    /// The columns of the values, and of the output.
    pub fn value_width(&self) -> usize {
        self.value_heads * self.value_size
    }

    /// The columns of `qkv`.
    pub fn qkv_width(&self) -> usize {
        2 * self.key_heads * self.key_size + self.value_width()
    }

    /// The columns in `qkv` of a value head's query, key and value.
    pub fn columns(&self, head: usize) -> [Range<usize>; 3] {
        let query = head / self.group() * self.key_size;
        let key = query + self.key_heads * self.key_size;
        let value = 2 * self.key_heads * self.key_size + head * self.value_size;
        [query..query + self.key_size, key..key + self.key_size, value..value + self.value_size]
    }

    /// The elements of one value head's state: `S`, and the open chunk's keys, updates and decays.
    pub fn head_state(&self) -> usize {
        self.key_size * self.value_size + Self::CHUNK * (self.key_size + self.value_size + 2)
    }

    /// The elements of a sequence's state.
    pub fn state_width(&self) -> usize {
        self.value_heads * self.head_state()
    }
}

/// What the rule reads.
#[derive(Clone, Copy)]
pub struct DeltaInputs<'a> {
    /// `[batch, sequence, qkv width]`
    pub qkv: &'a Tensor,
    /// `[batch, sequence, stride]`
    pub projected: &'a Tensor,
    /// `[value heads]`
    pub a_log: &'a Tensor,
    /// `[value heads]`
    pub dt_bias: &'a Tensor,
}

/// The gradients that a backward pass gives. Those of frozen parameters are absent.
pub struct DeltaGrads<'a> {
    /// It is overwritten.
    pub qkv: &'a mut Tensor,
    /// The columns of `b` and `a` are overwritten, and the others left alone.
    pub projected: &'a mut Tensor,
    pub a_log: Option<&'a mut Tensor>,
    pub dt_bias: Option<&'a mut Tensor>,
}

/// Nothing is saved: `backward` computes each chunk's state again. `starts` gives the document boundaries, as for attention.
pub trait DeltaRuleOp: Send {
    fn forward(
        &mut self,
        inputs: DeltaInputs<'_>,
        starts: Option<&Tensor>,
        output: &mut Tensor,
    ) -> Result<()>;

    fn backward(
        &mut self,
        inputs: DeltaInputs<'_>,
        starts: Option<&Tensor>,
        output_grad: &Tensor,
        grads: DeltaGrads<'_>,
    ) -> Result<()>;

    /// Goes on from each sequence's state, and leaves the next one there.
    fn decode(&mut self, inputs: DeltaInputs<'_>, step: StateView<'_>, output: &mut Tensor) -> Result<()>;
}

impl Spec for DeltaRuleSpec {
    fn output(&self, input: Shape) -> Result<Shape> {
        map_sequences(input, self.qkv_width(), self.value_width())
    }

    /// Those of the plain recurrence: the state is read for the key and for the query, and written.
    fn flops(&self, input: Shape) -> f64 {
        6.0 * input.rows() as f64 * self.value_width() as f64 * self.key_size as f64
    }
}
