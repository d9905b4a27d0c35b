//! From logits to tokens, on the device, so that only the tokens travel.

use anyhow::Result;

use super::{Factories, Made, OperationKind, Spec, Workspace, map_width};
use crate::{Shape, Tensor};

/// Chooses one token from each row of `[.., vocab]`.
#[derive(Clone, Copy, Debug)]
pub struct SamplerSpec {
    /// The width of a row.
    pub vocab: usize,
    /// The ids that may be chosen are below this: a model's vocabulary can be padded beyond its tokenizer's.
    pub real: usize,
}

/// How one row is sampled. Of equal logits, the lower id counts as the likelier.
#[derive(Clone, Copy, Debug)]
pub struct Draw {
    /// 0 takes the likeliest token.
    pub temperature: f64,
    /// Keeps this many of the likeliest, or all if it is 0.
    pub top_k: usize,
    /// Then keeps the fewest of the likeliest whose probabilities reach this.
    pub top_p: f64,
    /// A point in `[0, 1)` on the kept tokens' probabilities, laid end to end in the order of their ids.
    pub uniform: f64,
}

/// A chosen token.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Pick {
    /// Its id.
    pub id: u32,
    /// Under the raw logits. It is not finite if one of them is NaN or infinitely large.
    pub logprob: f32,
}

#[allow(missing_docs)]
pub trait SamplerOp: Send {
    /// `draws` and `picks` have one entry for each row. This is the one operation that waits for the device.
    fn choose(&mut self, logits: &Tensor, draws: &[Draw], picks: &mut [Pick]) -> Result<()>;
}

impl Spec for SamplerSpec {
    type Op = dyn SamplerOp;

    fn kind(&self) -> OperationKind {
        OperationKind::Sampler
    }

    fn output(&self, input: Shape) -> Result<Shape> {
        map_width(input, self.vocab, 1)
    }

    fn make(&self, device: &dyn Factories, input: Shape, workspace: &mut Workspace) -> Made<Self::Op> {
        device.sampler(self, input, workspace)
    }
}
