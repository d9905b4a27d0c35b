//! Calling parsers that panic on some damaged files.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use anyhow::{Result, anyhow};

thread_local! {
    static IS_PARSING: Cell<bool> = const { Cell::new(false) };
}

/// Runs `parse`, and turns its panic into an error. That panic is not printed; all others are, as before.
pub(crate) fn parse_guarded<T>(parse: impl FnOnce() -> Result<T>) -> Result<T> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let earlier = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !IS_PARSING.get() {
                earlier(panic);
            }
        }));
    });
    IS_PARSING.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(parse));
    IS_PARSING.set(false);
    outcome.unwrap_or_else(|_| Err(anyhow!("it is damaged")))
}
