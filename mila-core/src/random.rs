//! Counter-based random numbers.

/// A stream of random numbers in which the value at an index depends on nothing but the key and
/// that index. Work can therefore be split, reordered or resumed without changing a bit.
///
/// ```
/// let noise = mila::Random::new(7).fork_named("noise");
/// assert_eq!(noise.normal(1000), noise.normal(1000));
/// assert!(noise.below(3, 10) < 10);
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Random {
    key: u64,
}

/// The odd number nearest to 2^64 / phi: its multiples spread evenly.
const STRIDE: u64 = 0x9e37_79b9_7f4a_7c15;

/// SplitMix64's output function.
fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

impl Random {
    /// The stream of a seed.
    pub fn new(seed: u64) -> Self {
        Self { key: mix(seed.wrapping_add(STRIDE)) }
    }

    /// An independent stream for a numbered purpose, such as an epoch.
    pub fn fork(self, label: u64) -> Self {
        Self { key: mix(self.key ^ Self::new(label).key.rotate_left(17)) }
    }

    /// An independent stream for a named purpose, such as a parameter.
    pub fn fork_named(self, name: &str) -> Self {
        name.bytes().fold(self, |stream, byte| stream.fork(byte.into()))
    }

    /// What a kernel needs to make the same bits.
    #[doc(hidden)]
    pub fn key(self) -> u64 {
        self.key
    }

    /// 64 random bits.
    #[inline]
    pub fn bits(self, index: u64) -> u64 {
        mix(self.key.wrapping_add(index.wrapping_mul(STRIDE)))
    }

    /// A whole number in `0..bound`, or 0 if `bound` is 0.
    pub fn below(self, index: u64, bound: u64) -> u64 {
        ((u128::from(self.bits(index)) * u128::from(bound)) >> 64) as u64
    }

    /// A number in `[0, 1)`.
    #[inline]
    pub fn uniform(self, index: u64) -> f64 {
        (self.bits(index) >> 11) as f64 / (1u64 << 53) as f64
    }

    /// A standard normal number (Box-Muller).
    pub fn normal(self, index: u64) -> f64 {
        const RANGE: f64 = (1u64 << 32) as f64;
        let bits = self.bits(index);
        let radius = (-2.0 * (((bits >> 32) + 1) as f64 / RANGE).ln()).sqrt();
        radius * (std::f64::consts::TAU * f64::from(bits as u32) / RANGE).cos()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn distributions_have_their_moments() {
        let stream = Random::new(1);
        let moment = |draw: fn(Random, u64) -> f64, power| {
            (0..200_000).map(|i| draw(stream, i).powi(power)).sum::<f64>() / 200_000.0
        };
        assert!((moment(Random::uniform, 1) - 0.5).abs() < 0.005);
        assert!((moment(Random::uniform, 2) - 1.0 / 3.0).abs() < 0.005);
        for (power, expected) in [(1, 0.0), (2, 1.0), (4, 3.0)] {
            assert!((moment(Random::normal, power) - expected).abs() < 0.02 * f64::from(power));
        }
    }

    #[test]
    fn forks_are_distinct_and_ordered() {
        let root = Random::new(0);
        let streams = [root, root.fork(0), root.fork(1), root.fork_named("ab"), root.fork_named("ba")];
        let firsts: std::collections::HashSet<_> = streams.iter().map(|stream| stream.bits(0)).collect();
        assert_eq!(firsts.len(), streams.len());
    }
}
