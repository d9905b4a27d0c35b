//! Listing operations without running them.

use std::cell::RefCell;

use anyhow::Result;

use super::{Dim, TensorSpec};

/// One operation of a [`trace`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Call {
    /// The dotted name of the module that planned it. It is empty for the root, and outside any module.
    pub module: String,
    /// The operation's name.
    pub operation: String,
    /// What it takes. A built-in operation lists its activations, and not its weights.
    pub inputs: Vec<TensorSpec>,
    /// What its shape rule gave.
    pub outputs: Vec<TensorSpec>,
    /// Its FLOPs. A built-in operation counts only those of its matmuls.
    pub flops: Dim,
}

impl Call {
    #[doc(hidden)]
    pub fn new(
        module: &str,
        operation: &str,
        inputs: &[TensorSpec],
        outputs: &[TensorSpec],
        flops: Dim,
    ) -> Self {
        let module = module.into();
        let operation = operation.into();
        Self { module, operation, inputs: inputs.into(), outputs: outputs.into(), flops }
    }
}

thread_local!(static CALLS: RefCell<Option<Vec<Call>>> = const { RefCell::new(None) });

/// Restores the enclosing trace's calls when it is dropped, even after a panic.
struct Outer(Option<Vec<Call>>);

impl Drop for Outer {
    fn drop(&mut self) {
        CALLS.set(self.0.take());
    }
}

/// Runs `work` in a tracing scope, and gives its result and the calls that it made on this thread.
///
/// Within the scope, [`dispatch`](super::dispatch) uses the shape rule alone and runs no kernel, and planning a
/// module lists the operations of its forward pass.
pub fn trace<R>(work: impl FnOnce() -> Result<R>) -> Result<(R, Vec<Call>)> {
    let _outer = Outer(CALLS.replace(Some(Vec::new())));
    Ok((work()?, CALLS.take().unwrap_or_default()))
}

/// Adds a call to this thread's trace, and says whether there is one.
pub fn record(call: impl FnOnce() -> Result<Call>) -> Result<bool> {
    if CALLS.with_borrow(Option::is_none) {
        return Ok(false);
    }
    let call = call()?;
    CALLS.with_borrow_mut(|calls| calls.get_or_insert_default().push(call));
    Ok(true)
}
