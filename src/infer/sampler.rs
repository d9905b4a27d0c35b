//! Sampling tokens from logits, on the device that holds them.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use mila_core::backend::Workspace;
use mila_core::ops::{Adjustments, Bias, Draw, Op, Pick, SamplerSpec};
use mila_core::{Mode, Random, Tensor};

use super::Sampling;

/// The token ids that a row may draw.
#[derive(Clone, Copy)]
pub(super) enum Allowed<'a> {
    Any,
    /// A bit for each id.
    Set(&'a [u32]),
    /// This is how a prompt's token gets its log-probability.
    Only(u32),
}

/// What the sampler needs for one row of logits.
#[derive(Clone, Copy)]
pub(super) struct SamplerRow<'a> {
    pub sampling: &'a Sampling,
    /// The random draw that picks the token, in `[0, 1)`.
    pub uniform: f64,
    pub history: &'a History,
    /// The guesses before this row, which count as history too.
    pub guessed: &'a [u32],
    pub allowed: Allowed<'a>,
}

impl SamplerRow<'_> {
    /// Appends what `logit_bias` and the frequency and presence penalties add to the logits, as row number `row`.
    fn push_biases(&self, row: u32, biases: &mut Vec<Bias>) {
        let Sampling { logit_bias, frequency_penalty, presence_penalty, .. } = self.sampling;
        let counts = &self.history.counts;
        let guessed = if self.sampling.counts_tokens() { self.guessed } else { &[] };
        let bias = |&id: &u32| {
            let count = counts.get(&id).unwrap_or(&0) + guessed.iter().filter(|&&guess| guess == id).count();
            let penalty = if count > 0 { count as f64 * frequency_penalty + presence_penalty } else { 0.0 };
            Bias { row, id, value: (logit_bias.get(&id).unwrap_or(&0.0) - penalty) as f32 }
        };
        let start = biases.len();
        biases.extend(logit_bias.keys().chain(counts.keys()).chain(guessed).map(bias));
        biases[start..].sort_unstable_by_key(|bias| bias.id);
    }
}

/// What a sequence's next token follows from.
#[derive(Clone, Copy)]
pub(super) struct NextToken<'a> {
    pub window: &'a [u32],
    pub cache_id: usize,
    pub sampling: &'a Sampling,
    pub history: &'a History,
    /// Its index among the new tokens.
    pub index: usize,
}

impl<'a> NextToken<'a> {
    /// How the token after `guessed` is sampled. The random draw depends only on the seed and the number of new
    /// tokens, and so not on the rest of the batch.
    pub fn sampler_row(self, guessed: &'a [u32], allowed: Allowed<'a>) -> SamplerRow<'a> {
        let uniform = Random::new(self.sampling.seed).uniform((self.index + guessed.len()) as u64);
        SamplerRow { sampling: self.sampling, uniform, history: self.history, guessed, allowed }
    }
}

/// Adds `id` to a bitset of token ids, in the form that the sampling operation reads. An id beyond it is left out.
pub(super) fn insert(set: &mut [u32], id: u32) {
    if let Some(word) = set.get_mut(id as usize / 32) {
        *word |= 1 << (id % 32);
    }
}

/// What the penalties know of a sequence.
pub(super) struct History {
    /// A bit for each id in the prompt or the new tokens.
    seen: Vec<u32>,
    /// How often each id is among the new tokens, if there is a frequency or presence penalty.
    counts: BTreeMap<u32, usize>,
}

impl History {
    pub fn new(vocab: usize, prompt: &[u32], sampling: &Sampling) -> Self {
        let mut seen = vec![0; vocab.div_ceil(32)];
        if sampling.repetition_penalty != 1.0 {
            for &id in prompt {
                insert(&mut seen, id);
            }
        }
        Self { seen, counts: BTreeMap::new() }
    }

    pub fn push(&mut self, id: u32, sampling: &Sampling) {
        insert(&mut self.seen, id);
        if sampling.counts_tokens() {
            *self.counts.entry(id).or_default() += 1;
        }
    }
}

