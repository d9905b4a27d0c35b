//! Prompt look-up: where the sequence's last tokens have occurred before, what followed them may follow again.

/// A match of this length counts as much as any longer one.
pub const LONGEST_MATCH: usize = 12;
/// How many tokens back a match is looked for, so that a step's cost is bounded.
const REACH: usize = 16_384;

/// An earlier occurrence of the window's last `len` tokens, which ends just before `end`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Match {
    pub len: usize,
    pub end: usize,
}

/// The longest match, and of equally long ones the latest.
pub fn longest_match(window: &[u32]) -> Option<Match> {
    let (last, earlier) = window.split_last()?;
    let mut best: Option<Match> = None;
    for (at, _) in earlier.iter().enumerate().rev().take(REACH).filter(|(_, token)| *token == last) {
        let backwards = window[..=at].iter().rev().zip(window.iter().rev());
        let len = backwards.take(LONGEST_MATCH).take_while(|(then, now)| then == now).count();
        if best.is_none_or(|best| len > best.len) {
            best = Some(Match { len, end: at + 1 });
        }
        if len == LONGEST_MATCH {
            break;
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use mila_core::Random;

    use super::*;

    #[test]
    fn the_match_is_the_one_that_trying_every_length_and_place_finds() {
        for case in 0..500 {
            let random = Random::new(case);
            let vocab = 1 + random.below(1000, 4);
            let window = Vec::from_iter((0..random.below(1001, 60)).map(|at| random.below(at, vocab) as u32));
            let candidates =
                (1..=LONGEST_MATCH).flat_map(|len| (len..window.len()).map(move |end| Match { len, end }));
            let expected =
                candidates.rev().find(|found| window.ends_with(&window[found.end - found.len..found.end]));
            assert_eq!(longest_match(&window), expected, "{window:?}");
        }
    }
}
