//! From logits to a token, a task for each row. Every pass over the whole vocabulary is vectorised.

mod ranking;

use anyhow::Result;
use bytemuck::{cast, cast_slice_mut};
use mila_core::backend::Workspace;
use mila_core::ops::{Adjustments, Bias, Draw, Pick, SamplerOp, SamplerSpec};
use mila_core::{Element, Shape, Tensor};
use num_traits::{Float, Zero};
use ranking::{BLOCK, Candidates, best_first, total};

use super::softmax::Distribution;
use crate::engine::Engine;
use crate::matrix::{Matrix, MatrixMut};
use crate::pool::Scratch;
use crate::simd::{Simd, Vector, math};

pub struct Sampler<S> {
    engine: Engine<S>,
    spec: SamplerSpec,
}

impl<S: Simd> Sampler<S> {
    pub fn new(engine: Engine<S>, spec: &SamplerSpec, _: Shape, workspace: &mut Workspace) -> Result<Self> {
        if workspace.has_storage() {
            let rows = Scratch::bytes::<S::T>(&[spec.real, spec.real.div_ceil(BLOCK)]);
            engine.pool.reserve(rows + Candidates::scratch_bytes(spec.real))?;
        }
        Ok(Self { engine, spec: *spec })
    }
}

impl<S: Simd> SamplerOp for Sampler<S> {
    fn choose(
        &mut self,
        logits: &Tensor,
        draws: &[Draw],
        adjustments: Adjustments<'_>,
        picks: &mut [Pick],
    ) -> Result<()> {
        let s = self.engine.simd;
        let spec = self.spec;
        let each = self.spec.picks_per_row(draws, adjustments, picks)?;
        let logits = Matrix::<S::T>::sized(logits, draws.len(), spec.vocab)?;
        let picks = MatrixMut::<i32>::new(cast_slice_mut(picks), draws.len(), 2 * each);
        self.engine.tasks(
            draws.len(),
            #[inline(always)]
            |index, mut scratch| {
                // SAFETY: each task has its own row.
                let picks = unsafe { picks.claim(index..index + 1, 0..2 * each) }.into_row(0);
                let raw = logits.row(index);
                let draw = &draws[index];
                let picks = cast_slice_mut::<_, [i32; 2]>(picks);
                let all = Distribution::of(s, raw);
                let log_sum_exp = all.shift.into_f64() + all.sum.into_f64().ln();
                let pick = |id: usize| {
                    cast(Pick { id: id as u32, logprob: (raw[id].into_f64() - log_sum_exp) as f32 })
                };
                if !log_sum_exp.is_finite() {
                    return picks.fill(pick(0));
                }
                let mut row = Row::new(s, &raw[..spec.real], &mut scratch);
                if each > 1 {
                    row.candidates.gather_best(row.values, row.bounds, each - 1);
                    row.candidates.kept().sort_unstable_by(best_first);
                    for (to, candidate) in picks[1..].iter_mut().zip(row.candidates.kept()) {
                        *to = pick(candidate.id as usize);
                    }
                }
                let set = index * spec.set_words()..(index + 1) * spec.set_words();
                if draw.penalty != 1.0 {
                    row.penalize(&adjustments.seen[set.clone()], draw.penalty);
                }
                row.add(&adjustments.biases[adjustments.biases_of(index)]);
                if let Some(allowed) = adjustments.allowed.get(set) {
                    row.keep_only(allowed);
                }
                picks[0] = pick(row.draw(draw));
            },
        );
        Ok(())
    }
}

struct Row<'a, S: Simd> {
    s: S,
    /// The logits, which may later become weights.
    values: &'a mut [S::T],
    /// For each block, the largest logit or the sum of the weights.
    bounds: &'a mut [S::T],
    candidates: Candidates<'a>,
}

impl<'a, S: Simd> Row<'a, S> {
    #[inline(always)]
    fn new(s: S, logits: &[S::T], scratch: &mut Scratch<'a>) -> Self {
        let values = scratch.take(logits.len());
        let bounds = scratch.take(logits.len().div_ceil(BLOCK));
        values.copy_from_slice(logits);
        for (block, top) in values.chunks(BLOCK).zip(bounds.iter_mut()) {
            *top = math::largest(s, block);
        }
        Self { s, values, bounds, candidates: Candidates::new(logits.len(), scratch) }
    }

    #[inline(always)]
    fn penalize(&mut self, seen: &[u32], penalty: f32) {
        let penalty = S::T::from_f64(penalty.into());
        for ((block, top), words) in
            self.values.chunks_mut(BLOCK).zip(self.bounds.iter_mut()).zip(seen.chunks(BLOCK / 32))
        {
            for (values, mut bits) in block.chunks_mut(32).zip(words.iter().copied()) {
                while let Some(value) = values.get_mut(bits.trailing_zeros() as usize) {
                    *value = if *value > S::T::zero() { *value / penalty } else { *value * penalty };
                    bits &= bits - 1;
                }
            }
            *top = math::largest(self.s, block);
        }
    }

