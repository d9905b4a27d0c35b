//! A figure over the steps of a run, in memory that does not grow with them.

/// The most stretches that a series keeps.
const MOST: usize = 400;

/// The values of some consecutive steps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Stretch {
    index: u64,
    weight: f64,
    /// The means.
    pub step: f64,
    pub mean: f64,
    pub low: f64,
    pub high: f64,
}

/// Stretches of equally many steps, which double in length whenever there are too many.
#[derive(Clone, Default)]
pub(super) struct Series {
    pub stretches: Vec<Stretch>,
    /// A stretch covers two to this power of steps.
    pub doublings: u32,
}

impl Series {
    /// Steps must rise. In a mean, the value counts by its weight.
    pub fn add(&mut self, step: u64, value: f64, weight: f64) {
        let index = step.saturating_sub(1) >> self.doublings;
        self.push(Stretch { index, weight, step: step as f64, mean: value, low: value, high: value });
        while self.stretches.len() > MOST {
            self.coarsen(self.doublings + 1);
        }
    }

    /// Joins neighbours until a stretch covers at least two to this power of steps.
    pub fn coarsen(&mut self, doublings: u32) {
        let more = doublings.saturating_sub(self.doublings);
        self.doublings += more;
        for stretch in std::mem::take(&mut self.stretches) {
            self.push(Stretch { index: stretch.index >> more, ..stretch });
        }
    }

    /// Over all steps.
    pub fn mean(&self) -> Option<f64> {
        let total: f64 = self.stretches.iter().map(|stretch| stretch.weight).sum();
        self.stretches.iter().map(|stretch| stretch.mean * stretch.weight / total).reduce(|a, b| a + b)
    }

    fn push(&mut self, new: Stretch) {
        let Some(last) = self.stretches.last_mut().filter(|last| last.index == new.index) else {
            return self.stretches.push(new);
        };
        last.weight += new.weight;
        let share = new.weight / last.weight;
        last.step += share * (new.step - last.step);
        last.mean += share * (new.mean - last.mean);
        last.low = last.low.min(new.low);
        last.high = last.high.max(new.high);
    }

    /// The stretch that is nearest to `step`, unless the series ends more than `reach` before it.
    pub fn near(&self, step: f64, reach: f64) -> Option<&Stretch> {
        let nearest =
            self.stretches.iter().min_by(|a, b| (a.step - step).abs().total_cmp(&(b.step - step).abs()));
        nearest.filter(|_| self.stretches.last().is_some_and(|last| step <= last.step + reach))
    }
}

#[cfg(test)]
mod tests {
    use mila_core::Random;

    use super::*;

    #[test]
    fn stretches_keep_the_mean_and_the_extremes_of_their_steps() {
        for (steps, every) in [(400, 1), (401, 1), (12_345, 1), (900, 37)] {
            let mut series = Series::default();
            let value = |step: u64| Random::new(steps).normal(step);
            let all = || (1..=steps).map(|step| step * every);
            all().for_each(|step| series.add(step, value(step), 1.0));
            assert!((MOST / 2..=MOST).contains(&series.stretches.len()), "{steps}");
            for stretch in &series.stretches {
                let own: Vec<f64> =
                    all().filter(|step| (step - 1) >> series.doublings == stretch.index).map(value).collect();
                assert!((stretch.mean - own.iter().sum::<f64>() / own.len() as f64).abs() < 1e-12);
                let extremes = [f64::min, f64::max].map(|pick| own.iter().copied().reduce(pick).unwrap());
                assert_eq!([stretch.low, stretch.high], extremes);
            }
            assert_eq!(series.stretches.iter().map(|stretch| stretch.weight).sum::<f64>(), steps as f64);
        }
    }
}
