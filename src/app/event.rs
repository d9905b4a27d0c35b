//! Progress reports.

use std::path::Path;

use crate::app::config::Config;
use crate::io::progress::{Download, Progress};
use crate::train::StepReport;

/// What long work, such as [`train`](crate::train) and [`prepare`](crate::prepare), tells its caller as it goes.
///
/// The wording of notes and tasks is for people, and may change.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// Something that a person would want to know, such as a download or a skipped file.
    Note(&'a str),
    /// A part of the model to fine-tune has arrived from the hub.
    Download(Download<'a>),
    /// The progress of a pass over a large data set.
    #[non_exhaustive]
    Preparing {
        /// What the pass does, such as `tokenizing`.
        task: &'a str,
        /// The bytes that the pass has read.
        done: u64,
        /// The bytes of all files. The last report of a pass has `done` equal to this.
        total: u64,
    },
    /// The progress of other long work, such as scoring records or quantizing.
    #[non_exhaustive]
    Working {
        /// What the work is, such as `rounding layers`.
        task: &'a str,
        /// The parts that are done.
        done: u64,
        /// The parts in all. The last report of a task has `done` equal to this.
        total: u64,
    },
    /// The progress of a validation or an evaluation.
    #[non_exhaustive]
    Evaluating {
        /// The token positions that have been scored, padding included.
        done: u64,
        /// The positions to score in all. The last report has `done` equal to this.
        total: u64,
    },
    /// Everything is loaded, and the first step follows.
    #[non_exhaustive]
    Start {
        /// The run folder.
        folder: &'a Path,
        /// The resolved config.
        config: &'a Config,
        /// The number of trainable parameters, counted in elements.
        trainable: usize,
        /// How many passes over the training data the whole run makes.
        epochs: f64,
        /// The steps that were done before this call, if it resumes a run.
        from: u64,
        /// The step at which this call stops.
        to: u64,
    },
    /// A step is done, and logged.
    Step(&'a StepReport),
}

/// Adapts an observer of [`Event`]s to the [`Progress`] that the modules under `app` report.
pub(crate) fn relay(mut observe: impl FnMut(Event<'_>)) -> impl FnMut(Progress<'_>) {
    move |progress| {
        observe(match progress {
            Progress::Note(text) => Event::Note(text),
            Progress::Download(download) => Event::Download(download),
            Progress::Preparing { task, done, total } => Event::Preparing { task, done, total },
            Progress::Working { task, done, total } => Event::Working { task, done, total },
            Progress::Evaluating { done, total } => Event::Evaluating { done, total },
        });
    }
}
