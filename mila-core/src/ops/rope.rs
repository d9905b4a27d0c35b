//! Rotary position embeddings (RoPE), on the queries and keys of `qkv`.

use anyhow::Result;

use super::{Positions, Spec, map_sequences};
use crate::{Shape, Tensor};

/// Rotates the values `(i, i + pairs)` of each head by `position * frequencies[i]`. Those from `2 * pairs` on stay.
#[derive(Clone, Debug)]
pub struct RopeSpec {
    /// Radians for each position, one for each pair.
    pub frequencies: Vec<f64>,
    /// What the rotated values are multiplied by.
    pub magnitude: f64,
    pub head_size: usize,
    /// The heads at the start of a row that are rotated: the queries and the keys.
    pub heads: usize,
    /// The columns of a row.
    pub stride: usize,
}

/// It works in place. Angles are taken in f64, whatever the dtype.
pub trait RopeOp: Send {
    fn forward(&mut self, qkv: &mut Tensor, positions: Positions<'_>) -> Result<()>;
    fn backward(&mut self, qkv_grad: &mut Tensor) -> Result<()>;
}

impl Spec for RopeSpec {
    fn output(&self, input: Shape) -> Result<Shape> {
        map_sequences(input, self.stride, self.stride)
    }
}
