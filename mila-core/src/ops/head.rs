//! A language model's head (`lm_head`): fused with cross-entropy, or followed by a soft cap on the logits.

use anyhow::{Result, bail};

use super::{AdapterGrads, Math, Spec, map_width};
use crate::{Shape, Tensor, Weights};

/// Fused linear cross-entropy: the head's matmul and the log-softmax run on one chunk of rows at a time, so the
/// `[rows, vocab]` logits never exist all at once.
#[derive(Clone, Copy, Debug)]
pub struct HeadSpec {
    pub width: usize,
    pub vocab: usize,
    /// Each logit `z` counts as `soft_cap * tanh(z / soft_cap)`.
    pub soft_cap: Option<f64>,
    pub math: Math,
    /// The head of another model, whose logits a call may compare its own with.
    pub teacher: Option<TeacherSpec>,
}

/// A teacher's head. Its logits are `scale * input * weight^T`, and then capped.
#[derive(Clone, Copy, Debug)]
pub struct TeacherSpec {
    pub width: usize,
    /// Two models with one tokenizer may pad it differently. The teacher's softmax covers the ids that both have.
    pub vocab: usize,
    pub scale: f64,
    pub soft_cap: Option<f64>,
    pub math: Math,
}

/// Makes a row's loss that of distillation, where `p` and `q` are the teacher's and the student's softmax at
/// `temperature`: `(1 - label_weight) * temperature^2 * KL(p, q) + label_weight * cross-entropy`.
#[derive(Clone, Copy)]
pub struct HeadTeacher<'a> {
    /// `[rows, teacher's width]`
    pub input: &'a Tensor,
    /// `[teacher's vocab, teacher's width]`
    pub weight: &'a Weights,
    pub temperature: f64,
    pub label_weight: f64,
}

/// What a call of the fused head writes, apart from gradients.
pub enum HeadOutput<'a> {
    /// An f64 scalar, to which each row's cross-entropy is added.
    TotalLoss(&'a mut Tensor),
    /// `[rows]`, overwritten with each row's log-probability of its target. It is f32, or f64 in an f64 build.
    LogProbs(&'a mut Tensor),
    /// f64 `[3]`, to which each row adds its cross-entropy, its `KL(p, q)`, and 1 if both models have the same likeliest
    /// token. The teacher's logits too exist only a chunk at a time.
    TotalsAgainst(HeadTeacher<'a>, &'a mut Tensor),
    /// The call is only for its gradients.
    Nothing,
}

/// The scalar that the fused head takes the gradients of.
#[derive(Clone, Copy)]
pub enum HeadScalar<'a> {
    /// This factor times the summed loss. For a mean it is one over the targets of the whole step.
    ScaledLoss(f64),
    /// `sum(weights * log_probs)`, for these weights of `[rows]` in the type of the log-probabilities.
    WeightedLogProbs(&'a Tensor),
}

impl HeadScalar<'_> {
    /// The factor on every row's loss, as distillation needs it.
    pub fn uniform(self) -> Result<f64> {
        match self {
            Self::ScaledLoss(scale) => Ok(scale),
            Self::WeightedLogProbs(_) => bail!("a loss against a teacher has no weight for each row"),
        }
    }
}

/// The gradients that a call of the fused head makes, while it has each chunk's logits.
pub struct HeadGrads<'a> {
    pub of: HeadScalar<'a>,
    /// `[vocab, width]`, added to, unless the weight is frozen.
    pub weight: Option<&'a mut Tensor>,
    /// `[rows, width]`, overwritten.
    pub input: &'a mut Tensor,
}

/// A LoRA adapter on the head, which adds `input * weight^T` to the logits.
pub struct HeadAdapter<'a> {
    /// `[rows, rank]`
    pub input: &'a Tensor,
    /// `[vocab, rank]`
    pub weight: &'a Tensor,
    /// The adapter's gradients, which must be given whenever the head's own are.
    pub grads: Option<AdapterGrads<'a>>,
}

/// The forward and the backward pass are one call, so that next-token training computes the logits only once. A loss
/// that needs the log-probabilities before it knows their weights calls twice.
pub trait HeadOp: Send {
    /// Scores `[rows, width]` of `input` against i32 `targets` of `[rows]`, with a `weight` of `[vocab, width]`.
    ///
    /// A row whose target is negative has a loss, a log-probability and a gradient of 0, whatever its weight is.
    fn run(
        &mut self,
        input: &Tensor,
        weight: &Weights,
        targets: &Tensor,
        output: HeadOutput<'_>,
        grads: Option<HeadGrads<'_>>,
        adapter: Option<HeadAdapter<'_>>,
    ) -> Result<()>;
}

impl Spec for HeadSpec {
    fn output(&self, input: Shape) -> Result<Shape> {
        map_width(input, self.width, 1)
    }

    fn flops(&self, input: Shape) -> f64 {
        2.0 * input.elements() as f64 * self.vocab as f64
    }
}

/// Logit soft-capping, for a head whose logits go to the caller: `z` becomes `cap * tanh(z / cap)`. It is built for
/// the shape of the head's input, `[.., width]`.
#[derive(Clone, Copy, Debug)]
pub struct SoftCapSpec {
    pub width: usize,
    pub vocab: usize,
    pub cap: f64,
    /// Whether `backward` gets the head's weight in its packed form, and must unpack it.
    pub unpacks: bool,
}

/// The soft cap saves nothing for `backward`: a buffer for all the logits would dwarf a build that only ever runs the
/// fused loss.
pub trait SoftCapOp: Send {
    /// Caps `[rows, vocab]` logits in place.
    fn forward(&mut self, logits: &mut Tensor) -> Result<()>;

    /// The backward pass of cap and head together, which recomputes the logits a chunk of rows at a time.
    /// It adds to `weight_grad` and overwrites `input_grad`.
    fn backward(
        &mut self,
        input: &Tensor,
        weight: &Weights,
        logits_grad: &Tensor,
        weight_grad: Option<&mut Tensor>,
        input_grad: &mut Tensor,
    ) -> Result<()>;
}

impl Spec for SoftCapSpec {
    fn output(&self, input: Shape) -> Result<Shape> {
        map_width(input, self.width, self.vocab)
    }
}
