//! From logits to a token.

use anyhow::{Result, ensure};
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

/// Chooses tokens without allocating.
pub(super) struct Sampler {
    /// The ids that may be chosen are below this: a model's vocabulary can be padded beyond its tokenizer's.
    real: usize,
    /// A weight and its id.
    candidates: Vec<(f32, u32)>,
}

fn likeliest_first(a: &(f32, u32), b: &(f32, u32)) -> std::cmp::Ordering {
    b.0.total_cmp(&a.0).then(a.1.cmp(&b.1))
}

impl Sampler {
    pub fn new(real: usize) -> Self {
        Self { real, candidates: Vec::with_capacity(real) }
    }

    /// A token, for `uniform` in `[0, 1)`, and its log-probability under the raw logits.
    pub fn choose(&mut self, logits: &[f32], sampling: &Sampling, uniform: f64) -> Result<(u32, f32)> {
        let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let log_sum = f64::from(largest)
            + logits.iter().map(|logit| f64::from((logit - largest).exp())).sum::<f64>().ln();
        ensure!(
            log_sum.is_finite(),
            "the model's logits are non-finite; its weights are damaged, or overflow their dtype"
        );
        let real = &logits[..self.real];
        let best = (1..real.len()).fold(0, |best, id| if real[id] > real[best] { id } else { best });
        let id =
            if sampling.temperature == 0.0 { best } else { self.draw(real, real[best], sampling, uniform) };
        Ok((id as u32, (f64::from(logits[id]) - log_sum) as f32))
    }

    fn draw(&mut self, logits: &[f32], largest: f32, sampling: &Sampling, uniform: f64) -> usize {
        let (candidates, total) =
            (&mut self.candidates, |list: &[(f32, u32)]| list.iter().map(|c| f64::from(c.0)).sum::<f64>());
        candidates.clear();
        candidates.extend(logits.iter().copied().zip(0..));
        if (1..candidates.len()).contains(&sampling.top_k) {
            candidates.select_nth_unstable_by(sampling.top_k, likeliest_first);
            candidates.truncate(sampling.top_k);
            candidates.sort_unstable_by(likeliest_first);
        }
        for (weight, _) in candidates.iter_mut() {
            *weight = ((f64::from(*weight - largest) / sampling.temperature) as f32).exp();
        }
        if sampling.top_p < 1.0 {
            // All the tokens below this together weigh less than what is cut, so they need no sorting.
            let all = total(candidates);
            let floor = ((1.0 - sampling.top_p) * all / candidates.len() as f64).min(1.0);
            candidates.retain(|candidate| f64::from(candidate.0) >= floor);
            candidates.sort_unstable_by(likeliest_first);
            candidates.truncate(reaching(candidates, |sum| sum >= sampling.top_p * all) + 1);
        }
        let point = uniform * total(candidates);
        candidates[reaching(candidates, |sum| sum > point)].1 as usize
    }
}

/// The index at which the running sum of weights first is `enough`, or else the last.
fn reaching(candidates: &[(f32, u32)], enough: impl Fn(f64) -> bool) -> usize {
    let mut sum = 0.0;
    let found = candidates.iter().position(|candidate| {
        sum += f64::from(candidate.0);
        enough(sum)
    });
    found.unwrap_or(candidates.len() - 1)
}

#[cfg(test)]
mod tests {
    use super::*;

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
            for point in 0..1000 {
                let (id, logprob) =
                    Sampler::new(5).choose(&logits, &sampling, f64::from(point) / 1000.0).unwrap();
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
            assert!(Sampler::new(2).choose(&[0.0, bad], &Sampling::default(), 0.5).is_err());
        }
    }
}
