//! A work-stealing thread pool, whose dispatch costs about a microsecond and allocates nothing.
//!
//! A job is a count of tasks. Each thread starts on its own share, so that successive jobs find their rows
//! in the same cache, and then steals from the others. The caller works too, and waits only for threads
//! that joined in: one that the system has not scheduled holds nobody up.

use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable};
use mila_core::memory::Need;
use parking_lot::Mutex;

use crate::read_ahead::{Cursor, ReadAhead, Streams};

/// Checks before a waiting thread starts to yield, and yields before it sleeps.
const SPINS: usize = 4000;
const YIELDS: usize = 400;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

/// The memory of the thread that runs a task, with unspecified contents.
pub struct Scratch<'a> {
    /// What `take` has not handed out yet.
    free: &'a mut [CacheLine],
    /// The key that was last given to `still_holds` in this job.
    key: &'a mut Option<usize>,
}

impl<'a> Scratch<'a> {
    /// The bytes to [`reserve`](Pool::reserve) for pieces of `T` with these lengths.
    pub fn bytes<T>(lengths: &[usize]) -> usize {
        lengths.iter().map(|len| (len * size_of::<T>()).next_multiple_of(size_of::<CacheLine>())).sum()
    }

    /// Whether this thread's last task was of the same job and gave the same `key`, so that what it left is there.
    pub fn still_holds(&mut self, key: usize) -> bool {
        self.key.replace(key) == Some(key)
    }

    /// Cuts off an aligned piece.
    pub fn take<T: Pod>(&mut self, len: usize) -> &'a mut [T] {
        let (piece, rest) =
            std::mem::take(&mut self.free).split_at_mut(Self::bytes::<T>(&[len]) / size_of::<CacheLine>());
        self.free = rest;
        &mut bytemuck::cast_slice_mut(piece)[..len]
    }
}

type Task<'a> = dyn Fn(usize, Scratch<'_>) + Sync + 'a;

/// What one thread owns, on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct ThreadState {
    /// How many tasks of this thread's share have been claimed.
    claimed: AtomicUsize,
    asleep: AtomicBool,
    scratch: Mutex<Vec<CacheLine>>,
    cursor: Cursor,
}

struct Shared {
    /// Odd while a job is open.
    epoch: AtomicUsize,
    /// The workers that may be looking at the job.
    joined: AtomicUsize,
    /// The open job's number of tasks, and its closure.
    job: UnsafeCell<(usize, *const Task<'static>)>,
    panicked: AtomicBool,
    stop: AtomicBool,
    spins: usize,
    states: Vec<ThreadState>,
    read_ahead: ReadAhead,
}

// SAFETY: `job` is written only while no job is open and no worker is in one, and its task is `Sync`.
unsafe impl Sync for Shared {}
// SAFETY: as above.
unsafe impl Send for Shared {}

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// Held during a job, so that only one runs at a time.
    job_lock: Mutex<()>,
}

/// Fails unless each of `threads` can have `bytes` of scratch, where it has `held` already.
pub fn expect_room_for_scratch(threads: usize, bytes: usize, held: usize) -> Result<()> {
    Need::new(bytes.saturating_mul(threads)).holding(held * threads).expect_on_host(
        format_args!("the scratch of {threads} threads"),
        "lower `--threads`, or take a smaller model",
    )
}

