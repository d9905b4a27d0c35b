//! From logits to tokens, on the device, so that only the tokens travel.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::{Spec, map_width};
use crate::{Shape, Tensor};

/// Chooses one token from each row of `[.., vocab]`.
#[derive(Clone, Copy, Debug)]
pub struct SamplerSpec {
    /// The width of a row.
    pub vocab: usize,
    /// The ids that may be chosen are below this: a model's vocabulary can be padded beyond its tokenizer's.
    pub real: usize,
}

impl SamplerSpec {
    /// The most alternatives that a row can ask for.
    pub const ALTERNATIVES: usize = 20;

    /// The number of words in a bit set of ids, in which id `i` is bit `i % 32` of word `i / 32`.
    pub fn set_words(&self) -> usize {
        self.real.div_ceil(32)
    }

    /// Checks the arguments of [`SamplerOp::choose`], and gives the picks of each row.
    pub fn picks_per_row(
        &self,
        draws: &[Draw],
        adjustments: Adjustments<'_>,
        picks: &[Pick],
    ) -> Result<usize> {
        let Adjustments { seen, biases, allowed } = adjustments;
        let rows = draws.len();
        let each = picks.len() / draws.len().max(1);
        let fits = picks.len() == rows * each && (1..=1 + Self::ALTERNATIVES.min(self.real)).contains(&each);
        ensure!(fits, "{rows} draws can't give {} picks", picks.len());
        let sets = if draws.iter().any(|draw| draw.penalty != 1.0) { rows } else { 0 };
        ensure!(seen.len() == sets * self.set_words(), "expected {sets} sets of seen ids");
        ensure!(
            [0, rows * self.set_words()].contains(&allowed.len()),
            "expected {rows} sets of allowed ids, or none"
        );
        let is_inside = |bias: &Bias| (bias.row as usize) < rows && (bias.id as usize) < self.real;
        ensure!(
            biases.iter().all(is_inside) && biases.is_sorted_by(|a, b| (a.row, a.id) < (b.row, b.id)),
            "biases must be within the logits, and sorted by row and id"
        );
        Ok(each)
    }
}

/// How one row is sampled, in the order of the fields. Of equal logits, the lower id counts as the likelier.
#[derive(Clone, Copy, Debug)]
pub struct Draw {
    /// The repetition penalty: divides the positive logits of the seen ids, and multiplies the negative ones.
    pub penalty: f32,
    /// 0 takes the likeliest token.
    pub temperature: f64,
    /// Keeps this many of the likeliest, or all if it is 0.
    pub top_k: usize,
    /// Then keeps the fewest of the likeliest whose probabilities reach this.
    pub top_p: f64,
    /// Then keeps those that are at least this share as likely as the likeliest.
    pub min_p: f64,
    /// A point in `[0, 1)` on the kept tokens' probabilities, laid end to end in the order of their ids.
    pub uniform: f64,
}

/// What changes the logits before the draws, in the order of the fields. Log-probabilities are those of the raw logits.
#[derive(Clone, Copy, Debug, Default)]
pub struct Adjustments<'a> {
    /// `[rows, set_words]`: the ids that each row's repetition penalty applies to. It is empty if no row has one.
    pub seen: &'a [u32],
    /// What is added to single logits, sorted by row and then by id. No logit has two.
    pub biases: &'a [Bias],
    /// `[rows, set_words]`: the only ids that each row may draw. It is empty if all may draw any.
    pub allowed: &'a [u32],
}

impl Adjustments<'_> {
    /// Where the biases of `row` are.
    pub fn biases_of(&self, row: usize) -> Range<usize> {
        let start = |row: usize| self.biases.partition_point(|bias| (bias.row as usize) < row);
        start(row)..start(row + 1)
    }
}

/// An amount to add to one logit.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Bias {
    /// The logit's row.
    pub row: u32,
    /// Its token id.
    pub id: u32,
    /// The amount.
    pub value: f32,
}

/// A chosen token.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Pick {
    /// Its id.
    pub id: u32,
    /// Its log-probability under the raw logits. It is not finite if one of them is NaN or infinitely large.
    pub logprob: f32,
}

/// The rows of one call may each be sampled in their own way.
pub trait SamplerOp: Send {
    /// Each row has a draw. Its share of `picks` gets the choice and then, as far as there is room, the likeliest ids by
    /// raw logit. This is the one operation that waits.
    fn choose(
        &mut self,
        logits: &Tensor,
        draws: &[Draw],
        adjustments: Adjustments<'_>,
        picks: &mut [Pick],
    ) -> Result<()>;
}

impl Spec for SamplerSpec {
    fn output(&self, input: Shape) -> Result<Shape> {
        map_width(input, self.vocab, 1)
    }
}
