//! The bounded request queue, and the loop that admits sequences to the engine and steps it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use hyper::StatusCode;
use tokio::sync::mpsc::error::TryRecvError;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::ServeOptions;
use super::deltas::{self, Delta, DeltaReceiver, DeltaSender};
use super::error::ApiError;
use super::metrics::{Metrics, Timing};
use super::reply::{Reader, Reply};
use super::request::GenerationRequest;
use crate::infer::{Engine, Finish, Sampling, SequenceId, Update};

/// How many finished sequences stay in the engine for prefix caching, as for a conversation's next turn.
const KEPT_SEQUENCES: usize = 8;

/// Room in the batch or the queue: one permit for each sequence, which is free again when this is dropped.
pub(super) type Permits = OwnedSemaphorePermit;

/// One choice of a request, which becomes one sequence in the engine.
struct Job {
    choice: usize,
    prompt: Vec<u32>,
    sampling: Sampling,
    /// What takes a chat's reply apart.
    reader: Option<Reader>,
    deltas: DeltaSender,
    permit: Permits,
    timing: Timing,
    new_tokens: usize,
}

enum Command {
    Run(Box<Job>),
    /// A client has caught up with its stream, or has left.
    Wake,
    Quit,
}

pub(super) fn open(engine: Engine, options: &ServeOptions, metrics: Arc<Metrics>) -> (Queue, Scheduler) {
    let capacity = options.engine.batch + options.queue;
    let (commands, inbox) = unbounded_channel();
    let queue = Queue { commands, permits: Arc::new(Semaphore::new(capacity)), capacity };
    let scheduler = Scheduler {
        engine,
        inbox,
        waiting: VecDeque::new(),
        running: BTreeMap::new(),
        kept: VecDeque::new(),
        options: options.clone(),
        metrics,
    };
    (queue, scheduler)
}

/// The HTTP side's handle to the [`Scheduler`].
pub(super) struct Queue {
    commands: UnboundedSender<Command>,
    permits: Arc<Semaphore>,
    /// The most sequences that run or wait.
    pub capacity: usize,
}

impl Queue {
    /// How many sequences run or wait.
    pub fn sequences(&self) -> usize {
        self.capacity - self.permits.available_permits()
    }

    pub fn take_permits(&self, count: usize) -> Result<Permits, ApiError> {
        self.permits.clone().try_acquire_many_owned(count as u32).map_err(|_| {
            let message = format!(
                "the server has no room for this request among its {} sequences; try again soon",
                self.capacity
            );
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
        })
    }

    /// Queues all of a request's sequences, or none. `permits` is the one that was taken for its first.
    pub fn submit(
        &self,
        request: &GenerationRequest,
        mut permits: Permits,
    ) -> Result<DeltaReceiver, ApiError> {
        permits.merge(self.take_permits(request.prompts.len() * request.n - 1)?);
        let commands = self.commands.clone();
        let (deltas, receiver) = deltas::channel(move || drop(commands.send(Command::Wake)));
        let queued = Instant::now();
        for (choice, permit) in std::iter::from_fn(|| permits.split(1)).enumerate() {
            let seed = request.sampling.seed.wrapping_add((choice % request.n) as u64);
            let prompt = request.prompts[choice / request.n].ids.clone();
            let sampling = Sampling { seed, ..request.sampling.clone() };
            let reader =
                request.layout.clone().map(|layout| Reader::new(layout, request.content_stops.clone()));
            let timing = Timing::new(queued);
            let job = Job {
                choice,
                prompt,
                sampling,
                reader,
                deltas: deltas.clone(),
                permit,
                timing,
                new_tokens: 0,
            };
            self.commands.send(Command::Run(job.into())).map_err(|_| ApiError::stopping())?;
        }
        Ok(receiver)
    }

    /// Stops the scheduler after its current step, and drops the sequences that it still has.
    pub fn quit(&self) {
        let _ = self.commands.send(Command::Quit);
    }

