//! The pass that encodes: this thread reads and writes, in order, and the others tokenize.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use anyhow::{Context, Result};

use super::Marked;
use super::chat::Chats;
use super::input::Input;
use super::marker::{Marker, Rules, Work};
use super::reading::{Item, Plan, TRAIN};
use super::survey::Survey;
use super::table::Place;
use crate::io::progress::Progress;
use crate::tokenizer::cuts;
use crate::tokenizer::files::TextFiles;

/// About the text of one job. With the jobs that may wait for each thread, it bounds the memory.
const JOB_BYTES: usize = 1 << 16;
const JOBS_PER_THREAD: usize = 4;

/// Work, with where its tokens go and where it comes from.
struct Task<'a> {
    work: Work,
    split: usize,
    input: &'a Input,
    place: Option<Place>,
}

/// The tokens of each split.
type Tokenized = Result<[Marked; 2]>;
type Job<'a> = (Vec<Task<'a>>, Sender<Tokenized>);

/// Does jobs until there are no more, and gives its marker's notes.
fn serve(rules: &Rules<'_>, jobs: &Mutex<Receiver<Job<'_>>>) -> BTreeSet<String> {
    let mut marker = Marker::new(rules);
    while let Some((tasks, reply)) = jobs.lock().ok().and_then(|jobs| jobs.recv().ok()) {
        let mut out = <[Marked; 2]>::default();
        let outcome = tasks.into_iter().try_for_each(|Task { work, split, input, place }| {
            let place = || place.map_or(String::new(), |place| format!(": {place}"));
            marker
                .append(work, &mut out[split])
                .with_context(|| format!("can't encode {}{}", input.name.display(), place()))
        });
        // Nobody listens once an earlier job has failed.
        let _ = reply.send(outcome.map(|()| out));
    }
    marker.notes
}

/// Gathers items into jobs, and hands their results to the sink in order.
struct Feeder<'a, 's> {
    jobs: Sender<Job<'a>>,
    waiting: VecDeque<Receiver<Tokenized>>,
    most_waiting: usize,
    sink: &'s mut dyn FnMut(usize, &Marked) -> Result<()>,
    /// Whether the last text file of a split gets an end too, as an example must.
    ends_every_file: bool,
    split: usize,
    tasks: Vec<Task<'a>>,
    task_bytes: usize,
    /// The text file that is being read, what is left of it to cut, and the end of its last piece.
    file: Option<&'a Input>,
    uncut: String,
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
            // It marks the last token before it, so it joins that token's job.
            self.tasks.push(Task { work: Work::Border, split: self.split, input, place: None });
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

    /// Sends the tasks off, and takes results until no more than `most_waiting` are out.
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
    survey: &Survey,
    text: &TextFiles,
    observe: &mut dyn FnMut(Progress<'_>),
    sink: &mut dyn FnMut(usize, &Marked) -> Result<()>,
) -> Result<BTreeSet<String>> {
    let tokenizer = text.tokenizer.as_ref().context("text needs a tokenizer")?;
    let rules = Rules {
        tokenizer,
        opening: tokenizer.bos_ids(),
        file_end: if plan.settings.legacy { tokenizer.end_token() } else { text.declared_end() },
        record_end: text.declared_end(),
        chats: survey.summary.has_chats.then(|| Chats::new(text)).transpose()?,
    };
    let threads = rayon::current_num_threads();
    let (jobs, queue) = channel();
    let queue = Mutex::new(queue);
    thread::scope(|scope| {
        let workers = Vec::from_iter((0..threads).map(|_| scope.spawn(|| serve(&rules, &queue))));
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
        plan.divide("tokenizing", survey, observe, |split, input, item| feeder.take(split, input, item))?;
        feeder.end_file(false)?;
        feeder.dispatch(0)?;
        // The workers end once nothing can send them a job.
        drop(feeder);
        Ok(workers.into_iter().flat_map(|worker| worker.join().unwrap_or_default()).collect())
    })
}
