//! Which examples are held out for validation: a seeded draw by their contents, which their order does not affect.

use std::collections::HashMap;

use mila_core::Random;

/// Up to this many distinct examples are counted one by one, which bounds the memory.
const MOST_COUNTED: usize = 1 << 16;

/// How many of `count` things a `share` holds out: `ceil(count * share)`.
pub(super) fn held_out(count: u64, share: f64) -> u64 {
    // The nudge undoes binary rounding, by which 7% of 100 comes to a little over 7.
    (count as f64 * share * (1.0 - 4.0 * f64::EPSILON)).ceil() as u64
}

/// The keys of all examples, from a first pass.
#[derive(Clone, Default)]
pub(super) struct Census {
    /// The copies of each key. It stops at one key more than [`MOST_COUNTED`].
    copies: HashMap<u64, u64>,
}

impl Census {
    pub fn add(&mut self, key: u64) {
        if self.copies.len() <= MOST_COUNTED {
            *self.copies.entry(key).or_default() += 1;
        }
    }

    /// The draw for one more pass over the same examples. At least one is left to train on.
    pub fn draw(&self, share: f64, seed: u64) -> Draw {
        let random = Random::new(seed).fork_named("validation");
        if self.copies.len() > MOST_COUNTED {
            return Draw::Independent { random, share };
        }
        let mut keys = Vec::from_iter(&self.copies);
        keys.sort_by_key(|&(&key, _)| (random.bits(key), key));
        let (mut places, mut total) = (HashMap::new(), 0);
        for (&key, copies) in keys {
            places.insert(key, total);
            total += copies;
        }
        Draw::Exact { places, total, held: held_out(total, share).min(total.saturating_sub(1)) }
    }
}

pub(super) enum Draw {
    /// The examples stand in a random order, with copies side by side, and `held` are taken at even steps. So the
    /// count is exact, and an example that is repeated often is never held out altogether.
    Exact {
        /// Where the next copy of each key stands.
        places: HashMap<u64, u64>,
        total: u64,
        held: u64,
    },
    /// Among so many, the count is near enough.
    Independent { random: Random, share: f64 },
}

impl Draw {
    pub fn holds_out(&mut self, key: u64) -> bool {
        match self {
            Self::Independent { random, share } => random.uniform(key) < *share,
            Self::Exact { places, total, held } => {
                let Some(place) = places.get_mut(&key) else { return false };
                let held_before = |place: u64| u128::from(place) * u128::from(*held) / u128::from(*total);
                *place += 1;
                held_before(*place) > held_before(*place - 1)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The keys that are held out, sorted.
    fn drawn(keys: &[u64], share: f64, seed: u64) -> Vec<u64> {
        let mut census = Census::default();
        keys.iter().for_each(|&key| census.add(key));
        let mut draw = census.draw(share, seed);
        let mut held = Vec::from_iter(keys.iter().copied().filter(|&key| draw.holds_out(key)));
        held.sort();
        held
    }

    #[test]
    fn the_count_is_exact_and_the_order_plays_no_part() {
        for random in (0..200).map(Random::new) {
            let (count, kinds, percent) =
                (1 + random.below(0, 300), 1 + random.below(1, 400), random.below(2, 100));
            let mut keys = Vec::from_iter((0..count).map(|index| random.below(3 + index, kinds)));
            let held = drawn(&keys, percent as f64 / 100.0, 1);
            assert_eq!(held.len() as u64, (count * percent).div_ceil(100).min(count - 1));
            keys.sort();
            assert_eq!(drawn(&keys, percent as f64 / 100.0, 1), held);
        }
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
