//! Causal attention, with GQA. A row of `qkv` holds every query head, then the keys, then the values.

use anyhow::Result;

use super::{Spec, map_sequences};
use crate::cache::CacheView;
use crate::{Shape, Tensor};

/// `softmax(scale * q k^T) v` over earlier tokens. Query head `h` uses key head `h / (heads / kv_heads)`.
#[derive(Clone, Copy, Debug)]
pub struct AttentionSpec {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// The sliding window: how many tokens each one sees, itself included.
    pub window: Option<usize>,
    pub scale: f64,
    /// Whether the column sums of `qkv_grad` are a bias's gradient, so that a back end may take them on its way.
    pub follows_bias: bool,
}

impl AttentionSpec {
    /// The columns of all query heads, and of the output.
    pub fn query_width(&self) -> usize {
        self.heads * self.head_size
    }

    /// The columns of the keys, and of the values.
    pub fn key_width(&self) -> usize {
        self.kv_heads * self.head_size
    }

    /// The columns of `qkv`.
    pub fn qkv_width(&self) -> usize {
        self.query_width() + 2 * self.key_width()
    }
}

/// As in flash attention, `forward` saves a log-sum-exp for each row and head, never the scores.
pub trait AttentionOp: Send {
    /// Whole sequences from position 0. `starts` is i32 `[batch, sequence]`: the position at which each token's
    /// document starts, before which it sees nothing.
    fn forward(&mut self, qkv: &Tensor, starts: Option<&Tensor>, output: &mut Tensor) -> Result<()>;
    /// Overwrites `qkv_grad`.
    fn backward(
        &mut self,
        qkv: &Tensor,
        starts: Option<&Tensor>,
        output: &Tensor,
        output_grad: &Tensor,
        qkv_grad: &mut Tensor,
    ) -> Result<()>;
    /// Appends the rows' keys and values to the cache, and attends to it. Nothing may read `qkv` afterwards: a back
    /// end may have taken over the RoPE that was to change it.
    fn decode(&mut self, qkv: &Tensor, cache: CacheView<'_>, output: &mut Tensor) -> Result<()>;
}

impl Spec for AttentionSpec {
    fn output(&self, input: Shape) -> Result<Shape> {
        map_sequences(input, self.qkv_width(), self.query_width())
    }

    fn flops(&self, input: Shape) -> f64 {
        let sequence = input[1] as f64;
        let reach = self.window.unwrap_or(input[1]).min(input[1]) as f64;
        let pairs = reach * (reach + 1.0) / 2.0 + reach * (sequence - reach);
        4.0 * input[0] as f64 * pairs * self.query_width() as f64
    }
}