impl Pool {
    /// The caller is one of the `threads`.
    pub fn new(threads: usize) -> Result<Self> {
        let idle: &Task = &|_, _| {};
        let oversubscribed = thread::available_parallelism().is_ok_and(|cores| threads > cores.get());
        let shared = Arc::new(Shared {
            epoch: AtomicUsize::new(0),
            joined: AtomicUsize::new(0),
            job: UnsafeCell::new((0, idle)),
            panicked: AtomicBool::new(false),
            stop: AtomicBool::new(false),
            // A spinning thread would only keep a working one off its core.
            spins: if oversubscribed { 0 } else { SPINS },
            states: (0..threads).map(|_| ThreadState::default()).collect(),
            read_ahead: ReadAhead::new(),
        });
        let mut pool = Self { shared, workers: Vec::new(), job_lock: Mutex::new(()) };
        for index in 1..threads {
            let shared = pool.shared.clone();
            let worker =
                thread::Builder::new().name(format!("mila-{index}")).spawn(move || shared.worker_loop(index));
            pool.workers
                .push(worker.with_context(|| format!("can't start {threads} threads; ask for fewer"))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.shared.states.len()
    }

    /// Gives every thread at least `bytes` of scratch.
    pub fn reserve(&self, bytes: usize) -> Result<()> {
        let lines = bytes.div_ceil(size_of::<CacheLine>());
        let states = &self.shared.states;
        // The last thread's scratch is the last to grow.
        let held = states[states.len() - 1].scratch.lock().len();
        if lines <= held {
            return Ok(());
        }
        expect_room_for_scratch(states.len(), bytes, held * size_of::<CacheLine>())?;
        for state in states {
            let mut scratch = state.scratch.lock();
            let missing = lines.saturating_sub(scratch.len());
            scratch.try_reserve_exact(missing).context("out of memory: can't get a thread's scratch")?;
            scratch.extend(std::iter::repeat_n(CacheLine::zeroed(), missing));
        }
        Ok(())
    }

    /// Notes that the next job reads these `weights`, so that waiting threads can prefetch those that follow.
    pub fn announce(&self, weights: Streams) {
        self.shared.read_ahead.announce(weights);
    }

    /// Calls `task` once with each index below `tasks`. A task must not start a job.
    pub fn run(&self, tasks: usize, task: &Task<'_>) {
        let _guard = self.job_lock.lock();
        let shared = &*self.shared;
        if tasks <= 1 || self.workers.is_empty() {
            let mut scratch = shared.states[0].scratch.lock();
            let mut key = None;
            for index in 0..tasks {
                task(index, Scratch { free: &mut scratch, key: &mut key });
            }
            return;
        }
        // SAFETY: no job is open, so nobody reads `job`. The lifetime is erased, but this call returns
        // only after every worker has left the job.
        unsafe { *shared.job.get() = (tasks, std::mem::transmute::<&Task<'_>, &Task<'static>>(task)) };
        for state in &shared.states {
            state.claimed.store(0, Relaxed);
        }
        shared.epoch.fetch_add(1, SeqCst);
        for (worker, state) in self.workers.iter().zip(&shared.states[1..]).take(tasks - 1) {
            if state.asleep.load(SeqCst) {
                worker.thread().unpark();
            }
        }
        shared.work(0, tasks, task);
        shared.epoch.fetch_add(1, SeqCst);
        while !shared.wait_briefly(0, || shared.joined.load(SeqCst) == 0) {}
        assert!(!shared.panicked.swap(false, Relaxed), "a task of the CPU back end panicked");
    }
}

impl Shared {
    /// Runs thread `own`'s share of the tasks, and then steals from the other shares.
    fn work(&self, own: usize, tasks: usize, task: &Task<'_>) {
        let mut scratch = self.states[own].scratch.lock();
        let mut key = None;
        let threads = self.states.len();
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            for owner in (own..threads).chain(0..own) {
                let start = (owner * tasks).div_ceil(threads);
                let end = ((owner + 1) * tasks).div_ceil(threads);
                let claimed = &self.states[owner].claimed;
                while start + claimed.load(Relaxed) < end {
                    let index = start + claimed.fetch_add(1, Relaxed);
                    if index < end {
                        task(index, Scratch { free: &mut scratch, key: &mut key });
                    }
                }
            }
        }));
        if outcome.is_err() {
            self.panicked.store(true, Relaxed);
        }
    }

    /// Spins, then yields, and says whether `done` came true meanwhile.
    fn wait_briefly(&self, own: usize, done: impl Fn() -> bool) -> bool {
        (0..self.spins + YIELDS).any(|round| {
            if done() {
                return true;
            }
            if round >= self.spins {
                thread::yield_now();
            } else if !self.read_ahead.advance(&self.states[own].cursor, own, self.states.len()) {
                std::hint::spin_loop();
            }
            false
        })
    }

    /// A worker's main loop.
    fn worker_loop(&self, own: usize) {
        let mut seen = 0;
        while !self.stop.load(SeqCst) {
            let changed = || self.epoch.load(SeqCst) != seen || self.stop.load(SeqCst);
            if !self.wait_briefly(own, changed) {
                self.states[own].asleep.store(true, SeqCst);
                if !changed() {
                    thread::park();
                }
                self.states[own].asleep.store(false, SeqCst);
            }
            let before = std::mem::replace(&mut seen, self.epoch.load(SeqCst));
            if seen % 2 == 0 || seen == before {
                continue;
            }
            self.joined.fetch_add(1, SeqCst);
            if self.epoch.load(SeqCst) == seen {
                // SAFETY: the job was still open after this worker joined, so its caller is waiting.
                unsafe {
                    let (tasks, task) = *self.job.get();
                    self.work(own, tasks, &*task);
                }
            }
            self.joined.fetch_sub(1, SeqCst);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stop.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // Workers catch their tasks' panics, so there is nothing to report.
            let _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_exactly_once() {
        for threads in [1, 2, 3, 16] {
            let pool = Pool::new(threads).unwrap();
            for tasks in (0..300).map(|round| round % 41) {
                let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                pool.run(tasks, &|index, _| _ = runs[index].fetch_add(1, Relaxed));
                assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1), "{threads} threads, {tasks} tasks");
            }
        }
    }

    #[test]
    fn sleeping_workers_wake_and_run_at_once() {
        let pool = Pool::new(3).unwrap();
        while !pool.shared.states[1..].iter().all(|state| state.asleep.load(SeqCst)) {
            thread::yield_now();
        }
        let barrier = std::sync::Barrier::new(3);
        let passed = AtomicUsize::new(0);
        pool.run(3, &|_, _| {
            barrier.wait();
            passed.fetch_add(1, Relaxed);
        });
        assert_eq!(passed.load(Relaxed), 3);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_goes_on() {
        let pool = Pool::new(2).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(8, &|index, _| assert_ne!(index, 7)))).is_err());
        let sum = AtomicUsize::new(0);
        pool.run(8, &|index, _| _ = sum.fetch_add(index, Relaxed));
        assert_eq!(sum.load(Relaxed), 28);
    }
}
