//! Running the library's work without the GIL, while Python still hears of its progress and can stop it.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::Result;
use mila::Event;
use mila::cli::bindings::safe;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pyo3::create_exception!(
    mila,
    Error,
    PyException,
    "mila refused its input, or its work failed. The message says why."
);

/// Taking the GIL can mean waiting for another thread's turn, so a bar and the check for Ctrl-C get it only this often.
const INTERVAL: Duration = Duration::from_millis(100);

/// Runs `work` without the GIL. An exception within its error comes out as it was, and any other error as [`Error`].
pub fn detached<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    py.detach(work).map_err(|error| match error.downcast::<PyErr>() {
        Ok(exception) => exception,
        Err(error) => Error::new_err(safe(&format!("{error:#}"))),
    })
}

/// Reads options from JSON text. An error names the option.
pub fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    Ok(mila_nn::json::parse(&serde_json::from_str(text)?)?)
}

/// Lets Python's signal handlers run now and then.
pub struct Signals(Instant);

impl Signals {
    pub fn new() -> Self {
        Self(Instant::now())
    }

    fn is_due(&mut self) -> bool {
        let is_due = self.0.elapsed() >= INTERVAL;
        if is_due {
            self.0 = Instant::now();
        }
        is_due
    }

    /// Gives what a handler raises, such as `KeyboardInterrupt`.
    pub fn check(&mut self) -> PyResult<()> {
        if self.is_due() { Python::attach(|py| py.check_signals()) } else { Ok(()) }
    }
}

/// Passes events to a Python function, and stops the work once that or a signal handler raises.
pub struct Observer<'a> {
    on_event: &'a Py<PyAny>,
    signals: Signals,
    /// Whether Python must see every step of training, and not only enough of them for a bar.
    pub wants_each_step: bool,
    /// What makes a run save and stop.
    pub interrupt: Arc<AtomicBool>,
    /// The last step of the run and its folder, once that has begun.
    last_step: Option<u64>,
    folder: PathBuf,
    raised: Option<PyErr>,
}

impl Observer<'_> {
    pub fn observe(&mut self, event: Event<'_>) {
        let Some(message) = self.describe(&event) else { return };
        let told = Python::attach(|py| {
            py.check_signals()?;
            self.on_event.call1(py, (message.to_string(),)).map(drop)
        });
        let Err(exception) = told else { return };
        self.raised.get_or_insert(exception);
        if self.last_step.is_some() {
            if !self.interrupt.swap(true, SeqCst) {
                self.observe(Event::Note(&format!(
                    "saving and stopping; `out={:?}, resume=True` carries on",
                    self.folder
                )));
            }
        } else {
            // Only a run has anything to save. Other work is left by unwinding, which deletes its unfinished files.
            resume_unwind(Box::new(()));
        }
    }

    /// What Python is told of an event, unless that can be left out.
    fn describe(&mut self, event: &Event<'_>) -> Option<Value> {
        let (task, unit, done, total) = match *event {
            Event::Note(text) => return Some(json!({"event": "note", "text": safe(text)})),
            Event::Start { folder, from, to, .. } => {
                self.last_step = Some(to);
                self.folder = folder.into();
                return Some(json!({"event": "start", "from": from, "to": to}));
            }
            Event::Step(report) => {
                let is_notable = report.val_loss.is_some() || Some(report.step) == self.last_step;
                let is_told = self.wants_each_step || is_notable || self.signals.is_due();
                return is_told
                    .then(|| json!({"event": "step", "report": serde_json::to_string(report).ok()}));
            }
            Event::Download(download) => (download.file, "B", download.done, download.total),
            Event::Preparing { task, done, total, .. } => (task, "B", done, total),
            Event::Working { task, done, total, .. } => (task, "", done, total),
            Event::Evaluating { done, total, .. } => ("evaluating", " tokens", done, total),
            _ => return None,
        };
        (done == total || self.signals.is_due()).then(
            || json!({"event": "progress", "task": safe(task), "unit": unit, "done": done, "total": total}),
        )
    }

    /// What Python raised to stop a run. Once it is taken, it is for the caller to raise.
    pub fn take_raised(&mut self) -> Option<PyErr> {
        self.raised.take()
    }
}

/// Like [`detached`], for work whose events go to `on_event`.
pub fn observed<T: Send>(
    py: Python<'_>,
    on_event: &Py<PyAny>,
    work: impl FnOnce(&mut Observer<'_>) -> Result<T> + Send,
) -> PyResult<T> {
    detached(py, || {
        let mut observer = Observer {
            on_event,
            signals: Signals::new(),
            wants_each_step: false,
            interrupt: Arc::default(),
            last_step: None,
            folder: PathBuf::new(),
            raised: None,
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| work(&mut observer)));
        match (outcome, observer.raised) {
            // A run that failed to save must say so, whatever stopped it.
            (Ok(Err(error)), _) if observer.last_step.is_some() => Err(error),
            (_, Some(exception)) => Err(exception.into()),
            (Ok(result), None) => result,
            (Err(panic), None) => resume_unwind(panic),
        }
    })
}
