//! Training.

use std::path::PathBuf;

use mila::cli::bindings;
use mila::prelude::*;
use mila::{Config, TrainOptions};
use pyo3::prelude::*;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::model::Hardware;
use crate::work::{observed, parse};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Request {
    /// A recipe's name or a path, or else the config itself.
    config: Value,
    set: Vec<String>,
    init: Option<PathBuf>,
    out: Option<PathBuf>,
    resume: bool,
    stop_after: Option<u64>,
    device: Option<String>,
    threads: Option<usize>,
    has_callbacks: bool,
}

/// Gives what `mila train --json` prints, and any exception for which the run saved and stopped.
#[pyfunction]
pub fn train(py: Python<'_>, request: &str, on_event: Py<PyAny>) -> PyResult<(String, Option<Py<PyAny>>)> {
    let (summary, raised) = observed(py, &on_event, |observer| {
        let request: Request = parse(request)?;
        let changes = Vec::from_iter(request.set.iter().map(String::as_str));
        let config = match &request.config {
            Value::String(name) => Config::load(name, &changes)?,
            config => bindings::load_config(&config.to_string(), &changes)?,
        };
        let device = Hardware { device: request.device, threads: request.threads }.open()?;
        let mut options = TrainOptions::default();
        options.init = request.init;
        options.out = request.out;
        options.resume = request.resume;
        options.stop_after = request.stop_after;
        options.interrupt = observer.interrupt.clone();
        observer.wants_each_step = request.has_callbacks;
        let trained = mila::train(&config, &options, &device, |event| observer.observe(event))?;
        let summary = json!({
            "folder": trained.folder.to_string_lossy(),
            "best": trained.best.as_ref().map(|best| best.to_string_lossy()),
            "steps": trained.steps,
            "val_loss": trained.val_loss,
            "parameters": trained.model.model().parameter_count(),
            "elapsed_s": trained.elapsed_s,
            "interrupted": trained.interrupted,
            "stopped_early": trained.stopped_early,
        });
        Ok((summary.to_string(), observer.take_raised()))
    })?;
    Ok((summary, raised.map(|exception| exception.into_value(py).into_any())))
}
