//! Progress through some bytes: a bar on a terminal, and plain lines in a pipe.

use std::io::{IsTerminal, stderr};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::output::{note, visible};
use crate::io::progress::Download;
use crate::io::show::show_bytes;

/// The task that is under way: its bar, if any, and when it last got a line.
#[derive(Default)]
pub(super) struct Meter(Option<(Option<ProgressBar>, Instant)>);

impl Meter {
    pub fn download(&mut self, download: Download<'_>) {
        let Download { file, done, total } = download;
        if self.0.is_none() {
            note(&format!("fetching {file} ({})", show_bytes(total as usize)));
        }
        self.show(file, done, total);
    }

    /// A task ends when `done` is `total`.
    pub fn show(&mut self, task: &str, done: u64, total: u64) {
        if done == total {
            self.0 = None;
            return;
        }
        let (bar, shown) = self.0.get_or_insert_with(|| {
            let layout = "{prefix} {bar:24} {decimal_bytes}  {decimal_bytes_per_sec}  {eta} left";
            let style = ProgressStyle::with_template(layout).ok().filter(|_| stderr().is_terminal());
            let bar = |style| {
                let bar = ProgressBar::new(total).with_style(style).with_prefix(visible(task));
                bar.with_finish(ProgressFinish::AndClear)
            };
            (style.map(bar), Instant::now())
        });
        match bar {
            Some(bar) => bar.set_position(done),
            None if shown.elapsed() >= Duration::from_secs(3) => {
                note(&format!("{task}: {} of {}", show_bytes(done as usize), show_bytes(total as usize)));
                *shown = Instant::now();
            }
            None => {}
        }
    }
}
