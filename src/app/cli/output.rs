//! Results go to standard output, and all else to standard error.
//!
//! Files, their names and models may hold control characters, which a terminal would obey. All that the command
//! says passes through here, where they are spelled out. Only results that go to a pipe or a file stay exact.

use std::fmt;
use std::io::{ErrorKind, IsTerminal, Write, stderr, stdout};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::Serialize;

use crate::io::secrets::with_public_urls;
pub(super) use crate::io::show::{grouped, show_duration as duration};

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
        print(&(if self.json { visible_json(&serde_json::to_string(value)?) } else { text() } + "\n"))
    }
}

/// `text` with its control characters spelled out, as in `\u{1b}`. Line ends and tabs stay.
pub(super) fn visible(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for (at, character) in text.char_indices() {
        let is_layout = matches!(character, '\n' | '\t') || text[at..].starts_with("\r\n");
        if character.is_control() && !is_layout {
            shown.extend(character.escape_debug());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// The same value with no raw control character. `serde_json` leaves those from U+007F on as they are.
fn visible_json(json: &str) -> String {
    let mut shown = String::with_capacity(json.len());
    for character in json.chars() {
        if character >= '\u{7f}' && character.is_control() {
            shown += &format!("\\u{:04x}", u32::from(character));
        } else {
            shown.push(character);
        }
    }
    shown
}

/// Prints at once, without a line end.
pub(super) fn print(text: &str) -> Result<()> {
    /// Whether the last text ended with a carriage return, which waits to see if a line feed follows.
    static HOLDS_RETURN: AtomicBool = AtomicBool::new(false);
    if !stdout().is_terminal() {
        return write(text);
    }
    let text = if HOLDS_RETURN.load(Relaxed) { format!("\r{text}") } else { text.into() };
    HOLDS_RETURN.store(text.ends_with('\r'), Relaxed);
    write(&visible(text.strip_suffix('\r').unwrap_or(&text)))
}

/// Like [`print`], and on a terminal in green.
pub(super) fn print_green(text: &str) -> Result<()> {
    if stdout().is_terminal() { write(&format!("\x1b[32m{}\x1b[0m", visible(text))) } else { write(text) }
}

fn write(text: &str) -> Result<()> {
    let mut out = stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(Closed.into()),
        written => Ok(written?),
    }
}

/// `text` with no control character, and no secret in a URL.
pub fn safe(text: &str) -> String {
    visible(&with_public_urls(text))
}

/// Tells the user something. A run must not end because nobody is listening.
///
/// Notes end up in logs, and through `mpirun` or `tee` on terminals, so they are made safe wherever they go.
pub(super) fn note(text: &str) {
    let _ = writeln!(stderr(), "{}", safe(text));
    if let Ok(mut last) = LAST_NOTE.lock() {
        *last = Instant::now();
    }
}

/// The time since the last note or, if there has been none, since the first call.
pub(super) fn silence() -> Duration {
    LAST_NOTE.lock().map(|last| last.elapsed()).unwrap_or_default()
}
