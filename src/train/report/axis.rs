//! Scales with round ticks, and numbers for people.

/// From values to shares of a length.
pub(super) struct Axis {
    low: f64,
    high: f64,
    pub log: bool,
}

/// Values are held within this, so that no range overflows.
const LARGEST: f64 = 1e100;

impl Axis {
    /// Covers `low` to `high`; on a log scale only if both are above zero.
    pub fn new(low: f64, high: f64, log: bool) -> Self {
        let log = log && low > 0.0;
        let [low, high] = [low, high].map(|end| end.clamp(-LARGEST, LARGEST));
        let [low, high] = [low, high].map(|end| if log { end.max(LARGEST.recip()).log10() } else { end });
        if high - low > 1e-9 * high.abs().max(LARGEST.recip()) {
            return Self { low, high, log };
        }
        // A flat line gets some room.
        let room = if high.abs() > LARGEST.recip() { 0.1 * high.abs() } else { 1.0 };
        Self { low: if low == 0.0 { 0.0 } else { low - room }, high: high + room, log }
    }

    /// With a margin at each end, but for an end at zero.
    pub fn padded(self) -> Self {
        let margin = 0.04 * (self.high - self.low);
        let low = if self.low == 0.0 && !self.log { 0.0 } else { self.low - margin };
        Self { low, high: self.high + margin, ..self }
    }

    /// Where `value` lies along the axis, from 0 to 1.
    pub fn share(&self, value: f64) -> f64 {
        let value = if self.log { value.max(f64::MIN_POSITIVE).log10() } else { value };
        ((value - self.low) / (self.high - self.low)).clamp(0.0, 1.0)
    }

    /// A few round values within it.
    pub fn ticks(&self) -> Vec<f64> {
        const MOST: usize = 7;
        if !self.log {
            return even_ticks(self.low, self.high);
        }
        let decades = self.low.floor() as i32..=self.high.ceil() as i32;
        let choices: [&[f64]; 4] =
            [&[1.0, 1.5, 2.0, 3.0, 4.0, 5.0, 7.0], &[1.0, 2.0, 3.0, 5.0], &[1.0, 3.0], &[1.0]];
        let within = |factors: &[f64]| -> Vec<f64> {
            let all = decades
                .clone()
                .flat_map(|power| factors.iter().map(move |factor| factor * 10f64.powi(power)));
            all.filter(|tick| (self.low..=self.high).contains(&tick.log10())).collect()
        };
        let ticks = choices
            .into_iter()
            .map(within)
            .find(|ticks| ticks.len() <= MOST)
            .unwrap_or_else(|| within(&[1.0]));
        match ticks.len() {
            ..3 => even_ticks(10f64.powf(self.low), 10f64.powf(self.high)),
            count => ticks.into_iter().step_by(count.div_ceil(MOST)).collect(),
        }
    }
}

/// The multiples of 1, 2 or 5 times a power of ten.
fn even_ticks(low: f64, high: f64) -> Vec<f64> {
    let least = (high - low) / 6.0;
    let power = 10f64.powf(least.log10().floor());
    let gap = [1.0, 2.0, 5.0]
        .into_iter()
        .map(|factor| factor * power)
        .find(|&gap| gap >= least)
        .unwrap_or(10.0 * power);
    ((low / gap).ceil() as i64..=(high / gap).floor() as i64).map(|count| count as f64 * gap).collect()
}

/// Four significant digits at most, as in `2.317`, `12.5k` or `3e-5`.
pub(super) fn number(value: f64) -> String {
    let trimmed = |value: f64| {
        let decimals = (3.0 - value.abs().log10().floor()).clamp(0.0, 7.0) as usize;
        let text = format!("{value:.decimals$}");
        if decimals > 0 { text.trim_end_matches('0').trim_end_matches('.').to_owned() } else { text }
    };
    match value.abs() {
        0.0 => "0".into(),
        1e-3..1e4 => trimmed(value),
        1e4..1e6 => trimmed(value / 1e3) + "k",
        1e6..1e9 => trimmed(value / 1e6) + "M",
        _ => {
            let text = format!("{value:.3e}");
            let (digits, power) = text.split_once('e').unwrap_or((&text, "0"));
            format!("{}e{power}", digits.trim_end_matches('0').trim_end_matches('.'))
        }
    }
}

#[cfg(test)]
mod tests {
    use mila_core::Random;

    use super::*;

    #[test]
    fn numbers_are_short() {
        let cases = [
            (0.0, "0"),
            (2.31749, "2.317"),
            (-0.5, "-0.5"),
            (100.0, "100"),
            (0.00125, "0.00125"),
            (9999.0, "9999"),
            (12_500.0, "12.5k"),
            (2e6, "2M"),
            (3e-5, "3e-5"),
            (1.2345e-4, "1.234e-4"),
            (1e300, "1e300"),
        ];
        for (value, text) in cases {
            assert_eq!(number(value), text);
        }
    }

    #[test]
    fn any_range_gets_a_few_ticks_in_order() {
        for random in (0..5000).map(Random::new) {
            let end = |index| match random.below(index, 8) {
                0 => 0.0,
                1 => 1.0,
                2 => -random.uniform(index + 2),
                3 => 10f64.powf(600.0 * random.uniform(index + 2) - 300.0),
                _ => random.normal(index + 2).exp(),
            };
            let low = end(0).min(end(1));
            let high = end(0).max(end(1));
            let axis = Axis::new(low, high, random.below(5, 2) == 0).padded();
            let shares: Vec<f64> = axis.ticks().into_iter().map(|tick| axis.share(tick)).collect();
            assert!(
                (2..=7).contains(&shares.len()) && shares.is_sorted_by(|a, b| a < b),
                "{low} to {high}: {shares:?}"
            );
            assert!(axis.share(low) <= axis.share(high));
        }
    }
}
