//! Rounding one group of columns, for several rows side by side.

use half::f16;
use mila_core::quantize::Layout;

/// The rows that are rounded together: enough vectors to hide the latency of a column's feedback.
pub const LANES: usize = 32;
pub const LARGEST_GROUP: usize = 32;

/// One value for each row.
pub type Lanes = [f32; LANES];

/// A group's columns, in the order in which they are rounded.
pub struct Group {
    pub len: usize,
    pub weights: [Lanes; LARGEST_GROUP],
    /// What each weight should become, to make up for the errors of earlier groups.
    pub wanted: [Lanes; LARGEST_GROUP],
    /// `[later][earlier]`: how much of an earlier column's error a later one takes on.
    pub feedback: [[f32; LARGEST_GROUP]; LARGEST_GROUP],
    /// The cost of each column's squared rounding error.
    pub costs: [f32; LARGEST_GROUP],
}

/// A group, rounded with one step for each row.
pub struct Rounded {
    pub codes: [Lanes; LARGEST_GROUP],
    /// Each weight less what its code stands for.
    pub errors: [Lanes; LARGEST_GROUP],
    pub losses: Lanes,
}

/// Adding 1.5 * 2^23 rounds to a whole number, and vectorises where `round` does not.
#[inline(always)]
fn nearest(value: f32, low: f32, high: f32) -> f32 {
    let value = if value > low { value } else { low };
    (if value < high { value } else { high }) + 12_582_912.0 - 12_582_912.0
}

/// The steps that `layout` can hold which are nearest to `wanted`. None is 0.
#[inline(always)]
fn storable(layout: Layout, wanted: Lanes, row_scales: &Lanes) -> Lanes {
    let top = layout.top() as f32;
    let mut steps = [0.0; LANES];
    for lane in 0..LANES {
        let size = if layout.blocks.is_some() {
            let size = wanted[lane].abs().clamp(f16::MIN_POSITIVE_SUBNORMAL.into(), f16::MAX.into());
            f16::from_f32(size).to_f32()
        } else {
            nearest(wanted[lane].abs() / row_scales[lane], 1.0, top) * row_scales[lane]
        };
        steps[lane] = size.copysign(wanted[lane]);
    }
    steps
}

#[allow(clippy::needless_range_loop)]
impl Group {
    /// Rounds the columns in turn to codes from `-half` to `half - 1`, each after the errors of those before it.
    #[inline(always)]
    fn round(&self, steps: &Lanes, half: f32, to: &mut Rounded) {
        let inverses = steps.map(f32::recip);
        let mut losses = [0.0; LANES];
        for col in 0..self.len {
            let mut wanted = self.wanted[col];
            for earlier in 0..col {
                let share = self.feedback[col][earlier];
                for lane in 0..LANES {
                    wanted[lane] += share * to.errors[earlier][lane];
                }
            }
            for lane in 0..LANES {
                let code = nearest(wanted[lane] * inverses[lane], -half, half - 1.0);
                let missed = wanted[lane] - code * steps[lane];
                losses[lane] += self.costs[col] * missed * missed;
                to.codes[col][lane] = code;
                to.errors[col][lane] = self.weights[col][lane] - code * steps[lane];
            }
        }
        to.losses = losses;
    }

    /// Tries steps that put each row's largest weight near the last negative or positive code, and leaves `to` with
    /// the best, which it returns. Each is judged by its loss after feedback, which plain rounding can't foresee.
    #[inline(always)]
    pub fn search(&self, layout: Layout, row_scales: &Lanes, to: &mut Rounded) -> Lanes {
        /// How far past the last code the largest weight may be put, as a share of that code: from, to, and the tries.
        const NEGATIVE: (f32, f32, usize) = (-0.25, 0.3, 32);
        const POSITIVE: (f32, f32, usize) = (-0.15, 0.25, 16);
        let half = (1 << (layout.bits - 1)) as f32;
        let mut peaks = [0f32; LANES];
        for wanted in &self.wanted[..self.len] {
            for lane in 0..LANES {
                peaks[lane] = if wanted[lane].abs() > peaks[lane].abs() { wanted[lane] } else { peaks[lane] };
            }
        }
        let mut best = storable(layout, peaks.map(|peak| peak / -half), row_scales);
        let mut least = [f32::INFINITY; LANES];
        for (last, (from, until, tries)) in [(-half, NEGATIVE), (half - 1.0, POSITIVE)] {
            for index in 0..tries {
                let reach = last * (1.0 + from + (until - from) * index as f32 / (tries - 1) as f32);
                let steps = storable(layout, peaks.map(|peak| peak / reach), row_scales);
                self.round(&steps, half, to);
                for lane in 0..LANES {
                    let is_better = to.losses[lane] < least[lane];
                    best[lane] = if is_better { steps[lane] } else { best[lane] };
                    least[lane] = if is_better { to.losses[lane] } else { least[lane] };
                }
            }
        }
        self.round(&best, half, to);
        best
    }
}
