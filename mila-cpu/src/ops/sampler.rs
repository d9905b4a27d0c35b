//! From logits to a token, with no full sort of the vocabulary.

use anyhow::{Result, ensure};
use mila_core::backend::Workspace;
use mila_core::ops::{Draw, Pick, SamplerOp, SamplerSpec};
use mila_core::{Element, Shape, Tensor};

use super::softmax::Distribution;
use crate::engine::Engine;
use crate::matrix::Matrix;
use crate::simd::{Simd, math};

pub struct Sampler<S> {
    simd: S,
    spec: SamplerSpec,
    candidates: Vec<Candidate>,
}

/// A logit or, later, a weight; and its id.
type Candidate = (f32, u32);

fn likeliest_first(a: &Candidate, b: &Candidate) -> std::cmp::Ordering {
    b.0.total_cmp(&a.0).then(a.1.cmp(&b.1))
}

fn total(candidates: &[Candidate]) -> f64 {
    candidates.iter().map(|candidate| f64::from(candidate.0)).sum()
}

/// The index at which the running sum of weights first is `enough`, or else the last.
fn reaching(candidates: &[Candidate], enough: impl Fn(f64) -> bool) -> usize {
    let mut sum = 0.0;
    let found = candidates.iter().position(|candidate| {
        sum += f64::from(candidate.0);
        enough(sum)
    });
    found.unwrap_or(candidates.len() - 1)
}

impl<S: Simd> Sampler<S> {
    pub fn new(engine: Engine<S>, spec: &SamplerSpec, _: Shape, _: &mut Workspace) -> Result<Self> {
        Ok(Self { simd: engine.simd, spec: *spec, candidates: Vec::with_capacity(spec.real) })
    }

    fn draw(&mut self, logits: &[S::T], largest: f64, draw: &Draw) -> usize {
        let candidates = &mut self.candidates;
        candidates.clear();
        candidates.extend(logits.iter().map(|logit| (logit.into_f64() - largest) as f32).zip(0..));
        if (1..candidates.len()).contains(&draw.top_k) {
            candidates.select_nth_unstable_by(draw.top_k, likeliest_first);
            candidates.truncate(draw.top_k);
        }
        for (weight, _) in candidates.iter_mut() {
            *weight = ((f64::from(*weight) / draw.temperature) as f32).exp();
        }
        if draw.top_p < 1.0 {
            // All the tokens below this together weigh less than what is cut, so they need no sorting.
            let all = total(candidates);
            let floor = ((1.0 - draw.top_p) * all / candidates.len() as f64).min(1.0);
            candidates.retain(|candidate| f64::from(candidate.0) >= floor);
            candidates.sort_unstable_by(likeliest_first);
            candidates.truncate(reaching(candidates, |sum| sum >= draw.top_p * all) + 1);
        }
        if candidates.len() < logits.len() || draw.top_p < 1.0 {
            candidates.sort_unstable_by_key(|candidate| candidate.1);
        }
        let point = draw.uniform * total(candidates);
        candidates[reaching(candidates, |sum| sum > point)].1 as usize
    }
}

impl<S: Simd> SamplerOp for Sampler<S> {
    fn choose(&mut self, logits: &Tensor, draws: &[Draw], picks: &mut [Pick]) -> Result<()> {
        ensure!(draws.len() == picks.len(), "{} draws can't give {} picks", draws.len(), picks.len());
        let (s, logits) = (self.simd, Matrix::<S::T>::sized(logits, draws.len(), self.spec.vocab)?);
        for (row, (draw, pick)) in draws.iter().zip(picks).enumerate() {
            let (row, real) = (logits.row(row), &logits.row(row)[..self.spec.real]);
            let (log_sum, largest) = s.run(
                #[inline(always)]
                || {
                    let all = Distribution::of(s, row);
                    (all.shift.into_f64() + all.sum.into_f64().ln(), math::largest(s, real))
                },
            );
            let id = if draw.temperature == 0.0 || !(largest.into_f64() - log_sum).is_finite() {
                real.iter().position(|&logit| logit == largest).unwrap_or(0)
            } else {
                self.draw(real, largest.into_f64(), draw)
            };
            *pick = Pick { id: id as u32, logprob: (row[id].into_f64() - log_sum) as f32 };
        }
        Ok(())
    }
}
