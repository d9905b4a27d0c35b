//! A chart's geometry, for the page's template to draw.

use serde::Serialize;

use super::axis::{Axis, number};
use super::run::{Figure, Run};
use super::series::{Series, Stretch};

/// The plotting area.
const WIDTH: f64 = 460.0;
const HEIGHT: f64 = 210.0;
/// The strips that show their values under the pointer.
const STRIPS: usize = 46;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scale {
    FromZero,
    /// Fitted to the values, and logarithmic if the highest is more than this many times the lowest.
    LogPast(f64),
}

#[derive(Serialize)]
pub(super) struct Chart {
    title: &'static str,
    log: bool,
    size: [f64; 2],
    /// Places and labels, across and up.
    ticks: [Vec<(f64, String)>; 2],
    lines: Vec<Line>,
    /// Each one's left edge, width and text.
    strips: Vec<(f64, f64, String)>,
}

#[derive(Serialize)]
struct Line {
    run: usize,
    validation: bool,
    /// SVG points: of the means, and around the extremes.
    points: String,
    band: String,
    /// Where there are so few points that each is worth a mark.
    dots: Vec<[f64; 2]>,
}

fn tenths(value: f64) -> f64 {
    (value * 10.0).round() / 10.0
}

fn joined(points: impl Iterator<Item = [f64; 2]>) -> String {
    points.map(|[x, y]| format!("{x},{y}")).collect::<Vec<_>>().join(" ")
}

impl Chart {
    /// `None` if no run has any of `figures`.
    pub fn new(title: &'static str, figures: &[Figure], scale: Scale, runs: &[Run]) -> Option<Self> {
        let of_run = |(index, run): (usize, _)| {
            figures.iter().map(move |&figure| (index, figure, Run::series(run, figure).clone()))
        };
        let mut drawn: Vec<(usize, Figure, Series)> =
            runs.iter().enumerate().flat_map(of_run).filter(|line| !line.2.stretches.is_empty()).collect();
        // Equally smooth, so that a short run does not look noisier than a long one.
        let coarsest = drawn.iter().map(|line| line.2.doublings).max()?;
        drawn.iter_mut().for_each(|line| line.2.coarsen(coarsest));
        let stretches = || drawn.iter().flat_map(|line| &line.2.stretches);
        // Among several runs the bands would hide each other.
        let banded = runs.len() == 1;
        let ends = |stretch: &Stretch| if banded { [stretch.low, stretch.high] } else { [stretch.mean; 2] };
        let low = stretches().flat_map(ends).reduce(f64::min)?;
        let high = stretches().flat_map(ends).reduce(f64::max)?;
        let up = match scale {
            Scale::FromZero => Axis::new(low.min(0.0), high, false),
            Scale::LogPast(ratio) => Axis::new(low, high, high > ratio * low),
        };
        let steps = runs.iter().map(|run| run.summary().steps as f64).fold(1.0, f64::max);
        let across = Axis::new(0.0, steps, false);
        let up = up.padded();
        let x = |step| tenths(WIDTH * across.share(step));
        let y = |value| tenths(HEIGHT * (1.0 - up.share(value)));

        let line = |&(run, figure, ref series): &(usize, Figure, Series)| {
            let all = &series.stretches;
            let validation = matches!(figure, Figure::Validation);
            let means = || all.iter().map(|stretch| [x(stretch.step), y(stretch.mean)]);
            let lows = all.iter().rev().map(|stretch| [x(stretch.step), y(stretch.low)]);
            let band = all.iter().map(|stretch| [x(stretch.step), y(stretch.high)]).chain(lows);
            let spreads = banded && all.iter().any(|stretch| stretch.low < stretch.high);
            let marked = all.len() == 1 || validation && all.len() <= 40;
            let band = joined(band.filter(|_| spreads));
            let dots = means().filter(|_| marked).collect();
            Line { run, validation, points: joined(means()), band, dots }
        };
        let strip = |index: usize| {
            let width = WIDTH / STRIPS as f64;
            let reach = steps / STRIPS as f64;
            let value = |&(run, figure, ref series): &(usize, Figure, Series)| {
                let stretch = series.near((index as f64 + 0.5) * reach, reach)?;
                let run = if banded { String::new() } else { format!("{}: ", runs[run].folder.display()) };
                let kind = if matches!(figure, Figure::Validation) { "validation " } else { "" };
                Some(format!("{run}{kind}{} at step {:.0}", number(stretch.mean), stretch.step))
            };
            (index as f64 * width, width, drawn.iter().filter_map(value).collect::<Vec<_>>().join("\n"))
        };
        let whole_steps = across.ticks().into_iter().filter(|step| step.fract() == 0.0);
        Some(Self {
            title,
            log: up.log,
            size: [WIDTH, HEIGHT],
            ticks: [
                whole_steps.map(|step| (x(step), number(step))).collect(),
                up.ticks().into_iter().map(|value| (y(value), number(value))).collect(),
            ],
            lines: drawn.iter().map(line).collect(),
            strips: (0..STRIPS).map(strip).collect(),
        })
    }
}