    /// Waits for the scheduler to stop.
    pub async fn closed(&self) {
        self.commands.closed().await;
    }
}

/// Owns the engine, and runs on a thread of its own.
pub(super) struct Scheduler {
    engine: Engine,
    inbox: UnboundedReceiver<Command>,
    /// Jobs stay out of the engine until they can run, so that they hold no KV cache and find longer cached prefixes.
    waiting: VecDeque<Job>,
    /// The jobs in the engine. They outnumber the batch only if some were paused for slow clients.
    running: BTreeMap<SequenceId, Job>,
    /// Finished sequences that stay for prefix caching, oldest first.
    kept: VecDeque<SequenceId>,
    options: ServeOptions,
    metrics: Arc<Metrics>,
}

impl Scheduler {
    pub fn run(mut self) {
        while self.receive() {
            self.drop_abandoned();
            self.admit();
            self.preempt();
            self.measure();
            if let Err(error) = self.step() {
                self.fail(&ApiError::internal(error));
            }
        }
    }

    /// Takes the commands that have arrived, and blocks while there is nothing to run. Returns whether to carry on.
    fn receive(&mut self) -> bool {
        loop {
            let has_work = self.running.values().chain(&self.waiting).any(|job| !job.deltas.is_full());
            let command = if has_work {
                match self.inbox.try_recv() {
                    Err(TryRecvError::Empty) => return true,
                    received => received.ok(),
                }
            } else {
                self.inbox.blocking_recv()
            };
            match command {
                Some(Command::Run(job)) => self.waiting.push_back(*job),
                Some(Command::Wake) => {}
                Some(Command::Quit) | None => return false,
            }
        }
    }

    /// Aborts the jobs whose clients have left.
    fn drop_abandoned(&mut self) {
        self.waiting.retain(|job| !job.deltas.is_closed());
        let abandoned = self.running.iter().filter(|(_, job)| job.deltas.is_closed()).map(|entry| *entry.0);
        for id in Vec::from_iter(abandoned) {
            self.end(id, Finish::Cancelled);
            self.engine.remove(id);
        }
    }

    /// The jobs in the engine whose clients are keeping up.
    fn ready(&self) -> impl Iterator<Item = (&SequenceId, &Job)> {
        self.running.iter().filter(|(_, job)| !job.deltas.is_full())
    }

    /// Moves waiting jobs into the engine, oldest first, while the batch has room.
    fn admit(&mut self) {
        while self.ready().count() < self.options.engine.batch
            && let Some(next) = self.waiting.iter().position(|job| !job.deltas.is_full())
            && !self.is_prefilling_prefix_of(&self.waiting[next])
            && let Some(mut job) = self.waiting.remove(next)
        {
            match self.engine.add(&job.prompt, &job.sampling) {
                Ok(id) => {
                    job.timing.admit(job.prompt.len(), self.engine.reused(id), &self.metrics);
                    self.running.insert(id, job);
                }
                Err(error) => job.deltas.send(Err(ApiError::internal(error))),
            }
        }
    }

    /// Pauses the sequences whose clients are behind. The engine runs the oldest of the others.
    fn preempt(&mut self) {
        let (ready, behind): (Vec<_>, Vec<_>) =
            self.running.iter().partition(|(_, job)| !job.deltas.is_full());
        // Beyond those that run, one more batch of sequences may keep its KV cache. The rest are evicted, starting
        // with those whose clients are behind.
        let batch = self.options.engine.batch;
        let with_cache = ready.len().min(batch) + batch;
        for (position, (id, _)) in ready.iter().chain(&behind).enumerate() {
            self.engine.set_paused(**id, position >= ready.len());
            if position >= with_cache && self.engine.cached_tokens(**id) > 0 {
                self.engine.evict(**id);
                self.metrics.preemptions.inc();
            }
        }
    }

