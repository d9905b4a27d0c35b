//! The progress of a pass over the data: a bar on a terminal, and plain lines in a pipe.

use std::io::{IsTerminal, stderr};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::output::note;
use crate::inspect::show_bytes;

/// The pass that is under way: its bar, if any, and when it last got a line.
#[derive(Default)]
pub(super) struct Passes(Option<(Option<ProgressBar>, Instant)>);

impl Passes {
    pub fn observe(&mut self, task: &str, done: u64, total: u64) {
        if done == total {
            self.0 = None;
            return;
        }
        let (bar, shown) = self.0.get_or_insert_with(|| {
            let layout =
                format!("{task} {{bar:24}} {{decimal_bytes}}  {{decimal_bytes_per_sec}}  {{eta}} left");
            let style = ProgressStyle::with_template(&layout).ok().filter(|_| stderr().is_terminal());
            let bar = |style| ProgressBar::new(total).with_style(style).with_finish(ProgressFinish::AndClear);
            (style.map(bar), Instant::now())
        });
        match bar {
            Some(bar) => bar.set_position(done),
            None if shown.elapsed() >= Duration::from_secs(5) => {
                note(&format!("{task}: {} of {}", show_bytes(done as usize), show_bytes(total as usize)));
                *shown = Instant::now();
            }
            None => {}
        }
    }
}
