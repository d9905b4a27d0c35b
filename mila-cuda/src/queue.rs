//! Work for the stream, as values: run at once, or held back for a whole pass.
//!
//! A pass whose commands equal those of a recent one, addresses and all, is replayed as a CUDA graph. The
//! comparison is what makes that safe: a cache that grew or a weight that moved simply gives other commands.

use std::ops::Range;
use std::ptr::null_mut;
use std::thread::{self, ThreadId};

use anyhow::Result;
use cudarc::driver::sys;
use parking_lot::Mutex;

use crate::blas::Gemm;
use crate::context::{GpuContext, Turn};
use crate::kernel::KernelCall;
use crate::libraries::call;
use crate::ops::Fusable;

/// The recent passes that are remembered: a few batch sizes' worth, of a model and its sampler.
const REMEMBERED: usize = 8;
/// The failed captures in a row after which graphs stay off. One may be another library's doing.
const MOST_FAILURES: usize = 3;

/// Held during a capture, and during what would spoil one in any thread by waiting for the whole GPU: destroying a
/// cuBLAS handle, or unloading a module.
pub static CAPTURING: Mutex<()> = Mutex::new(());

#[derive(Clone, Copy, PartialEq)]
pub enum Command {
    Kernel(KernelCall),
    Gemm(Gemm),
    Copy { from: u64, to: u64, bytes: usize },
    Fill { to: u64, byte: u8, bytes: usize },
}

impl Command {
    /// Whether its node in a graph is tied to the allocation at these addresses. To a kernel they are only numbers, but
    /// cuBLAS may copy or fill its result.
    fn is_bound_to(&self, memory: &Range<u64>) -> bool {
        match self {
            Self::Kernel(_) => false,
            Self::Gemm(gemm) => memory.contains(&gemm.result().0),
            Self::Copy { from, to, .. } => memory.contains(from) || memory.contains(to),
            Self::Fill { to, .. } => memory.contains(to),
        }
    }
}

#[derive(Default)]
pub struct Queue {
    /// The thread whose pass is being held back. Another thread launches the held commands before its own.
    holder: Option<ThreadId>,
    held: Vec<Command>,
    /// What the last held command does, if the next operation might do that in its own kernel.
    fusable: Option<Fusable>,
    /// The passes that may be replayed, the latest first.
    recent: [Pass; REMEMBERED],
    /// How many captures have failed since the last good one, and why the last did.
    failures: usize,
    pub refusal: Option<String>,
}

#[derive(Default)]
struct Pass {
    commands: Vec<Command>,
    graph: Option<Graph>,
}

struct Graph(sys::CUgraphExec);

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: a queue is only changed within a turn. The driver lets a launch that is under way finish.
        let _ = unsafe { call!(driver::cuGraphExecDestroy(self.0)) };
    }
}

impl Queue {
    fn is_mine(&self) -> bool {
        self.holder.is_some_and(|holder| holder == thread::current().id())
    }
}

/// A guard that launches the held commands and stops holding back, even if the pass fails or panics.
struct Holding<'a>(&'a GpuContext);

impl Drop for Holding<'_> {
    fn drop(&mut self) {
        if let Ok(turn) = self.0.turn() {
            turn.queue.borrow_mut().holder = None;
            let _ = turn.flush();
        }
    }
}

impl GpuContext {
    /// Holds back the work of `pass`, and then launches it: as a CUDA graph, if `graphs` and the work is a repeat.
    ///
    /// The GPU is not locked meanwhile: the pass locks parameters, and a thread that has one locked may need the GPU.
    pub fn as_one_pass(&self, graphs: bool, pass: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let is_outermost = {
            let turn = self.turn()?;
            let mut queue = turn.queue.borrow_mut();
            let is_free = queue.holder.is_none();
            if is_free {
                queue.holder = Some(thread::current().id());
            }
            is_free
        };
        if !is_outermost {
            return pass();
        }
        let _holding = Holding(self);
        pass()?;
        let turn = self.turn()?;
        // The default streams, whose handles are 0 to 2, can't be captured; a profile times each kernel alone.
        if graphs && turn.stream as usize > 2 && turn.profile.is_none() && turn.replay()? {
            return Ok(());
        }
        turn.flush()
    }
}

