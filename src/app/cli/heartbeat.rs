//! Saying what is going on whenever a command has been silent for a few seconds.

use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::output::{note, silence};

const LONGEST_SILENCE: Duration = Duration::from_secs(4);

/// A thread that prints the current activity after each long silence. It stops when this is dropped.
pub(super) struct Heartbeat(Option<(Sender<Option<String>>, JoinHandle<()>)>);

impl Heartbeat {
    pub fn new(activity: &str) -> Self {
        let (sender, changes) = channel();
        let mut activity = Some(activity.to_owned());
        let beat = move || {
            loop {
                match changes.recv_timeout(LONGEST_SILENCE / 16) {
                    Ok(change) => activity = change,
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return,
                }
                if let Some(activity) = &activity
                    && silence() >= LONGEST_SILENCE
                {
                    note(activity);
                }
            }
        };
        let thread = thread::Builder::new().name("mila-heartbeat".into()).spawn(beat);
        Self(thread.ok().map(|thread| (sender, thread)))
    }

    /// Changes what is printed. `None` prints nothing, as while a progress bar is showing.
    pub fn set(&self, activity: Option<String>) {
        if let Some((sender, _)) = &self.0 {
            let _ = sender.send(activity);
        }
    }
}

impl Drop for Heartbeat {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}
