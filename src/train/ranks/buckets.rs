//! The all-reduce of data-parallel training: summing gradients over the ranks, a bucket at a time, while the backward pass goes on.

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;

use anyhow::{Context, Result};
use mila_core::Device;
use mila_core::backend::{Link, ProcessGroup};
use mila_nn::{Depth, Module, ModuleExt, Parameter};

use super::{Collective, Ranks};

/// The most elements in a bucket: on the host, what stays in the cache between packing and unpacking.
const HOST_BUCKET: usize = 1 << 19;
const GPU_BUCKET: usize = 1 << 23;
/// A small model gets smaller buckets, so that its sums overlap too.
const FEWEST_BUCKETS: usize = 8;

const GONE: &str = "the thread that sums gradients has ended";

/// Parts of gradients that are summed together.
#[derive(Clone, Default)]
struct Bucket {
    parts: Vec<(Parameter, Range<usize>)>,
    elements: usize,
    /// They are all complete once only this many blocks are left. With none, only when the pass ends.
    complete_at: Option<usize>,
}

pub(crate) struct Buckets {
    /// In the order in which the backward pass completes them.
    all: Vec<Bucket>,
    started: usize,
    engine: Engine,
}

enum Engine {
    /// The device does the all-reduce itself, as CUDA does with NCCL.
    Link(Box<dyn Link>),
    /// A thread that takes the index of each bucket to sum, and answers when it has.
    Thread { todo: SyncSender<usize>, done: Receiver<Result<()>> },
}

/// Cuts the gradients into buckets. A shared parameter goes by its first name, whose layer is the last to add to it.
fn divide(model: &dyn Module, has_blocks: bool, most: usize) -> Vec<Bucket> {
    let complete_at = |name: &str| match name.split_once('.').filter(|_| has_blocks)? {
        ("blocks", rest) => rest.split('.').next()?.parse().ok(),
        ("norm" | "head", _) => Some(usize::MAX),
        _ => None,
    };
    let mut parameters = model.named_parameters(Depth::All);
    parameters.retain(|(_, parameter)| parameter.grad().is_some());
    parameters.sort_by_key(|(name, _)| complete_at(name));
    let total: usize = parameters.iter().map(|(_, parameter)| parameter.spec().shape.elements()).sum();
    let room = total.div_ceil(FEWEST_BUCKETS).min(most);
    let mut all = Vec::new();
    let mut open = Bucket::default();
    for (name, parameter) in parameters.iter().rev() {
        let mut rest = 0..parameter.spec().shape.elements();
        while !rest.is_empty() {
            let taken = rest.len().min(room - open.elements);
            open.parts.push((parameter.clone(), rest.start..rest.start + taken));
            open.elements += taken;
            open.complete_at = complete_at(name);
            rest.start += taken;
            if open.elements == room {
                all.push(std::mem::take(&mut open));
            }
        }
    }
    all.extend((open.elements > 0).then_some(open));
    all
}

impl Bucket {
    /// `own` and `total` have room for any bucket.
    fn sum_on_host(&self, collective: &dyn Collective, own: &mut Vec<f32>, total: &mut [f32]) -> Result<()> {
        own.clear();
        for (parameter, part) in &self.parts {
            own.extend_from_slice(&parameter.grad_mut()?.as_slice()?[part.clone()]);
        }
        collective.sum(own, &mut total[..own.len()])?;
        let mut at = 0;
        for (parameter, part) in &self.parts {
            parameter.grad_mut()?.as_mut_slice()?[part.clone()].copy_from_slice(&total[at..at + part.len()]);
            at += part.len();
        }
        Ok(())
    }
}

impl Engine {
    /// The thread is never waited for: after an error it may be in a sum that the other ranks will not join.
    fn thread(collective: Arc<dyn Collective>, all: Vec<Bucket>) -> Result<Self> {
        let (todo, asked) = mpsc::sync_channel::<usize>(all.len());
        let (answer, done) = mpsc::sync_channel(all.len());
        let mut total = vec![0.0; all.first().map_or(0, |bucket| bucket.elements)];
        let mut own = total.clone();
        thread::Builder::new().name("mila-sums".into()).spawn(move || {
            for index in asked {
                let outcome = all[index].sum_on_host(&*collective, &mut own, &mut total);
                let failed = outcome.is_err();
                if answer.send(outcome).is_err() || failed {
                    return;
                }
            }
        })?;
        Ok(Self::Thread { todo, done })
    }
}

impl Buckets {
    /// For a model that is built for training. A process on its own needs none. Only a language model, which
    /// `has_blocks`, says during its backward pass which gradients are complete.
    pub fn new(model: &dyn Module, has_blocks: bool, device: &Device, ranks: &Ranks) -> Result<Option<Self>> {
        let Some(collective) = ranks.collective.as_ref().filter(|_| ranks.count() > 1) else {
            return Ok(None);
        };
        let broadcast =
            &|bytes: &mut [u8]| ranks.gather(bytes).map(|all| bytes.copy_from_slice(&all[..bytes.len()]));
        let link =
            device.backend().link(ProcessGroup { rank: ranks.rank(), count: ranks.count(), broadcast })?;
        let all = divide(model, has_blocks, if link.is_some() { GPU_BUCKET } else { HOST_BUCKET });
        let engine = match link {
            Some(link) => Engine::Link(link),
            None => Engine::thread(collective.clone(), all.clone())?,
        };
        Ok(Some(Self { all, started: 0, engine }))
    }

    /// Starts to sum what is complete now that `blocks` are left in the last backward pass.
    pub fn blocks_left(&mut self, blocks: usize) -> Result<()> {
        self.start_down_to(Some(blocks))
    }

    /// Sums the rest. What the device does next sees the gradients of the whole step.
    pub fn finish(&mut self) -> Result<()> {
        self.start_down_to(None)?;
        let started = std::mem::take(&mut self.started);
        match &mut self.engine {
            Engine::Link(link) => link.finish(),
            Engine::Thread { done, .. } => {
                for _ in 0..started {
                    done.recv().context(GONE)??;
                }
                Ok(())
            }
        }
    }

    fn start_down_to(&mut self, blocks: Option<usize>) -> Result<()> {
        while let Some(bucket) = self.all.get(self.started).filter(|bucket| bucket.complete_at >= blocks) {
            match &mut self.engine {
                Engine::Link(link) => {
                    for (parameter, part) in &bucket.parts {
                        link.add(&mut *parameter.grad_mut()?, part.clone())?;
                    }
                    link.start()?;
                }
                // If the thread has ended, `finish` gives its reason.
                Engine::Thread { todo, .. } => todo.send(self.started).unwrap_or_default(),
            }
            self.started += 1;
        }
        Ok(())
    }
}
