//! A random permutation that is computed for one index at a time, and needs no table.

use mila_core::Random;

/// The image of `index` under a random permutation of `0..count`.
///
/// A Feistel network permutes a power of four. Applying it until the result is in range restricts
/// it to `count`, in at most four tries on average.
pub(crate) fn permute(mut index: u64, count: u64, random: Random) -> u64 {
    const ROUNDS: u64 = 6;
    let half_bits = (u64::BITS - count.leading_zeros()).div_ceil(2);
    let mask = (1 << half_bits) - 1;
    loop {
        let mut left = index >> half_bits;
        let mut right = index & mask;
        for round in 0..ROUNDS {
            let mixed = left ^ (random.fork(round).bits(right) & mask);
            left = right;
            right = mixed;
        }
        index = (left << half_bits) | right;
        if index < count {
            return index;
        }
    }
}
