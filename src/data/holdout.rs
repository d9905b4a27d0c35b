//! The validation split of examples: a seeded random draw by their content hashes, so their order does not matter.

use std::collections::HashMap;

use mila_core::Random;

/// Up to this many distinct examples are counted one by one, which bounds the memory.
const MOST_COUNTED: usize = 1 << 16;

/// How many of `count` things a `share` holds out: `ceil(count * share)`.
pub(super) fn held_out(count: u64, share: f64) -> u64 {
    // The nudge undoes binary rounding, by which 7% of 100 comes to a little over 7.
    (count as f64 * share * (1.0 - 4.0 * f64::EPSILON)).ceil() as u64
}

/// How often each example occurs, counted in a first pass. An example's key is a hash of its contents.
#[derive(Clone, Default)]
pub(super) struct KeyCounts {
    /// The number of copies of each key. Counting stops at one key more than [`MOST_COUNTED`].
    copies: HashMap<u64, u64>,
}

impl KeyCounts {
    pub fn add(&mut self, key: u64) {
        if self.copies.len() <= MOST_COUNTED {
            *self.copies.entry(key).or_default() += 1;
        }
    }

    /// Decides which examples a second pass holds out. At least one is left to train on.
    pub fn draw(&self, share: f64, seed: u64) -> Draw {
        let random = Random::new(seed).fork_named("validation");
        if self.copies.len() > MOST_COUNTED {
            return Draw::Independent { random, share };
        }
        let mut keys = Vec::from_iter(&self.copies);
        keys.sort_by_key(|&(&key, _)| (random.bits(key), key));
        let total: u64 = self.copies.values().sum();
        let mut wanted = held_out(total, share).min(total.saturating_sub(1));
        // Duplicates go to the same split, or validation would score training data. But a very frequent example is
        // meant to be learnt, so only its share of copies is held out.
        let is_frequent = |copies: u64| 4 * copies > total || copies as f64 * share >= 1.0;
        let (frequent, rare): (Vec<_>, Vec<_>) =
            keys.into_iter().partition(|&(_, &copies)| is_frequent(copies));
        let mut held = HashMap::new();
        let mut passed = 0;
        for (&key, &copies) in frequent {
            let count = (held_out(passed + copies, share) - held_out(passed, share)).min(wanted);
            held.insert(key, count);
            passed += copies;
            wanted -= count;
        }
        for (&key, &copies) in rare {
            if copies <= wanted || (held.is_empty() && wanted > 0) {
                held.insert(key, copies);
                wanted = wanted.saturating_sub(copies);
            }
        }
        Draw::Counted(held)
    }
}

/// Says of each example in turn whether it goes to validation.
pub(super) enum Draw {
    /// How many more copies of each key to hold out.
    Counted(HashMap<u64, u64>),
    /// Each key is held out with probability `share`. With over [`MOST_COUNTED`] keys, the count comes close enough.
    Independent { random: Random, share: f64 },
}

impl Draw {
    pub fn holds_out(&mut self, key: u64) -> bool {
        match self {
            Self::Independent { random, share } => random.uniform(key) < *share,
            Self::Counted(held) => match held.get_mut(&key) {
                Some(left) if *left > 0 => {
                    *left -= 1;
                    true
                }
                _ => false,
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The keys that are held out, sorted.
    fn drawn(keys: &[u64], share: f64, seed: u64) -> Vec<u64> {
        let mut key_counts = KeyCounts::default();
        for &key in keys {
            key_counts.add(key);
        }
        let mut draw = key_counts.draw(share, seed);
        let mut held = Vec::from_iter(keys.iter().copied().filter(|&key| draw.holds_out(key)));
        held.sort();
        held
    }

    #[test]
    fn the_count_is_exact_but_for_copies_and_the_order_plays_no_part() {
        for random in (0..400).map(Random::new) {
            let count = 1 + random.below(0, 300);
            let percent = random.below(2, 100);
            let kinds = if random.below(999, 2) == 0 { u64::MAX } else { 1 + random.below(1, 400) };
            let mut keys = Vec::from_iter((0..count).map(|index| random.below(3 + index, kinds)));
            let held = drawn(&keys, percent as f64 / 100.0, 1);
            keys.sort();
            let most_copies = keys.chunk_by(u64::eq).map(<[u64]>::len).max().unwrap();
            let wanted = (count * percent).div_ceil(100).min(count - 1) as usize;
            assert!(held.len().abs_diff(wanted) < most_copies && held.is_empty() == (wanted == 0));
            assert_eq!(drawn(&keys, percent as f64 / 100.0, 1), held);
        }
    }

    #[test]
    fn a_copy_of_what_is_held_out_is_not_trained_on() {
        let held = drawn(&Vec::from_iter(0..80).repeat(3), 0.1, 1);
        assert_eq!(Vec::from_iter(held.chunk_by(u64::eq).map(<[u64]>::len)), [3; 8]);
        assert!(matches!(drawn(&[1, 2, 3, 4, 5].repeat(3), 0.1, 1)[..], [first, _, last] if first == last));
    }

    #[test]
    fn a_seed_decides_and_repeats_are_shared() {
        let keys = Vec::from_iter(0..100);
        assert_ne!(drawn(&keys, 0.1, 1), drawn(&keys, 0.1, 2));
        assert_eq!(drawn(&[7, 9].repeat(10), 0.2, 1), [7, 7, 9, 9]);
    }

    #[test]
    fn very_many_get_about_their_share_in_any_order() {
        let mut keys = Vec::from_iter(0..100_000);
        let held = drawn(&keys, 0.1, 1);
        assert!((9600..10_400).contains(&held.len()), "{}", held.len());
        keys.reverse();
        assert!(drawn(&keys, 0.1, 1) == held);
    }
}
