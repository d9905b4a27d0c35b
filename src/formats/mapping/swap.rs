//! The one way in which files reorder rows or columns: two axes change places.

use std::ops::Range;

/// The lines of `range` are `[.., axes[0], axes[1], inner]`, and become `[.., axes[1], axes[0], inner]`.
#[derive(Clone)]
pub(crate) struct Swap {
    pub range: Range<usize>,
    pub axes: [usize; 2],
    pub inner: usize,
}

impl Swap {
    /// The swaps that undo `swaps`, whose ranges must not overlap.
    pub fn undo(swaps: &[Self]) -> Vec<Self> {
        swaps.iter().map(|swap| Self { axes: [swap.axes[1], swap.axes[0]], ..swap.clone() }).collect()
    }

    pub fn moves_any(&self) -> bool {
        !self.axes.contains(&1)
    }

    /// Where the line that `swaps` put at `line` was before.
    pub fn origin(swaps: &[Self], line: usize) -> usize {
        let Some(swap) = swaps.iter().find(|swap| swap.range.contains(&line)) else { return line };
        let Self { axes: [first, second], inner, .. } = *swap;
        let run = (line - swap.range.start) / inner % (first * second);
        line - run * inner + (run % first * second + run / first) * inner
    }
}

#[cfg(test)]
mod tests {
    use mila_core::Random;

    use super::*;

    #[test]
    fn a_swap_is_a_transpose_and_is_undone() {
        for case in 0..200 {
            let random = Random::new(case);
            let [start, outer, first, second, inner] =
                [0, 1, 2, 3, 4].map(|at| 1 + random.below(at, 4) as usize);
            let end = start + outer * first * second * inner;
            let swaps = [Swap { range: start..end, axes: [first, second], inner }];
            let mut wanted = Vec::from_iter(0..start);
            for block in 0..outer {
                for (b, a) in (0..second).flat_map(|b| (0..first).map(move |a| (b, a))) {
                    let run = start + ((block * first + a) * second + b) * inner;
                    wanted.extend(run..run + inner);
                }
            }
            wanted.push(end);
            assert_eq!(Vec::from_iter((0..=end).map(|line| Swap::origin(&swaps, line))), wanted);
            assert!((0..=end).all(|line| wanted[Swap::origin(&Swap::undo(&swaps), line)] == line));
        }
    }
}
