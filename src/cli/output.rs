//! Results go to standard output, and all else to standard error.

use std::fmt;
use std::io::{ErrorKind, Write, stderr, stdout};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::Serialize;

pub(super) use crate::show::{grouped, show_duration as duration};

static LAST_NOTE: LazyLock<Mutex<Instant>> = LazyLock::new(|| Mutex::new(Instant::now()));

/// Standard output has no reader any more.
#[derive(Debug)]
pub(super) struct Closed;

impl fmt::Display for Closed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("standard output is closed")
    }
}

impl std::error::Error for Closed {}

#[derive(Clone, Copy)]
pub(super) struct Output {
    pub json: bool,
}

impl Output {
    /// Prints one result: `value` with `--json`, and otherwise `text`.
    pub fn result(self, value: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
        print(&(if self.json { serde_json::to_string(value)? } else { text() } + "\n"))
    }
}

/// Prints at once, without a line end.
pub(super) fn print(text: &str) -> Result<()> {
    let mut out = stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(Closed.into()),
        written => Ok(written?),
    }
}

/// Tells the user something. A run must not end because nobody is listening.
pub(super) fn note(text: &str) {
    let _ = writeln!(stderr(), "{text}");
    if let Ok(mut last) = LAST_NOTE.lock() {
        *last = Instant::now();
    }
}

/// How long it has been since the last note, or since this was first asked.
pub(super) fn silence() -> Duration {
    LAST_NOTE.lock().map(|last| last.elapsed()).unwrap_or_default()
}
