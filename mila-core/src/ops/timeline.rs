//! Where the time of a pass goes.
//!
//! Operations are fetched through [`Op`](super::Op) just before they run, so the time from one fetch to the next
//! is the first one's, with the small copies and sums that follow it.

use std::cell::RefCell;
use std::time::Instant;

use anyhow::Result;

use super::OperationKind;
use crate::Device;

/// The seconds that one kind of operation took: `[forward, backward]`.
pub type Spent = (OperationKind, [f64; 2]);

struct Timeline {
    device: Device,
    spent: Vec<Spent>,
    current: Option<(OperationKind, Instant)>,
    backward: bool,
}

thread_local!(static TIMELINE: RefCell<Option<Timeline>> = const { RefCell::new(None) });

impl Timeline {
    fn close(&mut self) {
        // A failure shows in the operation that comes next.
        let _ = self.device.synchronize();
        let Some((kind, since)) = self.current.take() else { return };
        let index = self.spent.iter().position(|spent| spent.0 == kind).unwrap_or(self.spent.len());
        self.spent.resize(self.spent.len().max(index + 1), (kind, [0.0; 2]));
        self.spent[index].1[usize::from(self.backward)] += since.elapsed().as_secs_f64();
    }
}

/// Starts the clock of `kind`, if this thread is being timed. With no direction, the last one holds.
pub fn mark(kind: OperationKind, backward: Option<bool>) {
    TIMELINE.with_borrow_mut(|timeline| {
        if let Some(timeline) = timeline {
            timeline.close();
            timeline.current = Some((kind, Instant::now()));
            timeline.backward = backward.unwrap_or(timeline.backward);
        }
    });
}

/// Runs `work` on this thread, waiting for `device` after every operation.
pub fn time_operations(device: &Device, work: impl FnOnce() -> Result<()>) -> Result<Vec<Spent>> {
    TIMELINE.set(Some(Timeline {
        device: device.clone(),
        spent: Vec::new(),
        current: None,
        backward: false,
    }));
    let outcome = work();
    let mut spent = Vec::new();
    if let Some(mut timeline) = TIMELINE.take() {
        timeline.close();
        spent = timeline.spent;
    }
    outcome?;
    Ok(spent)
}
