//! Looking up rows of a table.

use anyhow::{Result, bail};

use super::Spec;
use crate::{Shape, Tensor, Weights};

/// The position of each row of `[batch, sequence, ..]`.
#[derive(Clone, Copy)]
pub enum Positions<'a> {
    /// Every sequence counts up from here.
    From(usize),
    /// One i32 for each row.
    Rows(&'a Tensor),
}

/// Ids `[batch, sequence]` give `[batch, sequence, width]`.
#[derive(Clone, Debug)]
pub struct EmbeddingSpec {
    /// The rows of the position table, if there is one.
    pub context: Option<usize>,
    /// The columns of the token table, and of the position table.
    pub width: usize,
    /// An id whose look-ups add nothing to the token table's gradient.
    pub padding: Option<usize>,
}

/// `tokens[id] + position_table[position]`. An id or a position out of range is an error.
pub trait EmbeddingOp: Send {
    /// `tokens` is `[vocab, width]` and `position_table` is `[context, width]`.
    fn forward(
        &mut self,
        ids: &Tensor,
        tokens: &Weights,
        position_table: Option<(&Weights, Positions<'_>)>,
        output: &mut Tensor,
    ) -> Result<()>;

    /// Adds into the gradients that are given. `positions` is i32 `[batch, sequence]`; without it, each sequence
    /// counts from 0.
    fn backward(
        &mut self,
        ids: &Tensor,
        positions: Option<&Tensor>,
        output_grad: &Tensor,
        tokens_grad: Option<&mut Tensor>,
        position_table_grad: Option<&mut Tensor>,
    ) -> Result<()>;
}

impl Spec for EmbeddingSpec {
    fn output(&self, input: Shape) -> Result<Shape> {
        let [batch, sequence] = *input else { bail!("expected ids of shape [batch, sequence], got {input}") };
        Ok([batch, sequence, self.width].into())
    }
}