/// Chooses tokens on the logits' device, without allocating.
pub(super) struct Sampler {
    op: Op<SamplerSpec>,
    /// `[rows]`
    draws: Vec<Draw>,
    /// These three are the parts of [`Adjustments`].
    seen: Vec<u32>,
    biases: Vec<Bias>,
    allowed: Vec<u32>,
    /// `[rows, 1 + alternatives]`
    picks: Vec<Pick>,
}

impl Sampler {
    /// A sampler for up to as many rows as `logits` has. Token ids from `real` on are padding, and are never chosen.
    pub fn new(logits: &Tensor, real: usize) -> Result<Self> {
        let rows = logits.shape().rows();
        let vocab = logits.shape().width();
        let mut op = Op::new(SamplerSpec { vocab, real: real.clamp(1, vocab) });
        let mut workspace = Workspace::new(logits.device(), logits.dtype(), Mode::Evaluation, true);
        op.build(logits.shape(), &mut workspace)?;
        workspace.finish(false)?;
        Ok(Self {
            draws: Vec::with_capacity(rows),
            seen: Vec::with_capacity(rows * op.spec.set_words()),
            biases: Vec::new(),
            allowed: Vec::with_capacity(rows * op.spec.set_words()),
            picks: Vec::with_capacity(rows * (1 + SamplerSpec::ALTERNATIVES)),
            op,
        })
    }

