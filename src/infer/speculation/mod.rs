//! Speculative decoding (Leviathan et al., 2022, arXiv:2211.17192): guess the next few tokens cheaply, and verify
//! them all in one forward pass, which reads the weights once.
//!
//! Each position is sampled from the model's own logits with the random draw that it would have had anyway, and a
//! guess is accepted only if it is that sample. So guesses change the speed, and never a token.
//!
//! Guesses come from a constraint that leaves no choice, from the sequence itself (`lookup.rs`), or else from a smaller
//! model (`draft_model.rs`). How many are verified follows from how often such guesses have been right in the same
//! sequence, and never from a timing.

mod draft_model;
mod lookup;

use anyhow::Result;
pub(super) use draft_model::DraftModel;
use lookup::LONGEST_MATCH;
use mila_core::ops::Pick;

use super::sampler::NextToken;
use crate::model::LanguageModel;

/// About what one more row adds to a decoding step, as a share of that step. A guess is worth verifying if its
/// chance is above this. It is that of the dearest case, int4 on a CPU.
const ROW_COST: f32 = 0.3;
/// A draft model that has not been worth running is tried again after this many tokens.
const RETRY_AFTER: usize = 32;

/// How often one kind of guess has been right of late.
#[derive(Clone, Copy)]
struct HitRate(f32);

impl HitRate {
    fn record(&mut self, is_right: bool) {
        self.0 += (f32::from(is_right) - self.0) / 8.0;
    }
}

/// Where a step's guesses came from.
#[derive(Clone, Copy)]
enum Source {
    /// What followed an earlier occurrence of the sequence's last `matched` tokens.
    Lookup {
        matched: usize,
    },
    DraftModel,
    /// The only tokens that the sequence's constraint allows.
    Forced,
}

/// One sequence's guesses for the current step, and the record of its earlier ones.
pub(super) struct Guesses {
    tokens: Vec<u32>,
    /// How many of `tokens` go through the model. The next is still compared with the sample, which costs nothing.
    verified: usize,
    source: Source,
    /// For a look-up, by the length of the match.
    lookup_rates: [HitRate; LONGEST_MATCH],
    draft_rate: HitRate,
    forced_rate: HitRate,
    /// The steps since the draft model last ran.
    draft_idle: usize,
}

impl Guesses {
    /// With room for `most` guesses in a step.
    pub fn new(most: usize) -> Self {
        Self {
            tokens: Vec::with_capacity(most + 1),
            verified: 0,
            source: Source::DraftModel,
            lookup_rates: std::array::from_fn(|index| HitRate((index + 1) as f32 / (index + 8) as f32)),
            draft_rate: HitRate(0.75),
            forced_rate: HitRate(1.0),
            draft_idle: 0,
        }
    }

    /// The guesses that follow the sequence's last token through the model.
    pub fn to_verify(&self) -> &[u32] {
        &self.tokens[..self.verified]
    }

    pub fn clear(&mut self) {
        self.tokens.clear();
        self.verified = 0;
    }

    /// Takes up to `most` tokens that are certain to follow.
    pub fn force(&mut self, tokens: &[u32], most: usize) {
        self.source = Source::Forced;
        self.tokens.extend(tokens.iter().take(most));
        self.verified = self.tokens.len();
    }

    /// Verifies only the first `count` guesses.
    pub fn limit(&mut self, count: usize) {
        self.verified = self.verified.min(count);
    }

    /// Guesses at what follows, where there are no guesses yet. At most `most` are to be verified.
    pub fn make(
        &mut self,
        next: NextToken<'_>,
        most: usize,
        draft: Option<(&mut DraftModel, &mut LanguageModel)>,
    ) -> Result<()> {
        if most == 0 {
            return Ok(());
        }
        self.look_up(next.window, most);
        let Some((draft, model)) = draft.filter(|_| self.verified == 0) else { return Ok(()) };
        let count = self.choose_to_draft(most, draft.cost);
        if count > 0 {
            self.clear();
            draft.continue_sequence(&mut model.model, next, count, &mut self.tokens)?;
            self.verified = self.tokens.len();
        }
        Ok(())
    }

    /// The hit rate of guess number `index`, given that those before it are right.
    fn rate(&mut self, index: usize) -> &mut HitRate {
        match self.source {
            Source::Lookup { matched } => &mut self.lookup_rates[(matched + index).min(LONGEST_MATCH) - 1],
            Source::DraftModel => &mut self.draft_rate,
            Source::Forced => &mut self.forced_rate,
        }
    }

    /// How many guesses in a row, up to `most`, have a chance above `cost`.
    fn worthwhile(&mut self, most: usize, cost: f32) -> usize {
        let mut chance = 1.0;
        let is_worthwhile = |&index: &usize| {
            chance *= self.rate(index).0;
            chance > cost
        };
        (0..most).take_while(is_worthwhile).count()
    }

    fn look_up(&mut self, window: &[u32], most: usize) {
        let Some(found) = lookup::longest_match(window) else { return };
        self.source = Source::Lookup { matched: found.len };
        // A copy that reaches the window's end goes on into its own tokens.
        self.tokens.extend(window[found.end..].iter().cycle().take(most + 1));
        self.verified = self.worthwhile(most, ROW_COST);
    }

    /// How many tokens to ask of a draft model, each of which costs `cost` of a step.
    fn choose_to_draft(&mut self, most: usize, cost: f32) -> usize {
        let looked_up = std::mem::replace(&mut self.source, Source::DraftModel);
        self.draft_idle += 1;
        let is_retried = self.draft_idle > RETRY_AFTER && ROW_COST + cost < 1.0;
        let count = self.worthwhile(most, ROW_COST + cost).max(usize::from(is_retried));
        if count == 0 {
            self.source = looked_up;
        } else {
            self.draft_idle = 0;
        }
        count
    }

    /// Compares the guesses with `picks`, which has a row for the sequence's last token and for each verified guess.
    /// Returns how many guesses are accepted.
    pub fn verify<'a>(&mut self, picks: impl Iterator<Item = &'a [Pick]>) -> usize {
        let mut right = 0;
        for (index, picks) in picks.enumerate().take(self.tokens.len()) {
            let is_right = picks[0].id == self.tokens[index];
            self.rate(index).record(is_right);
            if !is_right {
                break;
            }
            right += 1;
        }
        right.min(self.verified)
    }
}
