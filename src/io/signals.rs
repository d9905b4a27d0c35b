//! Turns SIGINT, SIGTERM and SIGUSR1 into a request for a graceful stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use anyhow::Result;
use signal_hook::consts::{SIGINT, SIGTERM};

/// The signals that ask for a stop. SIGUSR1 is a job scheduler's warning, and `mpirun` forwards it without killing
/// the job.
#[cfg(unix)]
const STOPPING: &[i32] = &[SIGINT, SIGTERM, signal_hook::consts::SIGUSR1];
#[cfg(not(unix))]
const STOPPING: &[i32] = &[SIGINT, SIGTERM];

/// Whether the signals have become a request to stop.
static IS_CAUGHT: AtomicBool = AtomicBool::new(false);

/// Which signal has asked the process to stop, if any.
#[derive(Default)]
pub(crate) struct Signals {
    received: Arc<AtomicUsize>,
}

impl Signals {
    /// From now on the signals set `stop`, and no longer end the process. The first prints `announce`.
    pub fn catch(&self, stop: &Arc<AtomicBool>, announce: Option<&'static str>) -> Result<()> {
        for &signal in STOPPING {
            signal_hook::flag::register_usize(signal, self.received.clone(), signal as usize)?;
            signal_hook::flag::register(signal, stop.clone())?;
        }
        if !IS_CAUGHT.swap(true, SeqCst) {
            spawn_watcher(announce)?;
        }
        Ok(())
    }

    pub fn received(&self) -> Option<u8> {
        Some(self.received.load(SeqCst) as u8).filter(|&signal| signal != 0)
    }
}

/// Starts a thread that prints `announce` at the first signal, and ends the process at a later Ctrl-C.
#[cfg(unix)]
fn spawn_watcher(announce: Option<&'static str>) -> Result<()> {
    let mut signals = signal_hook::iterator::Signals::new(STOPPING)?;
    std::thread::Builder::new().name("mila-signals".into()).spawn(move || {
        let mut signals = signals.forever();
        let first = signals.next().map(|_| std::time::Instant::now());
        if let Some(what) = announce {
            use std::io::Write;
            let _ = writeln!(std::io::stderr(), "{what}; another Ctrl-C ends at once");
        }
        // Tools such as `timeout` send one signal twice: to the process and to its group.
        if signals.any(|signal| signal == SIGINT && first.is_some_and(|first| first.elapsed().as_secs() >= 1))
        {
            end_by(SIGINT);
        }
    })?;
    Ok(())
}

#[cfg(not(unix))]
fn spawn_watcher(_: Option<&'static str>) -> Result<()> {
    Ok(())
}

/// Deletes what the process has half written, and ends it as `signal` would have.
#[cfg(unix)]
fn end_by(signal: i32) {
    crate::io::files::abandon_drafts(|| drop(signal_hook::low_level::emulate_default_handler(signal)));
}

/// Makes Ctrl-C and SIGTERM delete unfinished files before they end the process, until [`Signals::catch`] takes them
/// over.
#[cfg(feature = "cli")]
pub(crate) fn leave_no_drafts() -> Result<()> {
    #[cfg(unix)]
    {
        let mut signals = signal_hook::iterator::Signals::new([SIGINT, SIGTERM])?;
        let watch = move || {
            for signal in signals.forever() {
                if !IS_CAUGHT.load(SeqCst) {
                    end_by(signal);
                }
            }
        };
        std::thread::Builder::new().name("mila-drafts".into()).spawn(watch)?;
    }
    Ok(())
}
