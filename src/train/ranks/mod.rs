//! Data-parallel training: several processes, each with a copy of the model and a part of each step.

mod buckets;
mod launcher;
#[cfg(feature = "mpi")]
mod mpi;
pub(crate) mod status;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
pub(crate) use buckets::Buckets;
use mila_core::Device;
use mila_cpu::CpuOptions;
use sha2::{Digest, Sha256};

/// What training needs of an engine such as MPI.
///
/// Every rank makes the same calls in the same order: one at a time, but not all from one thread. A call waits for
/// the other ranks. If one of those is lost, it must fail, or end the process.
pub trait Collective: Send + Sync {
    /// This one's number, from 0.
    fn rank(&self) -> usize;
    /// How many ranks the job has.
    fn count(&self) -> usize;
    /// All-reduce: writes the sum of every rank's `own` to `total`, with the same bits on each.
    fn sum(&self, own: &[f32], total: &mut [f32]) -> Result<()>;
    /// All-gather: writes every rank's `own` to `all`, in the order of the ranks.
    fn gather(&self, own: &[u8], all: &mut [u8]) -> Result<()>;
    /// Ends this rank's part, after a job that went well.
    fn leave(&self) {}
}

/// This process's place among those of a job. The default is a process on its own.
///
/// ```
/// let mut options = mila::TrainOptions::default();
/// options.ranks = mila::Ranks::join()?;
/// let device = options.ranks.open_device(None, None)?;
/// // Every rank calls `mila::train` with these options and this device.
/// options.ranks.leave();
/// # Ok::<(), mila::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Ranks {
    collective: Option<Arc<dyn Collective>>,
    machine: Machine,
}

/// What a rank shares with the others on its machine.
#[derive(Clone, Copy, Default)]
struct Machine {
    /// The ranks there with a lower number.
    before: usize,
    others: usize,
    /// The other ranks that may run on the same cores.
    others_on_cores: usize,
}

impl Machine {
    fn threads(self, cores: usize) -> usize {
        (cores / (self.others_on_cores + 1)).max(1)
    }

    /// A scheduler may show each rank only its own GPU.
    fn gpu(self, gpus: usize) -> usize {
        self.before % gpus.max(1)
    }
}

impl Ranks {
    /// Joins the job that `mpirun` or `srun` started this process in, if there is one. Without the cargo feature
    /// `mpi`, that is an error. Call it once, and [`leave`](Self::leave) at the end.
    pub fn join() -> Result<Self> {
        match launcher::find(|name| std::env::var(name).ok()) {
            None => Ok(Self::default()),
            #[cfg(feature = "mpi")]
            Some(launcher) => mpi::join(launcher),
            #[cfg(not(feature = "mpi"))]
            Some(launcher) => bail!(
                "this process is one of {launcher}, but mila was built without MPI; build it with \
                 `--features mpi`, or start a single process"
            ),
        }
    }

    /// Ranks that another engine connects.
    pub fn new(collective: impl Collective + 'static) -> Self {
        Self { collective: Some(Arc::new(collective)), machine: Machine::default() }
    }

    /// This process's number, from 0. Rank 0 logs and saves.
    pub fn rank(&self) -> usize {
        self.collective.as_ref().map_or(0, |collective| collective.rank())
    }

    /// How many ranks the job has.
    pub fn count(&self) -> usize {
        self.collective.as_ref().map_or(1, |collective| collective.count())
    }

    /// Like [`open_device`](crate::open_device), but the ranks on one machine take a GPU each unless one is named,
    /// and divide the cores that they share unless `threads` is given.
    pub fn open_device(&self, name: Option<&str>, threads: Option<usize>) -> Result<Device> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let cpu = CpuOptions::default().threads(threads.unwrap_or(self.machine.threads(cores)));
        crate::device::open_preferring(name, cpu, || self.machine.gpu(mila_cuda::count_gpus().unwrap_or(1)))
    }

    /// Waits for the other ranks, and ends this one's part. After an error, just end the process: the others may
    /// never come, and the launcher then ends them.
    pub fn leave(self) {
        if let Some(collective) = &self.collective {
            collective.leave();
        }
    }

    pub(crate) fn leads(&self) -> bool {
        self.rank() == 0
    }

    /// The ranks that use this machine's memory.
    pub(crate) fn on_this_machine(&self) -> usize {
        self.machine.others + 1
    }

    /// This rank's part of `0..count`. The parts differ by one at most.
    pub(crate) fn share(&self, count: u64) -> Range<u64> {
        let start = |rank: usize| (rank as u64 * count).div_ceil(self.count() as u64);
        start(self.rank())..start(self.rank() + 1)
    }

    /// Every rank's `own`, one after another.
    fn gather(&self, own: &[u8]) -> Result<Vec<u8>> {
        let mut all = own.repeat(self.count());
        self.gather_into(own, &mut all)?;
        Ok(all)
    }

    /// Writes every rank's `own` to `all`, which has room for exactly that.
    pub(crate) fn gather_into(&self, own: &[u8], all: &mut [u8]) -> Result<()> {
        if let Some(collective) = &self.collective {
            return collective.gather(own, all);
        }
        all.copy_from_slice(own);
        Ok(())
    }

    /// Runs `work` on rank 0, and only then on the rest.
    pub(crate) fn leader_first<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if !self.leads() {
            self.barrier()?;
            return work();
        }
        let done = work()?;
        self.barrier()?;
        Ok(done)
    }

    /// Waits until every rank has called it.
    pub(crate) fn barrier(&self) -> Result<()> {
        self.gather(&[0])?;
        Ok(())
    }

    /// Fails on every rank unless all have the same `value`.
    pub(crate) fn expect_same(&self, what: &str, value: impl fmt::Display, advice: &str) -> Result<()> {
        let own = Sha256::digest(value.to_string());
        let all = self.gather(&own)?;
        if let Some(rank) = all.chunks(own.len()).position(|other| !all.starts_with(other)) {
            bail!("rank {rank} and rank 0 differ in {what}; {advice}");
        }
        Ok(())
    }
}

impl fmt::Debug for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Ranks({} of {})", self.rank(), self.count())
    }
}

/// Sums a few numbers over the ranks, in their order. It keeps its memory from one sum to the next.
#[derive(Default)]
pub(crate) struct Totals {
    own: Vec<f64>,
    all: Vec<f64>,
}

impl Totals {
    pub fn sum(&mut self, ranks: &Ranks, values: impl IntoIterator<Item = f64>) -> Result<&[f64]> {
        let Self { own, all } = self;
        own.clear();
        own.extend(values);
        ensure!(!own.is_empty(), "there is nothing to sum");
        if let Some(collective) = &ranks.collective {
            let len = own.len();
            all.resize(len * collective.count(), 0.0);
            collective.gather(bytemuck::cast_slice(own), bytemuck::cast_slice_mut(all))?;
            for (index, total) in own.iter_mut().enumerate() {
                *total = all[index..].iter().step_by(len).sum();
            }
        }
        Ok(own)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ranks_of_a_machine_take_a_gpu_each_and_divide_its_cores() {
        for (before, others_on_cores, (cores, gpus), expected) in [
            (0, 0, (8, 4), (8, 0)),
            (3, 3, (8, 4), (2, 3)),
            (2, 2, (8, 1), (2, 0)),
            (5, 7, (2, 4), (1, 1)),
            (1, 0, (4, 0), (4, 0)),
        ] {
            let machine = Machine { before, others: 7, others_on_cores };
            assert_eq!((machine.threads(cores), machine.gpu(gpus)), expected);
        }
    }
}
