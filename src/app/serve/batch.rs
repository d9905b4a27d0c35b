//! The bounded queue, and the thread that steps the engine.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use hyper::StatusCode;
use tokio::sync::mpsc::error::TryRecvError;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::ServeOptions;
use super::fault::Fault;
use super::pieces::{self, Piece, PieceSender, Pieces};
use super::request::Order;
use crate::infer::{Engine, Finish, Sampling, SequenceId, Update};

/// The ended sequences that stay in the engine, so that a conversation's next turn shares their cache.
const KEPT: usize = 8;

/// Room in the batch and the queue, one for each sequence, which is free again when this is dropped.
pub(super) type Places = OwnedSemaphorePermit;

struct Job {
    choice: usize,
    prompt: Vec<u32>,
    sampling: Sampling,
    pieces: PieceSender,
    place: Places,
    queued: Instant,
    new_tokens: usize,
}

enum Command {
    Run(Box<Job>),
    /// A reader has caught up or has left.
    Wake,
    Quit,
}

pub(super) fn open(engine: Engine, options: &ServeOptions) -> (Queue, Batch) {
    let capacity = options.engine.batch + options.queue;
    let (commands, inbox) = unbounded_channel();
    let (waiting, running, kept) = Default::default();
    (
        Queue { commands, places: Arc::new(Semaphore::new(capacity)), capacity },
        Batch { engine, inbox, waiting, running, kept, options: options.clone() },
    )
}

/// The way in to a [`Batch`].
pub(super) struct Queue {
    commands: UnboundedSender<Command>,
    places: Arc<Semaphore>,
    /// The most sequences that run or wait.
    pub capacity: usize,
}

impl Queue {
    /// The sequences that run or wait.
    pub fn sequences(&self) -> usize {
        self.capacity - self.places.available_permits()
    }

    pub fn take_places(&self, count: usize) -> Result<Places, Fault> {
        self.places.clone().try_acquire_many_owned(count as u32).map_err(|_| {
            let message = format!(
                "the server has no room for this request among its {} sequences; try again soon",
                self.capacity
            );
            Fault::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
        })
    }

    /// Queues all of an order's sequences, or none. The first has its place already.
    pub fn submit(&self, order: &Order, mut places: Places) -> Result<Pieces, Fault> {
        places.merge(self.take_places(order.prompts.len() * order.n - 1)?);
        let commands = self.commands.clone();
        let (pieces, receiver) = pieces::channel(move || drop(commands.send(Command::Wake)));
        let queued = Instant::now();
        for (choice, place) in std::iter::from_fn(|| places.split(1)).enumerate() {
            let seed = order.sampling.seed.wrapping_add((choice % order.n) as u64);
            let prompt = order.prompts[choice / order.n].clone();
            let sampling = Sampling { seed, ..order.sampling.clone() };
            let job = Job { choice, prompt, sampling, pieces: pieces.clone(), place, queued, new_tokens: 0 };
            self.commands.send(Command::Run(job.into())).map_err(|_| Fault::stopping())?;
        }
        Ok(receiver)
    }

    /// Ends the batch after its current step, with whatever is in it.
    pub fn quit(&self) {
        let _ = self.commands.send(Command::Quit);
    }

    /// Waits for the batch to end.
    pub async fn closed(&self) {
        self.commands.closed().await;
    }
}

pub(super) struct Batch {
    engine: Engine,
    inbox: UnboundedReceiver<Command>,
    /// They stay out of the engine until they can run, so that they hold no cache and can share more of it.
    waiting: VecDeque<Job>,
    /// Those in the engine. More than a batch are there only if some have had to wait for their readers.
    running: BTreeMap<SequenceId, Job>,
    /// Oldest first.
    kept: VecDeque<SequenceId>,
    options: ServeOptions,
}

impl Batch {
    pub fn run(mut self) {
        while self.receive() {
            self.drop_abandoned();
            self.admit();
            self.schedule();
            if let Err(error) = self.step() {
                self.fail(&Fault::internal(error));
            }
        }
    }

    /// Takes what has arrived, and sleeps if there is nothing to do. It says whether to carry on.
    fn receive(&mut self) -> bool {
        loop {
            let has_work = self.running.values().chain(&self.waiting).any(|job| !job.pieces.is_full());
            let command = match has_work {
                false => self.inbox.blocking_recv(),
                true => match self.inbox.try_recv() {
                    Err(TryRecvError::Empty) => return true,
                    received => received.ok(),
                },
            };
            match command {
                Some(Command::Run(job)) => self.waiting.push_back(*job),
                Some(Command::Wake) => {}
                Some(Command::Quit) | None => return false,
            }
        }
    }

