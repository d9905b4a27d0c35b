//! Training's progress: a bar on a terminal, and plain lines in a pipe.

use std::io::{IsTerminal, stderr};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use super::heartbeat::Heartbeat;
use super::meter::Meter;
use super::output::{duration, grouped, note};
use crate::app::event::Event;
use crate::train::StepReport;

pub(super) struct Progress {
    running: Option<Running>,
    meter: Meter,
    heartbeat: Heartbeat,
}

impl Default for Progress {
    fn default() -> Self {
        Self { running: None, meter: Meter::default(), heartbeat: Heartbeat::new(LOADING) }
    }
}

const LOADING: &str = "loading the model and the data";

struct Running {
    bar: Option<ProgressBar>,
    from: u64,
    to: u64,
    /// The tokens of a step that has no padding, and those of the steps so far.
    step_tokens: usize,
    tokens: usize,
    started: Instant,
    shown: Instant,
}

impl Progress {
    pub fn observe(&mut self, event: Event<'_>) {
        match event {
            Event::Note(text) => note(text),
            Event::Download(download) => {
                self.meter.download(download);
                self.heartbeat.set((download.done == download.total).then(|| LOADING.into()));
            }
            Event::Preparing { task, done, total } => {
                self.meter.show(task, done, total);
                self.heartbeat.set((done == total).then(|| LOADING.into()));
            }
            Event::Working { task, done, total } => {
                self.show(format!("{task}: {} of {}", grouped(done as usize), grouped(total as usize)));
            }
            Event::Evaluating { done, total } if done < total => {
                let what = if self.running.is_some() { "validating" } else { "evaluating" };
                self.show(format!(
                    "{what}: {} of {} tokens",
                    grouped(done as usize),
                    grouped(total as usize)
                ));
            }
            Event::Evaluating { .. } if self.running.is_some() => self.show("sampling and saving".into()),
            Event::Evaluating { .. } => {}
            Event::Start { folder, config, trainable, epochs, from, to } => {
                let train = &config.train;
                let parameters = grouped(trainable);
                let step_tokens = train.sequences() as usize * train.sequence;
                let of = if to < train.steps { format!(" of {}", train.steps) } else { String::new() };
                let epochs = (epochs * 100.0).round() / 100.0;
                let resumed = if from > 0 { format!(", resuming after step {from}") } else { String::new() };
                note(&format!(
                    "training {parameters} parameters for {to}{of} steps of {} tokens ({epochs} epoch{}) in {}{resumed}",
                    grouped(step_tokens),
                    if epochs == 1.0 { "" } else { "s" },
                    folder.display()
                ));
                let style = ProgressStyle::with_template("{bar:24} {elapsed:>3} {wide_msg}")
                    .ok()
                    .filter(|_| stderr().is_terminal());
                let bar = style.map(|style| ProgressBar::new(to).with_style(style).with_position(from));
                if let Some(bar) = &bar {
                    bar.enable_steady_tick(Duration::from_millis(500));
                }
                let now = Instant::now();
                self.running =
                    Some(Running { bar, from, to, step_tokens, tokens: 0, started: now, shown: now });
                self.show(format!("working on step {}", from + 1));
            }
            Event::Step(report) => {
                let Some(running) = &mut self.running else { return };
                running.show(report);
                let activity = match report.step {
                    step if step == running.to => "saving".into(),
                    step => format!("working on step {}", step + 1),
                };
                self.heartbeat.set(running.bar.is_none().then_some(activity));
            }
        }
    }

    /// Says what is going on: beside the bar if there is one, and otherwise after a silence.
    fn show(&self, activity: String) {
        match self.running.as_ref().and_then(|running| running.bar.as_ref()) {
            Some(bar) => {
                self.heartbeat.set(None);
                bar.set_message(activity);
            }
            None => self.heartbeat.set(Some(activity)),
        }
    }
}

impl Running {
    fn show(&mut self, report: &StepReport) {
        self.tokens += report.tokens.unwrap_or(self.step_tokens);
        let pause = if self.bar.is_some() { Duration::from_millis(100) } else { Duration::from_secs(3) };
        let notable = report.val_loss.is_some() || report.step == self.from + 1 || report.step == self.to;
        if !notable && self.shown.elapsed() < pause {
            return;
        }
        self.shown = Instant::now();
        let step_s = self.started.elapsed().as_secs_f64() / (report.step - self.from) as f64;
        let rate = grouped((self.tokens as f64 / self.started.elapsed().as_secs_f64()) as usize);
        let left = duration(step_s * (self.to - report.step) as f64);
        let validation = report.val_loss.map_or(String::new(), |loss| format!("  val_loss {loss:.4}"));
        let mut losses = format!("step {}/{}  loss {:.4}{validation}", report.step, self.to, report.loss);
        for (name, value) in report.metrics.iter() {
            losses += &format!("  {name} {value:.4}");
        }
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
        if let Some(bar) = &self.bar {
            bar.finish_and_clear();
        }
    }
}
