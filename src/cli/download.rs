//! A download's progress: a bar on a terminal, and plain lines in a pipe.

use std::io::{IsTerminal, stderr};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::output::note;
use crate::Download;
use crate::inspect::show_bytes;

/// The file that is arriving: its bar, if any, and when it last got a line.
#[derive(Default)]
pub(super) struct Downloads(Option<(Option<ProgressBar>, Instant)>);

impl Downloads {
    pub fn observe(&mut self, Download { file, done, total }: Download<'_>) {
        let (bar, shown) = self.0.get_or_insert_with(|| {
            note(&format!("fetching {file} ({})", show_bytes(total as usize)));
            let style =
                ProgressStyle::with_template("{bar:24} {decimal_bytes}  {decimal_bytes_per_sec}  {eta} left");
            let bar = |style| ProgressBar::new(total).with_style(style).with_finish(ProgressFinish::AndClear);
            (style.ok().filter(|_| stderr().is_terminal()).map(bar), Instant::now())
        });
        match bar {
            _ if done == total => self.0 = None,
            Some(bar) => bar.set_position(done),
            None if shown.elapsed() >= Duration::from_secs(5) => {
                note(&format!("{file}: {} of {}", show_bytes(done as usize), show_bytes(total as usize)));
                *shown = Instant::now();
            }
            None => {}
        }
    }
}