    fn drop_abandoned(&mut self) {
        self.waiting.retain(|job| !job.pieces.is_closed());
        let abandoned = self.running.iter().filter(|(_, job)| job.pieces.is_closed()).map(|entry| *entry.0);
        for id in Vec::from_iter(abandoned) {
            self.end(id, Finish::Cancelled);
            self.engine.remove(id);
        }
    }

    /// Those in the engine whose readers have room for more.
    fn ready(&self) -> impl Iterator<Item = (&SequenceId, &Job)> {
        self.running.iter().filter(|(_, job)| !job.pieces.is_full())
    }

    fn admit(&mut self) {
        while self.ready().count() < self.options.engine.batch
            && let Some(next) = self.waiting.iter().position(|job| !job.pieces.is_full())
            && !self.is_being_read(&self.waiting[next].prompt)
            && let Some(job) = self.waiting.remove(next)
        {
            match self.engine.add(&job.prompt, &job.sampling) {
                Ok(id) => drop(self.running.insert(id, job)),
                Err(error) => job.pieces.send(Err(Fault::internal(error))),
            }
        }
    }

    /// Pauses the sequences whose readers are behind. The engine runs the oldest of the others.
    fn schedule(&mut self) {
        let (ready, behind): (Vec<_>, Vec<_>) =
            self.running.iter().partition(|(_, job)| !job.pieces.is_full());
        // As many may keep their cache while they wait as may run. Those whose readers are behind lose it first.
        let batch = self.options.engine.batch;
        let with_cache = ready.len().min(batch) + batch;
        for (place, (id, _)) in ready.iter().chain(&behind).enumerate() {
            self.engine.set_paused(**id, place >= ready.len());
            if place >= with_cache {
                self.engine.evict(**id);
            }
        }
    }

    /// Whether a running sequence is about to compute a fair stretch of this prompt, which is then worth the wait.
    fn is_being_read(&self, prompt: &[u32]) -> bool {
        const FAIR: usize = 16;
        self.ready().filter(|(_, job)| job.new_tokens == 0).any(|(&id, job)| {
            let shared = self.engine.reused(id) + FAIR;
            job.prompt.get(..shared).is_some_and(|start| prompt.starts_with(start))
        })
    }

    fn step(&mut self) -> anyhow::Result<()> {
        let mut last_pieces = Vec::new();
        for Update { sequence, token, alternatives, text, finish } in self.engine.step()? {
            let Some(job) = self.running.get_mut(&sequence) else { continue };
            let tokens = Vec::from_iter(token.map(|token| (token, alternatives.to_vec())));
            job.new_tokens += tokens.len();
            let piece = Piece { choice: job.choice, text: text.into(), tokens, finish };
            match finish {
                Some(finish) => last_pieces.push((sequence, finish, job.pieces.clone(), piece)),
                None => job.pieces.send(Ok(piece)),
            }
        }
        for (id, finish, pieces, piece) in last_pieces {
            // The place is free before the client hears of the end, so its next request finds it.
            self.end(id, finish);
            pieces.send(Ok(piece));
            self.kept.push_back(id);
        }
        for id in self.kept.drain(..self.kept.len().saturating_sub(KEPT)) {
            self.engine.remove(id);
        }
        Ok(())
    }

    fn end(&mut self, id: SequenceId, finish: Finish) {
        let Some(Job { prompt, place, queued, new_tokens, .. }) = self.running.remove(&id) else { return };
        drop(place);
        let prompt = prompt.len();
        let reused = self.engine.reused(id);
        let seconds = queued.elapsed().as_secs_f64();
        self.options.log(format_args!(
            "{prompt} prompt tokens ({reused} cached), {new_tokens} new in {seconds:.2} s: {finish:?}"
        ));
    }

    /// A failed step does not say whose fault it was, so all in it end. Those that wait still get their turn.
    fn fail(&mut self, fault: &Fault) {
        self.options.log(format_args!("a step failed: {}", fault.message));
        for (id, job) in std::mem::take(&mut self.running) {
            self.engine.remove(id);
            job.pieces.send(Err(fault.clone()));
        }
        for id in self.kept.drain(..) {
            self.engine.remove(id);
        }
    }
}