    #[inline(always)]
    fn add(&mut self, biases: &[Bias]) {
        for in_block in biases.chunk_by(|a, b| a.id as usize / BLOCK == b.id as usize / BLOCK) {
            for bias in in_block {
                self.values[bias.id as usize] += S::T::from_f64(bias.value.into());
            }
            let block = in_block[0].id as usize / BLOCK;
            let end = self.values.len().min((block + 1) * BLOCK);
            self.bounds[block] = math::largest(self.s, &self.values[block * BLOCK..end]);
        }
    }

    #[inline(always)]
    fn keep_only(&mut self, allowed: &[u32]) {
        for ((block, top), words) in
            self.values.chunks_mut(BLOCK).zip(self.bounds.iter_mut()).zip(allowed.chunks(BLOCK / 32))
        {
            if words.iter().all(|&bits| bits == u32::MAX) {
                continue;
            }
            for (values, bits) in block.chunks_mut(32).zip(words) {
                for (bit, value) in values.iter_mut().enumerate() {
                    *value = if bits >> bit & 1 == 1 { *value } else { S::T::neg_infinity() };
                }
            }
            *top = math::largest(self.s, block);
        }
    }

    #[inline(always)]
    fn draw(&mut self, draw: &Draw) -> usize {
        let top = math::largest(self.s, self.bounds);
        if draw.temperature == 0.0 || !top.is_finite() {
            let first = BLOCK * self.bounds.iter().position(|&bound| bound == top).unwrap_or(0);
            return first + self.values[first..].iter().position(|&logit| logit == top).unwrap_or(0);
        }
        // The clamp keeps `logit * scale` from being 0 times infinity.
        let scale = draw.temperature.recip().clamp(1e-30, 1e30);
        let all = if (1..self.values.len()).contains(&draw.top_k) {
            self.candidates.gather_best(self.values, self.bounds, draw.top_k);
            for candidate in self.candidates.kept() {
                candidate.value = ((candidate.value - top.into_f64() as f32) * scale as f32).exp();
            }
            total(self.candidates.kept())
        } else if draw.top_p < 1.0 {
            let all = self.weigh(top, scale, 0.0);
            let floor = self.floor_for(draw.top_p * all);
            self.candidates.gather(self.values, self.bounds, floor);
            all
        } else {
            let point = draw.uniform * self.weigh(top, scale, draw.min_p);
            let (block, point) = locate(self.bounds.iter().map(|sum| sum.into_f64()), point);
            let weights = self.values[block * BLOCK..].iter().take(BLOCK);
            return block * BLOCK + locate(weights.map(|weight| weight.into_f64()), point).0;
        };
        if draw.top_p < 1.0 {
            self.candidates.keep_sum(draw.top_p * all);
        }
        self.candidates.retain(|candidate| candidate.value >= draw.min_p as f32);
        let kept = self.candidates.kept();
        kept[locate(kept.iter().map(|candidate| candidate.value.into()), draw.uniform * total(kept)).0].id
            as usize
    }

    /// Turns the logits into weights, the best being 1 and any below `floor` 0, and gives their sum.
    #[inline(always)]
    fn weigh(&mut self, top: S::T, scale: f64, floor: f64) -> f64 {
        let s = self.s;
        let mut all = 0.0;
        for (block, bound) in self.values.chunks_mut(BLOCK).zip(self.bounds.iter_mut()) {
            let mut sum = s.zero();
            for i in s.steps(block.len()) {
                let logits = s.load_or(block, i, S::T::neg_infinity());
                let weights = math::exp(s, (logits - s.splat(top)) * s.constant(scale));
                let weights = weights.if_below(s.constant(floor), s.zero(), weights);
                s.store(block, i, weights);
                sum = sum + weights;
            }
            *bound = sum.sum();
            all += bound.into_f64();
        }
        all
    }

    /// A threshold such that the weights at or above it sum to more than `need`. A higher one leaves fewer
    /// candidates.
    #[inline(always)]
    fn floor_for(&self, need: f64) -> f32 {
        let s = self.s;
        for floor in (1..=8).map(|step| 0.125f64.powi(step)) {
            let mut above = 0.0;
            for (block, bound) in self.values.chunks(BLOCK).zip(self.bounds.iter()) {
                if bound.into_f64() >= floor {
                    let mut sum = s.zero();
                    for i in s.steps(block.len()) {
                        let weights = s.load(block, i);
                        sum = sum + weights.if_below(s.constant(floor), s.zero(), weights);
                    }
                    above += sum.sum().into_f64();
                }
            }
            // The margin covers the rounding of these sums.
            if above > need * (1.0 + 1e-5) {
                return floor as f32;
            }
        }
        0.0
    }
}

/// Inverse-CDF sampling: the index of the weight that `point` falls in when they are laid end to end, and how far
/// into it. A point that rounding has left beyond the end falls in the last weight that is not zero.
fn locate(weights: impl Iterator<Item = f64>, mut point: f64) -> (usize, f64) {
    let mut found = (0, 0.0);
    for (index, weight) in weights.enumerate().filter(|&(_, weight)| weight > 0.0) {
        found = (index, point);
        point -= weight;
        if point < 0.0 {
            break;
        }
    }
    found
}
