//! The time of each kernel, printed when the GPU is closed, if `MILA_CUDA_PROFILE` is set.

use std::collections::HashMap;
use std::io::Write;
use std::ptr::null_mut;

use anyhow::Result;
use cudarc::driver::sys;

use crate::libraries::{Version, call};
use crate::queue::Command;

/// The calls and the milliseconds of each kernel, and of each shape of GEMM.
#[derive(Default)]
pub struct Profile(HashMap<String, (usize, f64)>);

impl Profile {
    pub fn if_asked_for(driver: Version) -> Option<Self> {
        let asked =
            std::env::var_os("MILA_CUDA_PROFILE").is_some_and(|value| !value.is_empty() && value != "0");
        let possible = driver >= Version(12, 8);
        if asked && !possible {
            crate::warn(&format!(
                "MILA_CUDA_PROFILE needs a driver for CUDA 12.8, and this one is for {driver}"
            ));
        }
        (asked && possible).then(Self::default)
    }

    /// Starts a command between two events, and waits for it.
    pub fn time(
        &mut self,
        stream: sys::CUstream,
        command: &Command,
        start: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut events = [null_mut(); 2];
        let mut milliseconds = 0.0;
        // SAFETY: the events are made, used and destroyed here, within the caller's turn.
        unsafe {
            for event in &mut events {
                call!(driver::cuEventCreate(event, 0))?;
            }
            call!(driver::cuEventRecord(events[0], stream))?;
            start()?;
            call!(driver::cuEventRecord(events[1], stream))?;
            call!(driver::cuEventSynchronize(events[1]))?;
            call!(driver::cuEventElapsedTime_v2(&mut milliseconds, events[0], events[1]))?;
            for event in events {
                call!(driver::cuEventDestroy_v2(event))?;
            }
        }
        let name = match command {
            Command::Kernel(call) => call.name.into(),
            Command::Gemm(gemm) => gemm.to_string(),
            Command::Copy { .. } => "copy".into(),
            Command::Fill { .. } => "fill".into(),
        };
        let (calls, total) = self.0.entry(name).or_default();
        *calls += 1;
        *total += f64::from(milliseconds);
        Ok(())
    }

    pub fn print(&self) {
        let mut rows: Vec<_> = self.0.iter().collect();
        rows.sort_by(|a, b| b.1.1.total_cmp(&a.1.1));
        let all = rows.iter().map(|row| row.1.1).sum::<f64>();
        let mut out = std::io::stderr().lock();
        let _ = writeln!(
            out,
            "{:44} {:>8} {:>11} {:>9} {:>6}",
            "kernel", "calls", "total, ms", "each, us", "share"
        );
        for (name, &(calls, total)) in rows {
            let each = 1000.0 * total / calls as f64;
            let share = 100.0 * total / all;
            let _ = writeln!(out, "{name:44} {calls:8} {total:11.2} {each:9.1} {share:5.1}%");
        }
    }
}