impl Turn<'_> {
    pub fn submit(&self, command: Command) -> Result<()> {
        if self.is_listing.get() {
            return Ok(());
        }
        if !self.queue.borrow().is_mine() {
            self.flush()?;
            return self.run(&command);
        }
        let mut queue = self.queue.borrow_mut();
        queue.fusable = None;
        queue.held.push(command);
        Ok(())
    }

    /// Calls `launch`, which submits one kernel, and offers that kernel's work to the next operation.
    pub fn offer(&self, work: Fusable, launch: impl FnOnce() -> Result<()>) -> Result<()> {
        let before = self.queue.borrow().held.len();
        launch()?;
        let mut queue = self.queue.borrow_mut();
        if queue.is_mine() && queue.held.len() == before + 1 {
            queue.fusable = Some(work);
        }
        Ok(())
    }

    /// Withdraws the last command if `take` accepts its work, which the caller must then do.
    pub fn take_offer<T>(&self, take: impl FnOnce(Fusable) -> Option<T>) -> Option<T> {
        let mut queue = self.queue.borrow_mut();
        let taken = queue.fusable.filter(|_| queue.is_mine()).and_then(take)?;
        queue.fusable = None;
        queue.held.pop().map(|_| taken)
    }

    /// Destroys the graphs that are bound to memory which is about to be freed. They must not be replayed on a new
    /// allocation that has the same addresses.
    pub fn forget_graphs(&self, freed: Range<u64>) {
        for pass in &mut self.queue.borrow_mut().recent {
            if pass.graph.is_some() && pass.commands.iter().any(|command| command.is_bound_to(&freed)) {
                pass.graph = None;
            }
        }
    }

    /// Starts whatever is held back.
    pub fn flush(&self) -> Result<()> {
        let mut queue = self.queue.borrow_mut();
        queue.fusable = None;
        for command in queue.held.drain(..) {
            self.run(&command)?;
        }
        Ok(())
    }

    /// Launches the held commands as a graph if they have been seen before, and otherwise remembers them.
    fn replay(&self) -> Result<bool> {
        let Queue { held, recent, failures, refusal, fusable, .. } = &mut *self.queue.borrow_mut();
        *fusable = None;
        if *failures >= MOST_FAILURES || held.len() < 2 {
            return Ok(false);
        }
        let known = recent.iter().position(|pass| pass.commands == *held);
        recent[..=known.unwrap_or(REMEMBERED - 1)].rotate_right(1);
        if known.is_none() {
            recent[0].graph = None;
            recent[0].commands.clear();
            // Every entry reserves now, so that none allocates in a later step.
            for pass in recent.iter_mut() {
                pass.commands.reserve(held.capacity().saturating_sub(pass.commands.len()));
            }
            recent[0].commands.extend_from_slice(held);
            return Ok(false);
        }
        let captured = match recent[0].graph.take() {
            Some(graph) => Ok(graph),
            None => self.capture(held),
        };
        let graph = match captured {
            Ok(graph) => recent[0].graph.insert(graph),
            Err(error) => {
                *failures += 1;
                *refusal = Some(format!("{error:#}"));
                if *failures == MOST_FAILURES {
                    let name = &self.context.name;
                    crate::warn(&format!("{name} can't capture a graph, so decoding is slower: {error:#}"));
                }
                return Ok(false);
            }
        };
        *failures = 0;
        *refusal = None;
        held.clear();
        // SAFETY: the graph does what the held commands would have.
        unsafe { call!(driver::cuGraphLaunch(graph.0, self.stream))? };
        Ok(true)
    }

    fn capture(&self, commands: &[Command]) -> Result<Graph> {
        let mut graph = null_mut();
        let mut executable = null_mut();
        let _capturing = CAPTURING.lock();
        // SAFETY: capturing runs nothing, and is always ended. Other threads are kept off the stream by the turn.
        unsafe {
            let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
            call!(driver::cuStreamBeginCapture_v2(self.stream, mode))?;
            let recorded = commands.iter().try_for_each(|command| self.start(command));
            call!(driver::cuStreamEndCapture(self.stream, &mut graph))?;
            let made =
                recorded.and_then(|()| call!(driver::cuGraphInstantiateWithFlags(&mut executable, graph, 0)));
            let _ = call!(driver::cuGraphDestroy(graph));
            made.map(|()| Graph(executable))
        }
    }

    fn run(&self, command: &Command) -> Result<()> {
        match &self.profile {
            Some(profile) => profile.borrow_mut().time(self, command),
            None => self.start(command),
        }
    }

    pub fn start(&self, command: &Command) -> Result<()> {
        // SAFETY: operations check their tensors' sizes before they submit, and memory is freed only after a wait.
        unsafe {
            match *command {
                Command::Kernel(ref call) => call.launch(self.stream),
                Command::Gemm(ref gemm) => gemm.launch(self.blas),
                Command::Copy { from, to, bytes } => {
                    call!(driver::cuMemcpyDtoDAsync_v2(to, from, bytes, self.stream))
                }
                Command::Fill { to, byte, bytes } => {
                    call!(driver::cuMemsetD8Async(to, byte, bytes, self.stream))
                }
            }
        }
    }
}
