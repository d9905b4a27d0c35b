//! From logits to a token.

use anyhow::{Result, ensure};
use mila_core::backend::Workspace;
use mila_core::ops::{Draw, Op, Pick, SamplerSpec};
use mila_core::{Mode, Tensor};
use mila_nn::limits;

/// How tokens are chosen, and when to stop.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// The most new tokens for each prompt.
    pub max_tokens: usize,
    /// What logits are divided by. 0 always takes the most likely token.
    pub temperature: f64,
    /// Keeps only this many of the most likely tokens, or all if it is 0.
    pub top_k: usize,
    /// Then keeps the fewest of the most likely whose probabilities add up to this.
    pub top_p: f64,
    /// The same seed and prompt give the same tokens, whatever else is in the batch.
    pub seed: u64,
    /// Whether to emit end tokens and carry on.
    pub ignore_eos: bool,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { max_tokens: 256, temperature: 1.0, top_k: 0, top_p: 1.0, seed: 0, ignore_eos: false }
    }
}

impl Sampling {
    /// Always the most likely token.
    pub fn greedy(max_tokens: usize) -> Self {
        Self { max_tokens, temperature: 0.0, ..Self::default() }
    }

    pub(super) fn check(&self) -> Result<()> {
        ensure!(
            self.top_p > 0.0 && self.top_p <= 1.0,
            "`top_p` must be above 0 and at most 1, got {}",
            self.top_p
        );
        limits::non_negative(&[("temperature", self.temperature)])
    }
}

/// Chooses tokens on the logits' device, without allocating.
pub(super) struct Sampler {
    op: Op<SamplerSpec>,
    draws: Vec<Draw>,
    picks: Vec<Pick>,
}

impl Sampler {
    /// For up to as many rows as `logits` has, of which only the first `real` ids may be chosen.
    pub fn new(logits: &Tensor, real: usize) -> Result<Self> {
        let (rows, vocab) = (logits.shape().rows(), logits.shape().width());
        let mut op = Op::new(SamplerSpec { vocab, real: real.clamp(1, vocab) });
        let mut workspace = Workspace::new(logits.device(), logits.dtype(), Mode::Evaluation, true);
        op.build(logits.shape(), &mut workspace)?;
        workspace.finish(false)?;
        Ok(Self { op, draws: Vec::with_capacity(rows), picks: Vec::with_capacity(rows) })
    }

    /// A token for each row, given its point in `[0, 1)`.
    pub fn choose(
        &mut self,
        logits: &Tensor,
        &Sampling { temperature, top_k, top_p, .. }: &Sampling,
        uniforms: impl Iterator<Item = f64>,
    ) -> Result<&[Pick]> {
        self.draws.clear();
        self.draws.extend(uniforms.map(|uniform| Draw { temperature, top_k, top_p, uniform }));
        self.picks.resize(self.draws.len(), Pick::default());
        if !self.draws.is_empty() {
            self.op.ready(logits)?.0.choose(logits, &self.draws, &mut self.picks)?;
        }
        ensure!(
            self.picks.iter().all(|pick| pick.logprob.is_finite()),
            "the model's logits are non-finite; its weights are damaged, or overflow their dtype"
        );
        Ok(&self.picks)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{CpuOptions, Isa};

    fn choose(
        isa: Isa,
        logits: &[f32],
        real: usize,
        sampling: &Sampling,
        points: usize,
    ) -> Result<Vec<Pick>> {
        let device = CpuOptions::default().isa(isa).threads(1).open()?;
        let logits = Tensor::from_slice(&logits.repeat(points), [points, logits.len()], &device)?;
        let uniforms = (0..points).map(|point| point as f64 / points as f64);
        Ok(Sampler::new(&logits, real)?.choose(&logits, sampling, uniforms)?.to_vec())
    }

    #[test]
    fn each_setting_gives_its_distribution() {
        // Ids 5 to 7 are padding, and the largest logit is among them.
        let logits = [0.1f32, 0.4, 0.05, 0.25, 0.2, 0.5, 0.5, 8.0].map(f32::ln);
        // The temperature, top-k, top-p, and the weights of ids 0 to 4.
        let table = [
            (0.0, 0, 1.0, [0.0, 1.0, 0.0, 0.0, 0.0]),
            (1e-300, 0, 1.0, [0.0, 1.0, 0.0, 0.0, 0.0]),
            (1.0, 0, 1.0, [0.1, 0.4, 0.05, 0.25, 0.2]),
            (0.5, 99, 1.0, [0.01, 0.16, 0.0025, 0.0625, 0.04]),
            (1.0, 2, 1.0, [0.0, 0.4, 0.0, 0.25, 0.0]),
            (1.0, 0, 0.8, [0.0, 0.4, 0.0, 0.25, 0.2]),
            (1.0, 0, 1e-9, [0.0, 1.0, 0.0, 0.0, 0.0]),
            (1.0, 3, 0.7, [0.0, 0.4, 0.0, 0.25, 0.0]),
        ];
        for (temperature, top_k, top_p, weights) in table {
            let (sampling, mut counts) =
                (Sampling { temperature, top_k, top_p, ..Sampling::default() }, [0.0; 5]);
            for Pick { id, logprob } in choose(Isa::available()[0], &logits, 5, &sampling, 1000).unwrap() {
                assert!((logprob - (logits[id as usize] - 10f32.ln())).abs() < 1e-5);
                counts[id as usize] += 1.0;
            }
            for (count, weight) in counts.iter().zip(weights) {
                assert!(
                    (count - 1000.0 * weight / weights.iter().sum::<f64>()).abs() <= 1.001,
                    "{sampling:?}: {counts:?}"
                );
            }
        }
    }

    #[test]
    fn non_finite_logits_are_an_error() {
        for bad in [f32::NAN, f32::INFINITY] {
            for (isa, real) in Isa::available().into_iter().flat_map(|isa| [(isa, 1), (isa, 3)]) {
                assert!(
                    choose(isa, &[0.0, bad, 1.0], real, &Sampling::default(), 1).is_err(),
                    "{bad} on {isa}"
                );
            }
        }
    }
}
