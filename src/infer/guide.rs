//! Following a constraint along one sequence.

use llguidance::Matcher;

use super::completion::Finish;
use super::constraint::Constraint;
use super::sampler::{Allowed, insert};

/// Where a sequence is in its constraint's grammar, and which tokens may come next.
pub(super) struct Guide {
    matcher: Matcher,
    /// The id that stands for the end in the matcher's masks.
    matcher_end: u32,
    /// The sequence's own end tokens, which are allowed only where the text is complete.
    end_tokens: Vec<u32>,
    /// The ids from this on are never allowed.
    vocab: usize,
    /// `[1 + guesses, words]`: a bit for each id that may come next, and then for those that may follow each guess.
    masks: Vec<u32>,
    /// The tokens that come next with no choice.
    forced: Vec<u32>,
    finish: Option<Finish>,
}

fn contains(set: &[u32], id: u32) -> bool {
    set.get(id as usize / 32).is_some_and(|word| word >> (id % 32) & 1 == 1)
}

impl Guide {
    pub fn new(constraint: &Constraint, end_tokens: &[u32], vocab: usize) -> Self {
        let mut guide = Self {
            matcher: constraint.matcher(),
            matcher_end: constraint.end_id(),
            end_tokens: end_tokens.iter().copied().filter(|&id| (id as usize) < vocab).collect(),
            vocab,
            masks: Vec::new(),
            forced: Vec::new(),
            finish: None,
        };
        guide.prepare_next();
        guide
    }

    /// How the sequence ends, if no token can follow.
    pub fn finish(&self) -> Option<Finish> {
        self.finish
    }

    pub fn forced(&self) -> &[u32] {
        &self.forced
    }

    /// The tokens that may follow the first `guesses` of those that [`look_ahead`](Self::look_ahead) kept.
    pub fn allowed(&self, guesses: usize) -> Allowed<'_> {
        Allowed::Set(self.mask(guesses))
    }

    fn mask(&self, index: usize) -> &[u32] {
        let words = self.vocab.div_ceil(32);
        &self.masks[index * words..][..words]
    }

    /// Moves past a new token. If the next one `is_sampled` already, it needs no mask.
    pub fn push(&mut self, id: u32, is_sampled: bool) {
        if self.matcher.consume_token(id).is_err() {
            self.finish = Some(Finish::Stuck);
        } else if !is_sampled {
            self.prepare_next();
        }
    }

    fn prepare_next(&mut self) {
        self.masks.clear();
        // The matcher keeps these for the mask, so they cost nothing more.
        self.forced = if self.matcher.is_stopped() { Vec::new() } else { self.matcher.compute_ff_tokens() };
        self.finish = self.push_mask();
    }

    /// Finds what may follow each of `guesses`, as far as the grammar allows them. Returns how many it does.
    pub fn look_ahead(&mut self, guesses: &[u32]) -> usize {
        self.masks.truncate(self.vocab.div_ceil(32));
        let mut consumed = 0;
        let mut kept = 0;
        for &guess in guesses {
            if !contains(self.mask(kept), guess) || self.end_tokens.contains(&guess) {
                break;
            }
            consumed += 1;
            if self.matcher.consume_token(guess).is_err() || self.push_mask().is_some() {
                break;
            }
            kept += 1;
        }
        // After an error the matcher refuses the next token, which ends the sequence.
        let _ = self.matcher.rollback(consumed);
        kept
    }

    /// Appends the mask of the matcher's next token. Returns how the sequence ends if that allows no text.
    fn push_mask(&mut self) -> Option<Finish> {
        let start = self.masks.len();
        self.masks.resize(start + self.vocab.div_ceil(32), 0);
        let mask = &mut self.masks[start..];
        let Ok(mut allowed) = self.matcher.compute_mask_or_eos() else { return Some(Finish::Stuck) };
        let is_complete = allowed.is_allowed(self.matcher_end);
        for id in self.end_tokens.iter().copied().chain(self.vocab as u32..=self.matcher_end) {
            allowed.disallow_token(id);
        }
        if allowed.is_zero() {
            return Some(if is_complete { Finish::Eos } else { Finish::Stuck });
        }
        mask.copy_from_slice(&allowed.as_slice()[..mask.len()]);
        if is_complete {
            for &id in &self.end_tokens {
                insert(mask, id);
            }
        }
        None
    }
}
