//! From logits to tokens, on the device, so that only the tokens travel.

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
    pub fn picks_per_row(&self, draws: &[Draw], seen: &[u32], picks: &[Pick]) -> Result<usize> {
        let rows = draws.len();
        let each = picks.len() / draws.len().max(1);
        let fits = picks.len() == rows * each && (1..=1 + Self::ALTERNATIVES.min(self.real)).contains(&each);
        ensure!(fits, "{rows} draws can't give {} picks", picks.len());
        let sets = if draws.iter().any(|draw| draw.penalty != 1.0) { rows } else { 0 };
        ensure!(seen.len() == sets * self.set_words(), "expected {sets} sets of seen ids");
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
    /// Each row has a draw, and a set in `seen` if any row has a penalty. Its share of `picks` gets the choice and
    /// then, as far as there is room, the likeliest ids by raw logit. This is the one operation that waits.
    fn choose(&mut self, logits: &Tensor, draws: &[Draw], seen: &[u32], picks: &mut [Pick]) -> Result<()>;
}

impl Spec for SamplerSpec {
    fn output(&self, input: Shape) -> Result<Shape> {
        map_width(input, self.vocab, 1)
    }
}
