//! A chart's geometry, for the page's template to draw.

use serde::Serialize;

use super::axis::{Axis, number};
use super::run::{Metric, Run};
use super::series::{Bin, Series};

/// The plotting area.
const WIDTH: f64 = 460.0;
const HEIGHT: f64 = 210.0;
/// The columns that each show their values under the pointer.
const TOOLTIPS: usize = 46;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scale {
    FromZero,
    /// Fitted to the values, and logarithmic if the highest is more than this many times the lowest.
    LogPast(f64),
}

#[derive(Serialize)]
pub(super) struct Chart {
    title: String,
    log: bool,
    size: [f64; 2],
    /// Places and labels, across and up.
    ticks: [Vec<(f64, String)>; 2],
    lines: Vec<Line>,
    /// Each one's left edge, width and text.
    tooltips: Vec<(f64, f64, String)>,
}

#[derive(Serialize)]
struct Line {
    run: usize,
    validation: bool,
    /// SVG points: of the means, and around the extremes.
    points: String,
    range: String,
    /// Where there are so few points that each is worth a dot.
    dots: Vec<[f64; 2]>,
}

fn tenths(value: f64) -> f64 {
    (value * 10.0).round() / 10.0
}

fn joined(points: impl Iterator<Item = [f64; 2]>) -> String {
    points.map(|[x, y]| format!("{x},{y}")).collect::<Vec<_>>().join(" ")
}

impl Chart {
    /// `None` if no run has any of `metrics`.
    pub fn new(title: &str, metrics: &[Metric], scale: Scale, runs: &[Run]) -> Option<Self> {
        let of_run = |(index, run): (usize, _)| {
            metrics.iter().filter_map(move |metric| Some((index, metric, Run::series(run, metric)?.clone())))
        };
        let mut drawn: Vec<(usize, &Metric, Series)> = runs.iter().enumerate().flat_map(of_run).collect();
        // Equally smooth, so that a short run does not look noisier than a long one.
        let coarsest = drawn.iter().map(|line| line.2.doublings).max()?;
        for (_, _, series) in &mut drawn {
            series.coarsen(coarsest);
        }
        let bins = || drawn.iter().flat_map(|line| &line.2.bins);
        // Among several runs the ranges would hide each other.
        let shows_range = runs.len() == 1;
        let ends = |bin: &Bin| if shows_range { [bin.low, bin.high] } else { [bin.mean; 2] };
        let low = bins().flat_map(ends).reduce(f64::min)?;
        let high = bins().flat_map(ends).reduce(f64::max)?;
        let up = match scale {
            Scale::FromZero => Axis::new(low.min(0.0), high, false),
            Scale::LogPast(ratio) => Axis::new(low, high, high > ratio * low),
        };
        let steps = runs.iter().map(|run| run.summary().steps as f64).fold(1.0, f64::max);
        let across = Axis::new(0.0, steps, false);
        let up = up.padded();
        let x = |step| tenths(WIDTH * across.share(step));
        let y = |value| tenths(HEIGHT * (1.0 - up.share(value)));

        let line = |&(run, metric, ref series): &(usize, &Metric, Series)| {
            let all = &series.bins;
            let validation = metric.is_validation();
            let means = || all.iter().map(|bin| [x(bin.step), y(bin.mean)]);
            let lows = all.iter().rev().map(|bin| [x(bin.step), y(bin.low)]);
            let range = all.iter().map(|bin| [x(bin.step), y(bin.high)]).chain(lows);
            let spreads = shows_range && all.iter().any(|bin| bin.low < bin.high);
            let marked = all.len() == 1 || validation && all.len() <= 40;
            let range = joined(range.filter(|_| spreads));
            let dots = means().filter(|_| marked).collect();
            Line { run, validation, points: joined(means()), range, dots }
        };
        let tooltip = |index: usize| {
            let width = WIDTH / TOOLTIPS as f64;
            let reach = steps / TOOLTIPS as f64;
            let value = |&(run, metric, ref series): &(usize, &Metric, Series)| {
                let bin = series.near((index as f64 + 0.5) * reach, reach)?;
                let run =
                    if shows_range { String::new() } else { format!("{}: ", runs[run].folder.display()) };
                let kind = if metric.is_validation() { "validation " } else { "" };
                Some(format!("{run}{kind}{} at step {:.0}", number(bin.mean), bin.step))
            };
            (index as f64 * width, width, drawn.iter().filter_map(value).collect::<Vec<_>>().join("\n"))
        };
        let whole_steps = across.ticks().into_iter().filter(|step| step.fract() == 0.0);
        Some(Self {
            title: title.into(),
            log: up.log,
            size: [WIDTH, HEIGHT],
            ticks: [
                whole_steps.map(|step| (x(step), number(step))).collect(),
                up.ticks().into_iter().map(|value| (y(value), number(value))).collect(),
            ],
            lines: drawn.iter().map(line).collect(),
            tooltips: (0..TOOLTIPS).map(tooltip).collect(),
        })
    }
}
