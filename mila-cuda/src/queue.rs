//! Work for the stream, as values: run at once, or held back for a whole pass.
//!
//! A pass whose commands equal those of a recent one, addresses and all, is replayed as a CUDA graph. The
//! comparison is what makes that safe: a cache that grew or a weight that moved simply gives other commands.

use std::ptr::null_mut;
use std::thread::{self, ThreadId};

use anyhow::Result;
use cudarc::driver::sys;

use crate::blas::Gemm;
use crate::context::{GpuContext, Turn};
use crate::kernel::KernelCall;
use crate::libraries::call;
use crate::ops::ResidualAdd;

/// The recent passes that are remembered: a few batch sizes' worth.
const REMEMBERED: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Command {
    Kernel(KernelCall),
    Gemm(Gemm),
    Copy { from: u64, to: u64, bytes: usize },
    Fill { to: u64, byte: u8, bytes: usize },
}

#[derive(Default)]
pub struct Queue {
    /// The thread whose pass is being held back. Another thread launches the held commands before its own.
    holder: Option<ThreadId>,
    held: Vec<Command>,
    /// Set if the last held command is a residual add, which a following norm can fuse into its own kernel.
    residual_add: Option<ResidualAdd>,
    /// The passes that may be replayed, the latest first.
    recent: [Pass; REMEMBERED],
    /// Why graphs are off, if the GPU has refused one.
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
        unsafe { sys::cuGraphExecDestroy(self.0) };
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
        if !self.queue.borrow().is_mine() {
            self.flush()?;
            return self.run(&command);
        }
        let mut queue = self.queue.borrow_mut();
        queue.residual_add = None;
        queue.held.push(command);
        Ok(())
    }

    /// Notes that the command just submitted is this residual add, so that a following norm can fuse it.
    pub fn offer_residual_add(&self, add: ResidualAdd) {
        let mut queue = self.queue.borrow_mut();
        queue.residual_add = queue.is_mine().then_some(add);
    }

    /// Withdraws the last command if it is an add that the caller can do itself.
    pub fn take_residual_add(&self, wanted: impl FnOnce(&mut ResidualAdd) -> bool) -> Option<ResidualAdd> {
        let mut queue = self.queue.borrow_mut();
        let add = queue.residual_add.take_if(wanted)?;
        queue.held.pop().map(|_| add)
    }

    /// Starts whatever is held back.
    pub fn flush(&self) -> Result<()> {
        let mut queue = self.queue.borrow_mut();
        queue.residual_add = None;
        for command in queue.held.drain(..) {
            self.run(&command)?;
        }
        Ok(())
    }

    /// Launches the held commands as a graph if they have been seen before, and otherwise remembers them.
    fn replay(&self) -> Result<bool> {
        let Queue { held, recent, refusal, .. } = &mut *self.queue.borrow_mut();
        if refusal.is_some() || held.len() < 2 {
            return Ok(false);
        }
        let known = recent.iter().position(|pass| pass.commands == *held);
        recent[..=known.unwrap_or(REMEMBERED - 1)].rotate_right(1);
        if known.is_none() {
            recent[0].graph = None;
            recent[0].commands.clear();
            // Every entry reserves now, so that none allocates in a later step, when the experts' counts change.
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
                crate::warn(&format!(
                    "{} can't capture a graph, so decoding is slower: {error:#}",
                    self.context.name
                ));
                *refusal = Some(format!("{error:#}"));
                return Ok(false);
            }
        };
        held.clear();
        // SAFETY: the graph does what the held commands would have.
        unsafe { call!(driver::cuGraphLaunch(graph.0, self.stream))? };
        Ok(true)
    }

    fn capture(&self, commands: &[Command]) -> Result<Graph> {
        let mut graph = null_mut();
        let mut executable = null_mut();
        // SAFETY: capturing runs nothing, and is always ended. Other threads are kept off the stream by the turn.
        unsafe {
            let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
            call!(driver::cuStreamBeginCapture_v2(self.stream, mode))?;
            let recorded = commands.iter().try_for_each(|command| self.start(command));
            call!(driver::cuStreamEndCapture(self.stream, &mut graph))?;
            let made =
                recorded.and_then(|()| call!(driver::cuGraphInstantiateWithFlags(&mut executable, graph, 0)));
            sys::cuGraphDestroy(graph);
            made.map(|()| Graph(executable))
        }
    }

    fn run(&self, command: &Command) -> Result<()> {
        match &self.profile {
            Some(profile) => profile.borrow_mut().time(self.stream, command, || self.start(command)),
            None => self.start(command),
        }
    }

    fn start(&self, command: &Command) -> Result<()> {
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
