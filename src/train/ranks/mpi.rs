//! Ranks that MPI connects, and the heartbeat by which they notice that one is lost.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::mem::ManuallyDrop;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mpi::Threading;
use mpi::collective::{CommunicatorCollectives, SystemOperation};
use mpi::environment::Universe;
use mpi::topology::{Communicator, SimpleCommunicator};

use super::launcher::Launcher;
use super::{Collective, Machine, Ranks};

const TIMEOUT: &str = "MILA_RANK_TIMEOUT";
const DEFAULT_TIMEOUT_S: u32 = 60;
/// The pause between heartbeats, and the pause between polls of one that is under way.
const ROLL_CALL: Duration = Duration::from_millis(500);
const LOOK: Duration = Duration::from_millis(20);

/// MPI's errors end the job by themselves, so no call here returns one.
struct Mpi {
    rank: usize,
    count: usize,
    /// Until this rank has left.
    member: Mutex<Option<Member>>,
}

struct Member {
    /// Its drop waits for every rank, which after an error could be for ever.
    universe: ManuallyDrop<Universe>,
    leaving: Sender<()>,
    watch: JoinHandle<()>,
}

pub(super) fn join(launcher: Launcher) -> Result<Ranks> {
    let timeout_s = match std::env::var(TIMEOUT) {
        Ok(text) => (text.parse().ok().filter(|&seconds| seconds >= 2)).with_context(|| {
            format!("{TIMEOUT} must be a whole number of seconds, 2 or more; got `{text}`")
        })?,
        Err(_) => DEFAULT_TIMEOUT_S,
    };
    let (universe, threading) = mpi::initialize_with_threading(Threading::Multiple)
        .context("MPI has been started already; join the ranks only once")?;
    let world = universe.world();
    let universe = ManuallyDrop::new(universe);
    ensure!(
        threading == Threading::Multiple,
        "this MPI library lacks MPI_THREAD_MULTIPLE; use one that has it"
    );
    let rank = world.rank() as usize;
    let count = world.size() as usize;
    ensure!(
        count == launcher.count,
        "this process is one of {launcher}, but MPI connects {count}; use the `mpirun` of the library that mila \
         was built with, or `srun --mpi=pmix`"
    );

    let (leaving, left) = mpsc::channel();
    let (started, has_started) = mpsc::channel();
    let watch = thread::Builder::new().name("mila-watch".into()).spawn(move || {
        let ranks = SimpleCommunicator::world().duplicate();
        let _ = started.send(());
        keep_watch(&ranks, &left, timeout_s);
    })?;
    // Calls on the world must come in the same order on every rank.
    has_started.recv()?;
    let member = Mutex::new(Some(Member { universe, leaving, watch }));
    Ok(Ranks { machine: survey(&world), ..Ranks::new(Mpi { rank, count, member }) })
}

fn survey(world: &SimpleCommunicator) -> Machine {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mut hasher = DefaultHasher::new();
    status.lines().find(|line| line.starts_with("Cpus_allowed:")).hash(&mut hasher);
    let here = world.split_shared(world.rank());
    let cores = hasher.finish();
    let mut all = vec![0u64; here.size() as usize];
    here.all_gather_into(&cores, &mut all[..]);
    Machine {
        before: here.rank() as usize,
        others: all.len() - 1,
        others_on_cores: all.iter().filter(|&&other| other == cores).count() - 1,
    }
}

/// Exchanges heartbeats until every rank is leaving, and ends the job if one stays silent.
///
/// A rank answers however long its own work takes, so tokenizing or saving needs no allowance. And the end comes
/// wherever the other threads are stuck, in MPI or on a GPU.
fn keep_watch(ranks: &SimpleCommunicator, left: &Receiver<()>, timeout_s: u32) {
    let mut leaving = 0u8;
    let mut all_leaving = 0u8;
    while all_leaving == 0 {
        if leaving == 0 {
            match left.recv_timeout(ROLL_CALL) {
                Ok(()) => leaving = 1,
                Err(RecvTimeoutError::Timeout) => {}
                // This rank gave up without leaving. Its silence tells the others.
                Err(RecvTimeoutError::Disconnected) => loop {
                    thread::park();
                },
            }
        }
        mpi::request::scope(|scope| {
            let mut roll =
                ranks.immediate_all_reduce_into(scope, &leaving, &mut all_leaving, SystemOperation::min());
            // Polls are counted rather than the clock read, so a job that is suspended as a whole carries on.
            for _ in 0..u128::from(timeout_s) * 1000 / LOOK.as_millis() {
                let Err(pending) = roll.test() else { return };
                roll = pending;
                thread::sleep(LOOK);
            }
            let _ = writeln!(
                std::io::stderr(),
                "error: a rank is lost: rank {} has had no answer for {timeout_s} s ({TIMEOUT}); run the job again \
                 with `--resume`",
                ranks.rank()
            );
            SimpleCommunicator::world().abort(1)
        });
    }
}

impl Mpi {
    fn world(&self) -> Result<SimpleCommunicator> {
        let member = self.member.lock().unwrap_or_else(PoisonError::into_inner);
        member.as_ref().map(|member| member.universe.world()).context("this rank has left the job")
    }
}

impl Collective for Mpi {
    fn rank(&self) -> usize {
        self.rank
    }

    fn count(&self) -> usize {
        self.count
    }

    fn sum(&self, own: &[f32], total: &mut [f32]) -> Result<()> {
        self.world().map(|world| world.all_reduce_into(own, total, SystemOperation::sum()))
    }

    fn gather(&self, own: &[u8], all: &mut [u8]) -> Result<()> {
        self.world().map(|world| world.all_gather_into(own, all))
    }

    fn leave(&self) {
        let member = self.member.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(Member { universe, leaving, watch }) = member
            && leaving.send(()).is_ok()
            && watch.join().is_ok()
        {
            drop(ManuallyDrop::into_inner(universe));
        }
    }
}
