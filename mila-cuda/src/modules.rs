//! A GPU's loaded modules: read from the disk, or else compiled, several at a time.

use std::collections::{HashMap, HashSet};
use std::io::{IsTerminal, Write};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use cudarc::driver::sys;
use parking_lot::Mutex;

use crate::compile::Unit;
use crate::context::Turn;
use crate::libraries::call;
use crate::store::Entry;

#[derive(Default)]
pub struct Modules {
    pub loaded: HashMap<Unit, sys::CUmodule>,
    /// The units that estimates have asked for since the last build.
    wanted: HashSet<Unit>,
}

/// Says on stderr how far the compiler has come. It writes whole lines, as a command may be drawing a bar there too.
struct Progress {
    total: usize,
    done: usize,
    last_line: Instant,
}

impl Progress {
    const INTERVAL: Duration = Duration::from_secs(3);

    fn say(text: &str) {
        let clear_the_line = if std::io::stderr().is_terminal() { "\r\x1b[2K" } else { "" };
        let _ = std::io::stderr().write_all(format!("{clear_the_line}{text}\n").as_bytes());
    }

    fn start(total: usize, architecture: u32) -> Self {
        Self::say(&format!("compiling CUDA kernels for sm_{architecture} into the cache: {total} files"));
        Self { total, done: 0, last_line: Instant::now() }
    }

    fn advance(&mut self) {
        self.done += 1;
        if self.done < self.total && self.last_line.elapsed() >= Self::INTERVAL {
            Self::say(&format!("compiled {} of {}", self.done, self.total));
            self.last_line = Instant::now();
        }
    }
}

/// Compiles on all cores. A unit that fails is left out, so that its error comes when the unit is needed.
fn compile_all(units: &[Unit], architecture: u32) -> Vec<(Unit, Vec<u8>)> {
    let progress = Mutex::new(Progress::start(units.len(), architecture));
    let next = AtomicUsize::new(0);
    let cubins = Mutex::new(Vec::new());
    let work = || {
        while let Some(&unit) = units.get(next.fetch_add(1, Ordering::Relaxed)) {
            let cubin = unit.compile(architecture, &[]);
            cubins.lock().extend(cubin.map(|cubin| (unit, cubin)));
            progress.lock().advance();
        }
    };
    let threads = thread::available_parallelism().map_or(1, usize::from).min(units.len());
    thread::scope(|scope| {
        for _ in 1..threads {
            // NVRTC recurses deeply. If a thread can't start, the others do its share.
            let _ = thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, work);
        }
        work();
    });
    cubins.into_inner()
}

impl Turn<'_> {
    /// Notes that a build is likely to need this unit.
    pub fn want(&self, unit: Unit) {
        let mut modules = self.modules.borrow_mut();
        if !modules.loaded.contains_key(&unit) {
            modules.wanted.insert(unit);
        }
    }

    /// Compiles and loads those of the wanted units that are not on the disk.
    pub fn compile_wanted(&self) -> Result<()> {
        let wanted = std::mem::take(&mut self.modules.borrow_mut().wanted);
        let mut missing =
            Vec::from_iter(wanted.into_iter().filter(|&unit| self.entry(unit, "").read().is_none()));
        // One file takes about a second, and needs no announcement.
        if missing.len() < 2 {
            return Ok(());
        }
        // The slowest go first, so that the others fill the end.
        missing.sort_by_key(|unit| !(unit.file.starts_with("flash") || unit.file.starts_with("few_rows")));
        for (unit, cubin) in compile_all(&missing, self.context.properties.architecture) {
            let module = self.load_module(unit, "", || Ok(cubin))?;
            self.modules.borrow_mut().loaded.insert(unit, module);
        }
        Ok(())
    }

    /// A unit's module: loaded already, or from the disk, or compiled now. It stays until the GPU is dropped.
    pub fn module(&self, unit: Unit) -> Result<sys::CUmodule> {
        if let Some(&module) = self.modules.borrow().loaded.get(&unit) {
            return Ok(module);
        }
        let module =
            self.load_module(unit, "", || unit.compile(self.context.properties.architecture, &[]))?;
        self.modules.borrow_mut().loaded.insert(unit, module);
        Ok(module)
    }

    fn entry(&self, unit: Unit, source: &str) -> Entry {
        let options = unit.options(self.context.properties.architecture);
        Entry::new(unit.file, &format!("{options:?} {}{source}", self.context.libraries.nvrtc))
    }

    /// A module from the disk, or compiled now. `source` is its text, unless that is one of mila's own.
    pub fn load_module(
        &self,
        unit: Unit,
        source: &str,
        compile: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<sys::CUmodule> {
        let entry = self.entry(unit, source);
        let cubin = match entry.read() {
            Some(cubin) => cubin,
            None => compile().inspect(|cubin| entry.write(cubin))?,
        };
        let mut module = null_mut();
        // SAFETY: the bytes are a whole cubin: NVRTC just made them, or their checksum holds.
        unsafe { call!(driver::cuModuleLoadData(&mut module, cubin.as_ptr().cast()))? };
        Ok(module)
    }
}
