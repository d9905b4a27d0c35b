//! A metric over the steps of a run, in memory that does not grow with them.

/// The most bins that a series keeps.
const MOST: usize = 400;

/// The mean and the extremes of the values of some consecutive steps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Bin {
    index: u64,
    weight: f64,
    /// The mean of its steps.
    pub step: f64,
    pub mean: f64,
    pub low: f64,
    pub high: f64,
}

/// Bins of equally many steps, which double in length whenever there are too many.
#[derive(Clone, Default)]
pub(super) struct Series {
    pub bins: Vec<Bin>,
    /// A bin covers two to this power of steps.
    pub doublings: u32,
}

impl Series {
    /// Steps must rise. In a mean, the value counts by its weight.
    pub fn add(&mut self, step: u64, value: f64, weight: f64) {
        let index = step.saturating_sub(1) >> self.doublings;
        self.push(Bin { index, weight, step: step as f64, mean: value, low: value, high: value });
        while self.bins.len() > MOST {
            self.coarsen(self.doublings + 1);
        }
    }

    /// Joins neighbours until a bin covers at least two to this power of steps.
    pub fn coarsen(&mut self, doublings: u32) {
        let more = doublings.saturating_sub(self.doublings);
        self.doublings += more;
        for bin in std::mem::take(&mut self.bins) {
            self.push(Bin { index: bin.index >> more, ..bin });
        }
    }

    /// The mean over all steps.
    pub fn mean(&self) -> Option<f64> {
        let total: f64 = self.bins.iter().map(|bin| bin.weight).sum();
        self.bins.iter().map(|bin| bin.mean * bin.weight / total).reduce(|a, b| a + b)
    }

    fn push(&mut self, new: Bin) {
        let Some(last) = self.bins.last_mut().filter(|last| last.index == new.index) else {
            return self.bins.push(new);
        };
        last.weight += new.weight;
        let share = new.weight / last.weight;
        last.step += share * (new.step - last.step);
        last.mean += share * (new.mean - last.mean);
        last.low = last.low.min(new.low);
        last.high = last.high.max(new.high);
    }

    /// The bin that is nearest to `step`, unless the series ends more than `reach` before it.
    pub fn near(&self, step: f64, reach: f64) -> Option<&Bin> {
        let nearest = self.bins.iter().min_by(|a, b| (a.step - step).abs().total_cmp(&(b.step - step).abs()));
        nearest.filter(|_| self.bins.last().is_some_and(|last| step <= last.step + reach))
    }
}

#[cfg(test)]
mod tests {
    use mila_core::Random;

    use super::*;

    #[test]
    fn bins_keep_the_mean_and_the_extremes_of_their_steps() {
        for (steps, every) in [(400, 1), (401, 1), (12_345, 1), (900, 37)] {
            let mut series = Series::default();
            let value = |step: u64| Random::new(steps).normal(step);
            let all = || (1..=steps).map(|step| step * every);
            for step in all() {
                series.add(step, value(step), 1.0);
            }
            assert!((MOST / 2..=MOST).contains(&series.bins.len()), "{steps}");
            for bin in &series.bins {
                let own: Vec<f64> =
                    all().filter(|step| (step - 1) >> series.doublings == bin.index).map(value).collect();
                assert!((bin.mean - own.iter().sum::<f64>() / own.len() as f64).abs() < 1e-12);
                let extremes = [f64::min, f64::max].map(|pick| own.iter().copied().reduce(pick).unwrap());
                assert_eq!([bin.low, bin.high], extremes);
            }
            assert_eq!(series.bins.iter().map(|bin| bin.weight).sum::<f64>(), steps as f64);
        }
    }
}
