//! The pass that encodes: this thread reads and writes, in order, and the others tokenize.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;

use anyhow::{Context, Result};

use super::Marked;
use super::chat::Chats;
use super::input::Input;
use super::packer::{Packer, Rules, Work};
use super::reading::{Item, Plan, TRAIN};
use super::record::Record;
use super::survey::Survey;
use crate::Event;
use crate::store::folder::TextFiles;
use crate::text::cuts;

/// About the text of one job. With the jobs that may wait for each thread, it bounds the memory.
const JOB_BYTES: usize = 1 << 16;
const JOBS_PER_THREAD: usize = 4;

/// Work, with the file and any line that it comes from.
type Task<'a> = (Work, &'a Input, Option<usize>);
type Job<'a> = (Vec<Task<'a>>, Sender<Result<Marked>>);

fn serve(rules: &Rules<'_>, jobs: &Mutex<Receiver<Job<'_>>>) {
    let mut packer = Packer::new(rules);
    while let Some((tasks, reply)) = jobs.lock().ok().and_then(|jobs| jobs.recv().ok()) {
        let mut out = Marked::default();
        let outcome = tasks.into_iter().try_for_each(|(work, input, line)| {
            let line = || line.map_or(String::new(), |line| format!(": line {line}"));
            packer
                .pack(work, &mut out)
                .with_context(|| format!("can't encode {}{}", input.name.display(), line()))
        });
        // Nobody listens once an earlier job has failed.
        let _ = reply.send(outcome.map(|()| out));
    }
}

/// Gathers items into jobs, and hands their results to the sink in order.
struct Feeder<'a, 's> {
    jobs: Sender<Job<'a>>,
    waiting: VecDeque<(usize, Receiver<Result<Marked>>)>,
    most_waiting: usize,
    sink: &'s mut dyn FnMut(usize, &Marked) -> Result<()>,
    split: usize,
    tasks: Vec<Task<'a>>,
    task_bytes: usize,
    /// The text file that is being read, what is left of it to cut, and the end of its last piece.
    file: Option<&'a Input>,
    uncut: String,
    before: String,
    /// The border that the last document needs if another follows.
    border: Option<Task<'a>>,
}

impl<'a> Feeder<'a, '_> {
    fn take(&mut self, split: usize, input: &'a Input, item: Item<'_>) -> Result<()> {
        if split != self.split {
            self.end_file()?;
            self.dispatch(self.most_waiting)?;
            (self.split, self.border) = (split, None);
        }
        if !matches!(item, Item::Text { is_first: false, .. }) {
            self.end_file()?;
            // It marks the last token before it, so it joins that token's job.
            let border = self.border.take().filter(|_| !matches!(item, Item::Ids(_)));
            self.tasks.extend(border);
        }
        match item {
            Item::Text { text, .. } => {
                self.file = Some(input);
                self.uncut.push_str(text);
                while let Some(end) = cuts::long_piece(&self.uncut) {
                    self.push_text(input, end)?;
                }
            }
            Item::Record { record, line } => {
                let (bytes, is_text) =
                    (record.texts().into_iter().map(str::len).sum(), matches!(record, Record::Text(_)));
                self.push((Work::Record(record), input, Some(line)), bytes)?;
                self.border = is_text.then_some((Work::Border(true), input, Some(line)));
            }
            Item::Ids(ids) => {
                for start in (0..ids.len()).step_by(JOB_BYTES) {
                    let part = ids.slice(start..ids.len().min(start + JOB_BYTES));
                    self.push((Work::Ids(part), input, None), JOB_BYTES)?;
                }
            }
        }
        Ok(())
    }

    fn push_text(&mut self, input: &'a Input, end: usize) -> Result<()> {
        let text: String = self.uncut[..end].into();
        self.uncut.drain(..end);
        let before = std::mem::replace(&mut self.before, cuts::tail(&text).into());
        self.push((Work::Text { before, text }, input, None), end)
    }

    fn end_file(&mut self) -> Result<()> {
        let Some(input) = self.file.take() else { return Ok(()) };
        self.push_text(input, self.uncut.len())?;
        self.before.clear();
        self.border = Some((Work::Border(false), input, None));
        Ok(())
    }

    fn push(&mut self, task: Task<'a>, bytes: usize) -> Result<()> {
        if self.task_bytes >= JOB_BYTES {
            self.dispatch(self.most_waiting)?;
        }
        self.tasks.push(task);
        self.task_bytes += bytes + size_of::<Task<'_>>();
        Ok(())
    }

    /// Sends the tasks off, and takes results until no more than `most_waiting` are out.
    fn dispatch(&mut self, most_waiting: usize) -> Result<()> {
        const LOST: &str = "a tokenizing thread has failed";
        let (reply, result) = channel();
        self.jobs.send((std::mem::take(&mut self.tasks), reply)).ok().context(LOST)?;
        self.task_bytes = 0;
        self.waiting.push_back((self.split, result));
        let excess = self.waiting.len().saturating_sub(most_waiting);
        self.waiting
            .drain(..excess)
            .try_for_each(|(split, result)| (self.sink)(split, &result.recv().context(LOST)??))
    }
}

/// Gives `sink` the tokens of each split, a part at a time. They do not depend on the number of threads.
pub(super) fn encode(
    (plan, survey): (&Plan<'_>, &Survey),
    text: &TextFiles,
    observe: &mut dyn FnMut(Event<'_>),
    sink: &mut dyn FnMut(usize, &Marked) -> Result<()>,
) -> Result<()> {
    let tokenizer = text.tokenizer.as_ref().context("text needs a tokenizer")?;
    let chats = survey.has_chats.then(|| Chats::new(text)).transpose()?;
    let rules = Rules { tokenizer, opening: tokenizer.opening(), answer_end: text.answer_end(), chats };
    let (threads, (jobs, queue)) = (rayon::current_num_threads(), channel());
    let queue = Mutex::new(queue);
    thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| serve(&rules, &queue));
        }
        let mut feeder = Feeder {
            jobs,
            waiting: VecDeque::new(),
            most_waiting: JOBS_PER_THREAD * threads,
            sink,
            split: TRAIN,
            tasks: Vec::new(),
            task_bytes: 0,
            file: None,
            uncut: String::new(),
            before: String::new(),
            border: None,
        };
        plan.divide(("tokenizing", survey.size), observe, |split, input, item| {
            feeder.take(split, input, item)
        })?;
        feeder.end_file()?;
        feeder.dispatch(0)
    })
}