    /// Fills `seen`, `biases` and `allowed`.
    fn adjust<'a>(&mut self, rows: impl Iterator<Item = SamplerRow<'a>> + Clone) {
        let words = self.op.spec.set_words();
        self.seen.clear();
        if self.draws.iter().any(|draw| draw.penalty != 1.0) {
            for row in rows.clone() {
                let start = self.seen.len();
                self.seen.extend_from_slice(&row.history.seen[..words]);
                for &id in row.guessed {
                    insert(&mut self.seen[start..], id);
                }
            }
        }

        self.biases.clear();
        for (index, row) in (0..).zip(rows.clone()) {
            row.push_biases(index, &mut self.biases);
        }
        self.biases.dedup_by_key(|bias| (bias.row, bias.id));
        // A guess may be a prompt's padding, and a draft model may lack some of the model's ids.
        self.biases.retain(|bias| (bias.id as usize) < self.op.spec.real);

        self.allowed.clear();
        if rows.clone().any(|row| !matches!(row.allowed, Allowed::Any)) {
            self.allowed.resize(self.draws.len() * words, 0);
            for (row, set) in rows.zip(self.allowed.chunks_mut(words)) {
                match row.allowed {
                    Allowed::Any => set.fill(u32::MAX),
                    Allowed::Set(own) => set.copy_from_slice(&own[..words]),
                    Allowed::Only(id) => insert(set, id),
                }
            }
        }
    }

    /// Returns for each row its sampled token, and then as many top alternatives as any row asked for.
    pub fn choose<'a>(
        &mut self,
        logits: &Tensor,
        rows: impl Iterator<Item = SamplerRow<'a>> + Clone,
    ) -> Result<std::slice::Chunks<'_, Pick>> {
        let spec = self.op.spec;
        self.draws.clear();
        for SamplerRow { sampling, uniform, .. } in rows.clone() {
            let Sampling { temperature, top_k, top_p, min_p, .. } = *sampling;
            let penalty = sampling.repetition_penalty as f32;
            self.draws.push(Draw { penalty, temperature, top_k, top_p, min_p, uniform });
        }
        self.adjust(rows.clone());
        let picks_per_row = 1 + rows.map(|row| row.sampling.alternatives).max().unwrap_or(0).min(spec.real);
        self.picks.resize(self.draws.len() * picks_per_row, Pick::default());
        if !self.draws.is_empty() {
            let adjustments = Adjustments { seen: &self.seen, biases: &self.biases, allowed: &self.allowed };
            self.op.ready(logits)?.0.choose(logits, &self.draws, adjustments, &mut self.picks)?;
        }
        ensure!(
            self.picks.chunks(picks_per_row).all(|picks| picks[0].logprob.is_finite()),
            "the model's logits are non-finite; its weights are damaged, or overflow their type or the cache's"
        );
        Ok(self.picks.chunks(picks_per_row))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use mila_cpu::{CpuOptions, Isa};

    /// Samples one row for each uniform draw in `points`. All rows have the same logits.
    fn choose(
        isa: Isa,
        logits: &[f32],
        real: usize,
        sampling: &Sampling,
        seen: &[u32],
        allowed: Allowed<'_>,
        points: &[f64],
    ) -> Result<Vec<Vec<Pick>>> {
        let device = CpuOptions::default().isa(isa).threads(2).open()?;
        // The first half of `seen` is the prompt.
        let (prompt, new) = seen.split_at(seen.len() / 2);
        let (new, guessed) = new.split_at(new.len() / 2);
        let mut history = History::new(logits.len(), prompt, sampling);
        for &id in new {
            history.push(id, sampling);
        }
        let logits = Tensor::from_slice(&logits.repeat(points.len()), [points.len(), logits.len()], &device)?;
        let rows = points.iter().map(|&uniform| SamplerRow {
            sampling,
            uniform,
            history: &history,
            guessed,
            allowed,
        });
        Ok(Sampler::new(&logits, real)?.choose(&logits, rows)?.map(<[Pick]>::to_vec).collect())
    }

    fn likeliest_first(logits: &[f64]) -> Vec<usize> {
        let mut order = Vec::from_iter(0..logits.len());
        order.sort_by(|&a, &b| logits[b].partial_cmp(&logits[a]).unwrap());
        order
    }

    /// Each id's probability, by sorting.
    fn reference(logits: &[f64], sampling: &Sampling, seen: &[u32], allowed: &[bool]) -> Vec<f64> {
        let penalized = |(id, &logit): (u32, &f64)| match (seen.contains(&id), logit > 0.0) {
            (false, _) => logit,
            (true, true) => logit / sampling.repetition_penalty,
            (true, false) => logit * sampling.repetition_penalty,
        };
        let mut logits = Vec::from_iter((0..).zip(logits).map(penalized));
        for (id, logit) in (0..).zip(&mut logits) {
            let count = seen[seen.len() / 2..].iter().filter(|&&new| new == id).count() as f64;
            *logit += sampling.logit_bias.get(&id).unwrap_or(&0.0);
            *logit -= count * sampling.frequency_penalty + count.min(1.0) * sampling.presence_penalty;
            if !allowed[id as usize] {
                *logit = f64::NEG_INFINITY;
            }
        }
        let mut order = likeliest_first(&logits);
        order.truncate(if sampling.top_k == 0 { usize::MAX } else { sampling.top_k });
        let weight = |id: usize| ((logits[id] - logits[order[0]]) / sampling.temperature).exp();
        let all = order.iter().map(|&id| weight(id)).sum::<f64>();
        let mut before = 0.0;
        let mut weights = vec![0.0; logits.len()];
        for &id in &order {
            if before < sampling.top_p * all && weight(id) >= sampling.min_p {
                weights[id] = weight(id);
            }
            before += weight(id);
        }
        weights.iter().map(|weight| weight / weights.iter().sum::<f64>()).collect()
    }

    #[test]
    fn any_settings_choose_what_a_full_sort_would() {
        for case in 0..400 {
            let random = Random::new(case);
            let any = |label: &str, values: &[f64]| {
                values[random.fork_named(label).below(0, values.len() as u64) as usize]
            };
            let sampling = Sampling {
                repetition_penalty: any("penalty", &[1.0, 1.0, 2.0, 0.5]),
                frequency_penalty: any("frequency", &[0.0, 0.0, 0.5, -2.0]),
                presence_penalty: any("presence", &[0.0, 0.0, 1.5]),
                logit_bias: (0..any("biases", &[0.0, 0.0, 1.0, 60.0]) as u32)
                    .map(|index| (index * index, [3.0, -100.0, 0.25][index as usize % 3]))
                    .collect(),
                temperature: any("temperature", &[1e-300, 0.3, 1.0, 1.7]),
                top_k: any("k", &[0.0, 0.0, 0.0, 1.0, 3.0, 40.0, 5000.0]) as usize,
                top_p: any("p", &[1.0, 1.0, 1e-9, 0.4321, 0.9123, 0.9987]),
                min_p: any("min", &[0.0, 0.0, 0.05, 1.0]),
                alternatives: any("alternatives", &[0.0, 3.0, 20.0]) as usize,
                ..Sampling::default()
            };
            // The coarse grid makes ties. Three more ids are padding, and one of those is the likeliest of all.
            let real = any("real", &[1.0, 5.0, 129.0, 1301.0]) as usize;
            let grid = any("grid", &[2.0, 4096.0]);
            let mut logits = Vec::from_iter(
                (0..real + 3).map(|id| (random.normal(id as u64) * 2.0 * grid).round() / grid),
            );
            logits[real + 2] = 9.0;
            if real > 3 {
                logits[3] = f64::NEG_INFINITY;
            }
            let seen = Vec::from_iter(
                (0..=real as u64 / 2).map(|i| random.fork(1).below(i, real as u64 + 3) as u32),
            );
            let share = any("allowed", &[1.0, 1.0, 0.9, 0.01]);
            let is_allowed = |id: usize| id == real - 1 || random.fork(3).uniform(id as u64) < share;
            let mut set = vec![0; real.div_ceil(32)];
            for id in (0..real).filter(|&id| is_allowed(id)) {
                insert(&mut set, id as u32);
            }
            let allowed = if share < 1.0 { Allowed::Set(&set) } else { Allowed::Any };
            let expected =
                reference(&logits[..real], &sampling, &seen, &Vec::from_iter((0..real).map(is_allowed)));
            let order = likeliest_first(&logits[..real]);
            let log_sum = logits.iter().map(|logit| logit.exp()).sum::<f64>().ln();
            let narrow = Vec::from_iter(logits.iter().map(|&logit| logit as f32));
            let points = Vec::from_iter((0..14).map(|i| random.fork(2).uniform(i)).chain([0.0, 1.0 - 1e-16]));
            for isa in Isa::available() {
                for (picks, point) in choose(isa, &narrow, real, &sampling, &seen, allowed, &points)
                    .unwrap()
                    .iter()
                    .zip(&points)
                {
                    let id = picks[0].id as usize;
                    let label = format!("case {case} on {isa}: {sampling:?}");
                    let before: f64 = expected[..id].iter().sum();
                    assert!(expected[id] > 0.0, "{label}");
                    assert!((before - 1e-5..before + expected[id] + 1e-5).contains(point), "{label}");
                    let others = Vec::from_iter(picks[1..].iter().map(|pick| pick.id as usize));
                    assert_eq!(others, order[..sampling.alternatives.min(real)], "{label}");
                    for Pick { id, logprob } in picks.iter().filter(|pick| pick.id != 3) {
                        assert!(
                            (f64::from(*logprob) - logits[*id as usize] + log_sum).abs() < 1e-5,
                            "{label}"
                        );
                    }
                }
            }
        }
    }

    #[test]
    fn greedy_takes_the_first_of_the_best_after_the_penalty() {
        let mut logits = vec![-3.0; 300];
        logits[7] = 4.0;
        logits[140] = 3.0;
        logits[290] = 3.0;
        logits[299] = 9.0;
        let sampling = Sampling { repetition_penalty: 2.0, ..Sampling::greedy(1) };
        for (seen, best) in [(&[][..], 7), (&[7], 140), (&[7, 140], 290), (&[7, 140, 290], 7)] {
            for isa in Isa::available() {
                assert_eq!(
                    choose(isa, &logits, 299, &sampling, seen, Allowed::Any, &[0.9]).unwrap()[0][0].id,
                    best
                );
            }
        }
    }

    #[test]
    fn non_finite_logits_are_an_error() {
        for bad in [f32::NAN, f32::INFINITY] {
            for (isa, real) in Isa::available().into_iter().flat_map(|isa| [(isa, 1), (isa, 3)]) {
                let chosen =
                    choose(isa, &[0.0, bad, 1.0], real, &Sampling::default(), &[], Allowed::Any, &[0.0]);
                assert!(chosen.is_err(), "{bad} on {isa}");
            }
        }
    }
}
