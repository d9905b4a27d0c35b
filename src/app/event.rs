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
    /// A pass over much data has come this far.
    #[non_exhaustive]
    Preparing {
        /// What the pass does, such as `tokenizing`.
        task: &'a str,
        /// The bytes of the files that it has read.
        done: u64,
        /// Those of all. The last report of a pass has `done` equal to this.
        total: u64,
    },
    /// A validation or an evaluation has come this far.
    #[non_exhaustive]
    Evaluating {
        /// The positions that it has covered, padding included.
        done: u64,
        /// All of them. Its last report has `done` equal to this.
        total: u64,
    },
    /// Everything is loaded, and the first step follows.
    #[non_exhaustive]
    Start {
        /// The run folder.
        folder: &'a Path,
        /// The resolved config.
        config: &'a Config,
        /// The elements of the parameters that are not frozen.
        trainable: usize,
        /// The passes over the training data that all its steps come to.
        epochs: f64,
        /// The steps that were done before.
        from: u64,
        /// The step at which this call stops.
        to: u64,
    },
    /// A step is done, and logged.
    Step(&'a StepReport),
}

/// `observe`, as the code under `app` calls it.
pub(crate) fn relay(mut observe: impl FnMut(Event<'_>)) -> impl FnMut(Progress<'_>) {
    move |progress| {
        observe(match progress {
            Progress::Note(text) => Event::Note(text),
            Progress::Download(download) => Event::Download(download),
            Progress::Preparing { task, done, total } => Event::Preparing { task, done, total },
            Progress::Evaluating { done, total } => Event::Evaluating { done, total },
        });
    }
}