    /// Whether a running sequence is about to prefill a prefix of `next` that is worth waiting for. Only tokens that
    /// are already in the KV cache can be shared, so this is how a request's `n` choices prefill their prompt once.
    fn is_prefilling_prefix_of(&self, next: &Job) -> bool {
        const MIN_SAVED_TOKENS: usize = 16;
        if next.sampling.prompt_logprobs {
            return false;
        }
        self.ready().filter(|(_, job)| job.new_tokens == 0).any(|(&id, job)| {
            let shared = self.engine.reused(id) + MIN_SAVED_TOKENS;
            job.prompt.get(..shared).is_some_and(|start| next.prompt.starts_with(start))
        })
    }

    fn step(&mut self) -> anyhow::Result<()> {
        let mut last_deltas = Vec::new();
        for Update { sequence, token, alternatives, text, finish, prompt_scores } in self.engine.step()? {
            let Some(job) = self.running.get_mut(&sequence) else { continue };
            let tokens = Vec::from_iter(token.map(|token| (token, alternatives.to_vec())));
            job.new_tokens += tokens.len();
            let prompt_scores = if job.timing.has_updates() { Vec::new() } else { prompt_scores.to_vec() };
            job.timing.update(job.prompt.len(), tokens.len(), &self.metrics);
            let reply = match &mut job.reader {
                Some(reader) => reader.push(text, finish.is_some()),
                None => Reply { content: text.into(), ..Reply::default() },
            };
            let finish = if job.reader.as_ref().is_some_and(Reader::has_stopped) {
                Some(Finish::Stop)
            } else {
                finish
            };
            let delta = Delta { choice: job.choice, reply, prompt_scores, tokens, finish };
            match finish {
                Some(finish) => last_deltas.push((sequence, finish, job.deltas.clone(), delta)),
                None => job.deltas.send(Ok(delta)),
            }
        }
        for (id, finish, deltas, delta) in last_deltas {
            // The permit is freed before the client hears of the end, so that its next request finds room.
            self.end(id, finish);
            let stuck = |error| ApiError::bad_request("invalid_schema", error);
            deltas.send(finish.check().map(|_| delta).map_err(stuck));
            // The engine does not know of a stop string that the reader found.
            self.engine.set_paused(id, true);
            self.kept.push_back(id);
        }
        for id in self.kept.drain(..self.kept.len().saturating_sub(KEPT_SEQUENCES)) {
            self.engine.remove(id);
        }
        Ok(())
    }

    /// Brings the metrics that follow from the engine's state up to date.
    fn measure(&self) {
        let Self { engine, metrics, running, .. } = self;
        metrics.running.set(running.len() as i64);
        let tokens: usize = running.keys().map(|&id| engine.cached_tokens(id)).sum();
        let most = self.options.engine.batch as f64 * engine.bounds().context as f64;
        metrics.cache_usage.set((tokens as f64 / most).min(1.0));
        metrics.guessed.inc_by(engine.guessed as u64 - metrics.guessed.get());
        metrics.accepted.inc_by(engine.accepted as u64 - metrics.accepted.get());
    }

    fn end(&mut self, id: SequenceId, finish: Finish) {
        let Some(Job { prompt, permit, timing, new_tokens, .. }) = self.running.remove(&id) else { return };
        let prompt = prompt.len();
        timing.end(finish, prompt, new_tokens, &self.metrics);
        self.measure();
        drop(permit);
        let reused = self.engine.reused(id);
        let seconds = timing.seconds();
        self.options.log(format_args!(
            "{prompt} prompt tokens ({reused} cached), {new_tokens} new in {seconds:.2} s: {finish:?}"
        ));
    }

    /// Fails every running job, as a failed step does not say which one caused it. Waiting jobs still get their turn.
    fn fail(&mut self, error: &ApiError) {
        self.options.log(format_args!("a step failed: {}", error.message));
        for (id, job) in std::mem::take(&mut self.running) {
            self.engine.remove(id);
            self.metrics.finished.with_label_values(&["error"]).inc();
            job.deltas.send(Err(error.clone()));
        }
        self.measure();
        for id in self.kept.drain(..) {
            self.engine.remove(id);
        }
    }
}
