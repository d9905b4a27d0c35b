//! Training's progress: a bar on a terminal, and plain lines in a pipe.

use std::io::{IsTerminal, stderr};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use super::meter::Meter;
use super::output::{duration, grouped, note};
use crate::{Event, StepReport};

#[derive(Default)]
pub(super) struct Progress {
    running: Option<Running>,
    meter: Meter,
}

struct Running {
    bar: Option<ProgressBar>,
    from: u64,
    to: u64,
    step_tokens: usize,
    started: Instant,
    shown: Instant,
}

impl Progress {
    pub fn observe(&mut self, event: Event<'_>) {
        match (event, &mut self.running) {
            (Event::Note(text), _) => note(text),
            (Event::Download(download), _) => self.meter.download(download),
            (Event::Preparing { task, done, total }, _) => self.meter.show(task, done, total),
            (Event::Start { folder, config, trainable, from, to }, running) => {
                let step_tokens = config.train.sequences() as usize * config.train.sequence;
                let resumed = if from > 0 { format!(", resuming after step {from}") } else { String::new() };
                let (parameters, tokens) = (grouped(trainable), grouped(step_tokens));
                let of = if to < config.train.steps {
                    format!(" of {}", config.train.steps)
                } else {
                    String::new()
                };
                note(&format!(
                    "training {parameters} parameters for {to}{of} steps of {tokens} tokens in {}{resumed}",
                    folder.display()
                ));
                let style = ProgressStyle::with_template("{bar:24} {wide_msg}")
                    .ok()
                    .filter(|_| stderr().is_terminal());
                let bar = style.map(|style| ProgressBar::new(to).with_style(style).with_position(from));
                *running = Some(Running {
                    bar,
                    from,
                    to,
                    step_tokens,
                    started: Instant::now(),
                    shown: Instant::now(),
                });
            }
            (Event::Step(report), Some(running)) => running.show(report),
            (Event::Step(_), None) => {}
        }
    }
}

impl Running {
    fn show(&mut self, report: &StepReport) {
        let pause = if self.bar.is_some() { Duration::from_millis(100) } else { Duration::from_secs(5) };
        let notable = report.val_loss.is_some() || report.step == self.from + 1 || report.step == self.to;
        if !notable && self.shown.elapsed() < pause {
            return;
        }
        self.shown = Instant::now();
        let step_s = self.started.elapsed().as_secs_f64() / (report.step - self.from) as f64;
        let (rate, left) = (
            grouped((self.step_tokens as f64 / step_s) as usize),
            duration(step_s * (self.to - report.step) as f64),
        );
        let validation = report.val_loss.map_or(String::new(), |loss| format!("  val_loss {loss:.4}"));
        let losses = format!("step {}/{}  loss {:.4}{validation}", report.step, self.to, report.loss);
        let line = format!("{losses}  {rate} tokens/s  {left} left");
        let Some(bar) = &self.bar else { return note(&line) };
        if report.val_loss.is_some() {
            bar.println(losses);
        }
        bar.set_position(report.step);
        bar.set_message(line);
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.bar.iter().for_each(ProgressBar::finish_and_clear);
    }
}
