//! `mila._native`, the native half of the Python package. `mila/` beside it has the signatures and the docs.
//!
//! Options and results cross as JSON text, in the forms that the command's `--set` and `--json` have.
//!
//! | File | Job |
//! |---|---|
//! | `work.rs` | running without the GIL: errors, progress, callbacks and Ctrl-C |
//! | `model.rs` | opening a model; scoring, quantizing and exporting it; its arrays |
//! | `decoding.rs` | sampling options, generating, streaming and chat |
//! | `training.rs` | training |

mod decoding;
mod model;
mod training;
mod work;

use std::ffi::OsString;

use mila::cli::bindings;
use pyo3::prelude::*;

/// Runs the `mila` command, and gives its status.
#[pyfunction]
fn command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| bindings::command(arguments))
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("Error", module.py().get_type::<work::Error>())?;
    module.add_class::<model::Model>()?;
    module.add_class::<decoding::Stream>()?;
    module.add_class::<decoding::Chat>()?;
    module.add_function(wrap_pyfunction!(training::train, module)?)?;
    module.add_function(wrap_pyfunction!(command, module)?)
}
