//! The tokenizing pass. The calling thread reads and writes in order, while worker threads tokenize.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use anyhow::{Context, Result};

use super::FlaggedTokens;
use super::chat::ChatRenderer;
use super::encode_worker::{EncodeRules, EncodeWorker, Work};
use super::input::Input;
use super::reading::{Item, Plan, TRAIN};
use super::scan::Scan;
use super::table::Place;
use crate::io::progress::Progress;
use crate::tokenizer::cuts;
use crate::tokenizer::files::TextFiles;

/// The approximate bytes of text in one job. With `JOBS_PER_THREAD`, this bounds the memory.
const JOB_BYTES: usize = 1 << 16;
const JOBS_PER_THREAD: usize = 4;

/// One item to tokenize, with its split and, for error messages, its origin.
struct Task<'a> {
    work: Work,
    split: usize,
    input: &'a Input,
    place: Option<Place>,
}

/// The tokens of each split.
type Tokenized = Result<[FlaggedTokens; 2]>;
type Job<'a> = (Vec<Task<'a>>, Sender<Tokenized>);

/// Runs jobs until the queue closes, and returns the worker's notes on chat templates.
fn run_worker(rules: &EncodeRules<'_>, jobs: &Mutex<Receiver<Job<'_>>>) -> BTreeSet<String> {
    let mut worker = EncodeWorker::new(rules);
    while let Some((tasks, reply)) = jobs.lock().ok().and_then(|jobs| jobs.recv().ok()) {
        let outcome = run_job(&mut worker, tasks);
        // Nobody listens once an earlier job has failed.
        let _ = reply.send(outcome);
    }
    worker.notes
}

fn run_job(worker: &mut EncodeWorker<'_>, tasks: Vec<Task<'_>>) -> Tokenized {
    let mut out = <[FlaggedTokens; 2]>::default();
    for Task { work, split, input, place } in tasks {
        let place = || place.map_or(String::new(), |place| format!(": {place}"));
        worker
            .append(work, &mut out[split])
            .with_context(|| format!("can't encode {}{}", input.name.display(), place()))?;
    }
    Ok(out)
}

/// Gathers items into jobs, and hands their results to the sink in order.
struct Feeder<'a, 's> {
    jobs: Sender<Job<'a>>,
    waiting: VecDeque<Receiver<Tokenized>>,
    most_waiting: usize,
    sink: &'s mut dyn FnMut(usize, &FlaggedTokens) -> Result<()>,
    /// Whether the last text file of a split also gets an end token, as every example must.
    ends_every_file: bool,
    split: usize,
    tasks: Vec<Task<'a>>,
    task_bytes: usize,
    /// The text file that is being read.
    file: Option<&'a Input>,
    /// The text of `file` that is in no task yet.
    uncut: String,
    /// The end of the previous piece of `file`, as context for the next.
    before: String,
}

impl<'a> Feeder<'a, '_> {
    fn take(&mut self, split: usize, input: &'a Input, item: Item<'_>) -> Result<()> {
        if split != self.split || !matches!(item, Item::Text { is_first: false, .. }) {
            self.end_file(split == self.split && !matches!(item, Item::Ids(_)))?;
            self.split = split;
        }
        match item {
            Item::Text { text, .. } => {
                self.file = Some(input);
                self.uncut.push_str(text);
                while let Some(end) = cuts::long_piece(&self.uncut) {
                    self.push_text(input, end)?;
                }
            }
            Item::Record { record, place } => {
                let bytes = record.texts().into_iter().map(str::len).sum();
                self.push(Work::Record(record), input, Some(place), bytes)?;
            }
            Item::Ids(ids) => {
                for start in (0..ids.len()).step_by(JOB_BYTES) {
                    let part = ids.slice(start..ids.len().min(start + JOB_BYTES));
                    self.push(Work::Ids(part), input, None, JOB_BYTES)?;
                }
            }
        }
        Ok(())
    }

    fn push_text(&mut self, input: &'a Input, end: usize) -> Result<()> {
        let text: String = self.uncut[..end].into();
        self.uncut.drain(..end);
        let before = std::mem::replace(&mut self.before, cuts::tail(&text).into());
        self.push(Work::Text { before, text }, input, None, end)
    }

    fn end_file(&mut self, text_follows: bool) -> Result<()> {
        let Some(input) = self.file.take() else { return Ok(()) };
        self.push_text(input, self.uncut.len())?;
        self.before.clear();
        if text_follows || self.ends_every_file {
            // This may flag the token before it, so it must be in that token's job.
            self.tasks.push(Task { work: Work::EndOfFile, split: self.split, input, place: None });
        }
        Ok(())
    }

    fn push(&mut self, work: Work, input: &'a Input, place: Option<Place>, bytes: usize) -> Result<()> {
        if self.task_bytes >= JOB_BYTES {
            self.dispatch(self.most_waiting)?;
        }
        self.tasks.push(Task { work, split: self.split, input, place });
        self.task_bytes += bytes + size_of::<Task<'_>>();
        Ok(())
    }

    /// Sends the gathered tasks as one job, and collects results until at most `most_waiting` jobs are pending.
    fn dispatch(&mut self, most_waiting: usize) -> Result<()> {
        const LOST: &str = "a tokenizing thread has failed";
        let (reply, result) = channel();
        self.jobs.send((std::mem::take(&mut self.tasks), reply)).ok().context(LOST)?;
        self.task_bytes = 0;
        self.waiting.push_back(result);
        let excess = self.waiting.len().saturating_sub(most_waiting);
        for result in self.waiting.drain(..excess) {
            for (split, tokens) in result.recv().context(LOST)??.iter().enumerate() {
                (self.sink)(split, tokens)?;
            }
        }
        Ok(())
    }
}

/// Gives `sink` the tokens of each split, a part at a time. They do not depend on the number of threads. It returns
/// notes on how the chats were written out.
pub(super) fn encode(
    plan: &Plan<'_>,
    scan: &Scan,
    text: &TextFiles,
    observe: &mut dyn FnMut(Progress<'_>),
    sink: &mut dyn FnMut(usize, &FlaggedTokens) -> Result<()>,
) -> Result<BTreeSet<String>> {
    let tokenizer = text.tokenizer.as_ref().context("text needs a tokenizer")?;
    let rules = EncodeRules {
        tokenizer,
        bos_ids: tokenizer.bos_ids(),
        file_end: if plan.settings.legacy { tokenizer.end_token() } else { text.declared_end() },
        record_end: text.declared_end(),
        chats: scan.summary.has_chats.then(|| ChatRenderer::new(text)).transpose()?,
    };
    let threads = rayon::current_num_threads();
    let (jobs, queue) = channel();
    let queue = Mutex::new(queue);
    thread::scope(|scope| {
        let workers = Vec::from_iter((0..threads).map(|_| scope.spawn(|| run_worker(&rules, &queue))));
        let mut feeder = Feeder {
            jobs,
            waiting: VecDeque::new(),
            most_waiting: JOBS_PER_THREAD * threads,
            sink,
            ends_every_file: plan.holds_examples(),
            split: TRAIN,
            tasks: Vec::new(),
            task_bytes: 0,
            file: None,
            uncut: String::new(),
            before: String::new(),
        };
        plan.divide("tokenizing", scan.stream_size, &scan.key_counts, observe, |split, input, item| {
            feeder.take(split, input, item)
        })?;
        feeder.end_file(false)?;
        feeder.dispatch(0)?;
        // The workers end once nothing can send them a job.
        drop(feeder);
        Ok(workers.into_iter().flat_map(|worker| worker.join().unwrap_or_default()).collect())
    })
}
