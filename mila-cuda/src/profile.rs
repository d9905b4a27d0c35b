//! The time of each kernel, printed when the GPU is closed, if `MILA_CUDA_PROFILE` is set.
//!
//! Events around a launch on an idle GPU would mostly time the host. So a kernel that only waits goes first, and the
//! host queues the events and the launch meanwhile. What the events still add is measured on an empty kernel, and is
//! taken off.

use std::collections::HashMap;
use std::io::Write;
use std::ptr::null_mut;

use anyhow::{Result, ensure};
use cudarc::driver::sys;
use mila_core::DType;

use crate::compile::{Unit, Variant};
use crate::context::Turn;
use crate::kernel::{Grid, Kernel};
use crate::libraries::binding::exported;
use crate::libraries::{call, driver};
use crate::queue::Command;

/// About 150 microseconds, in which the host can queue a GEMM.
const DELAY_CYCLES: i64 = 300_000;

#[derive(Default)]
pub struct Profile {
    /// The microseconds of each call, for each kernel and grid, and for each shape of GEMM.
    times: HashMap<String, Vec<f64>>,
    /// The kernel that waits, and the microseconds that events show around an empty kernel.
    calibration: Option<(Kernel<(i64,)>, f64)>,
}

fn median(times: &[f64]) -> f64 {
    let mut sorted = times.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() / 2]
}

/// The microseconds between two events around a command, which is queued behind `delay`.
fn measure(turn: &Turn<'_>, delay: Kernel<(i64,)>, command: &Command) -> Result<f64> {
    let mut events = [null_mut(); 2];
    let mut milliseconds = 0.0;
    // SAFETY: the events are made, used and destroyed here, within the caller's turn.
    unsafe {
        for event in &mut events {
            call!(driver::cuEventCreate(event, 0))?;
        }
        turn.start(&delay.command(Grid::blocks(1, 1), (DELAY_CYCLES,)))?;
        call!(driver::cuEventRecord(events[0], turn.stream))?;
        turn.start(command)?;
        call!(driver::cuEventRecord(events[1], turn.stream))?;
        call!(driver::cuEventSynchronize(events[1]))?;
        // cudarc binds the name from CUDA 12.8. The earlier one has the same signature, and every driver has it.
        let binding: unsafe fn(_, _, _) -> _ = sys::cuEventElapsedTime_v2;
        let elapsed = exported(binding, driver().address("cuEventElapsedTime")?);
        let status = elapsed(&raw mut milliseconds, events[0], events[1]);
        ensure!(status == sys::CUresult::CUDA_SUCCESS, "cuEventElapsedTime failed with {status:?}");
        for event in events {
            call!(driver::cuEventDestroy_v2(event))?;
        }
    }
    Ok(1000.0 * f64::from(milliseconds))
}

fn calibrate(turn: &Turn<'_>) -> Result<(Kernel<(i64,)>, f64)> {
    let unit = Unit { file: "profile.cu", dtype: DType::F32, variant: Variant::Plain };
    let delay = Kernel::load(Some(turn), unit, "delay")?;
    let empty = delay.command(Grid::blocks(1, 1), (0,));
    let times = (0..21).map(|_| measure(turn, delay, &empty)).collect::<Result<Vec<_>>>()?;
    Ok((delay, median(&times)))
}

impl Profile {
    pub fn if_asked_for() -> Option<Self> {
        let value = std::env::var_os("MILA_CUDA_PROFILE")?;
        (!value.is_empty() && value != "0").then(Self::default)
    }

    /// Runs a command, waits for it, and records its time.
    pub fn time(&mut self, turn: &Turn<'_>, command: &Command) -> Result<()> {
        let (delay, overhead) = match self.calibration {
            Some(known) => known,
            None => *self.calibration.insert(calibrate(turn)?),
        };
        let name = match command {
            Command::Kernel(call) => {
                format!("{}, {} blocks", call.name, call.grid.blocks.iter().product::<usize>())
            }
            Command::Gemm(gemm) => gemm.to_string(),
            Command::Copy { bytes, .. } => format!("copy, {bytes} bytes"),
            Command::Fill { bytes, .. } => format!("fill, {bytes} bytes"),
        };
        self.times.entry(name).or_default().push((measure(turn, delay, command)? - overhead).max(0.0));
        Ok(())
    }

    /// A total is the calls times their median, since a first call may also load code.
    pub fn print(&self) {
        let mut rows =
            Vec::from_iter(self.times.iter().map(|(name, times)| (name, times.len(), median(times))));
        let total = |&(_, calls, each): &(_, usize, f64)| calls as f64 * each / 1000.0;
        rows.sort_by(|a, b| total(b).total_cmp(&total(a)));
        let all = rows.iter().map(total).sum::<f64>();
        let mut out = std::io::stderr().lock();
        let _ = writeln!(
            out,
            "{:48} {:>8} {:>11} {:>9} {:>6}",
            "kernel", "calls", "total, ms", "each, us", "share"
        );
        for row in &rows {
            let (name, calls, each) = row;
            let total = total(row);
            let _ = writeln!(out, "{name:48} {calls:8} {total:11.2} {each:9.1} {:5.1}%", 100.0 * total / all);
        }
    }
}
