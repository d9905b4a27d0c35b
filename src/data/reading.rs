//! Passes over the inputs. None holds more than a block of text or a record.

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use super::Tokens;
use super::holdout::{KeyCounts, held_out};
use super::input::{Input, Kind, stamp};
use super::record::{Record, RecordStats};
use super::settings::{Settings, Task};
use super::shards::Shards;
use super::table::Place;
use crate::io::progress::Progress;

pub(super) const TRAIN: usize = 0;
pub(super) const VALIDATION: usize = 1;

/// Data of fewer bytes is encoded in a moment, so it gets no progress reports and no place in the cache.
const SMALL: u64 = 1 << 20;

pub(super) enum Item<'a> {
    /// A part of a text file.
    Text {
        text: &'a str,
        is_first: bool,
    },
    Record {
        record: Record,
        place: Place,
    },
    Ids(Tokens),
}

impl Item<'_> {
    pub fn texts(&self) -> Vec<&str> {
        match self {
            Self::Text { text, .. } => vec![text],
            Self::Record { record, .. } => record.texts(),
            Self::Ids(_) => Vec::new(),
        }
    }

    /// The number of its characters or ids.
    pub fn size(&self) -> u64 {
        match self {
            Self::Ids(ids) => ids.len() as u64,
            _ => self.texts().iter().map(|text| text.chars().count() as u64).sum(),
        }
    }

    /// Splits the item after `count` characters or ids. A record stays whole, and goes to the second part.
    fn split(self, count: usize) -> [Option<Self>; 2] {
        match self {
            Self::Text { text, is_first } => {
                let (head, tail) =
                    text.split_at(text.char_indices().nth(count).map_or(text.len(), |at| at.0));
                [Self::Text { text: head, is_first }, Self::Text { text: tail, is_first: true }].map(Some)
            }
            Self::Ids(ids) => [0..count, count..ids.len()].map(|range| Some(Self::Ids(ids.slice(range)))),
            record => [None, Some(record)],
        }
    }
}

/// Reports how far a pass is, in the bytes of the files.
pub(super) struct Meter<'a> {
    task: &'a str,
    before: u64,
    total: u64,
    observe: &'a mut dyn FnMut(Progress<'_>),
}

impl Meter<'_> {
    fn report(&mut self, within: u64) {
        if self.total >= SMALL {
            let task = self.task;
            let done = (self.before + within).min(self.total);
            let total = self.total;
            (self.observe)(Progress::Preparing { task, done, total });
        }
    }
}

impl Input {
    /// Calls `visit` with each item in order. Records with nothing to train on are skipped, and counted in `stats`.
    pub fn read(
        &self,
        settings: &Settings,
        stats: &mut RecordStats,
        meter: &mut Meter<'_>,
        visit: &mut dyn FnMut(Item<'_>) -> Result<()>,
    ) -> Result<()> {
        let failed = || format!("can't read {}", self.name.display());
        match &self.kind {
            Kind::Ids(ids) => visit(Item::Ids(ids.clone()))?,
            Kind::Text => {
                let mut reader = settings.open_text(&self.file).with_context(failed)?;
                let mut is_first = true;
                while let Some(text) = reader.next_block().with_context(failed)? {
                    visit(Item::Text { text, is_first: std::mem::take(&mut is_first) })?;
                    meter.report(reader.position());
                }
            }
            Kind::Records(format) => {
                const ROWS_PER_REPORT: usize = 64;
                let mut rows = format.open(&self.file, settings).with_context(failed)?;
                for count in 1usize.. {
                    let Some((row, place)) = rows.next_row().with_context(failed)? else { break };
                    if let Some(record) = settings.record(row, stats).context(place).with_context(failed)? {
                        visit(Item::Record { record, place })?;
                    }
                    if count.is_multiple_of(ROWS_PER_REPORT) {
                        meter.report(rows.position());
                    }
                }
            }
        }
        Ok(())
    }
}

/// The inputs of both splits, and how to divide them.
pub(super) struct Plan<'a> {
    /// Indexed by [`TRAIN`] and [`VALIDATION`].
    pub inputs: [Vec<Input>; 2],
    pub settings: &'a Settings,
    /// The fraction of the training inputs that is held out for validation.
    pub share: f64,
}

impl<'a> Plan<'a> {
    /// Sorts examples first, so that text or ids without an end token can't run into an example.
    pub fn new(mut inputs: [Vec<Input>; 2], settings: &'a Settings, share: f64) -> Self {
        for split in &mut inputs {
            split.sort_by_key(|input| !input.holds_examples());
        }
        Self { inputs, settings, share }
    }

    pub fn all(&self) -> impl Iterator<Item = &Input> {
        self.inputs.iter().flatten()
    }

    pub fn has_records(&self) -> bool {
        self.all().any(Input::is_records)
    }

    /// Whether any input holds examples. Text files then count as long `text` records.
    pub fn holds_examples(&self) -> bool {
        self.all().any(Input::holds_examples)
    }

    /// Refuses inputs that are not all preference pairs if those are read, or that are if they are not. `prepared` has
    /// the folders of those that are tokens.
    pub fn expect_task(&self, prepared: &[Shards]) -> Result<()> {
        for input in self.all().filter(|input| !input.is_records()) {
            let is_own =
                |shards: &&Shards| input.name == shards.folder || input.name.parent() == Some(&shards.folder);
            let holds_pairs = prepared.iter().find(is_own).is_some_and(|shards| shards.summary.holds_pairs);
            let name = input.name.display();
            if self.settings.task == Task::Preference {
                ensure!(
                    holds_pairs,
                    "{name} has no preference pairs; give records with `prompt`, `chosen` and `rejected`"
                );
            } else {
                ensure!(
                    !holds_pairs,
                    "{name} was prepared as preference pairs, so its rejected answers would be learnt too; add \
                     `--set train.objective=dpo`"
                );
            }
        }
        Ok(())
    }

    /// Whether the records that are held out are drawn at random, and so take no part in the stream.
    pub fn draws_records(&self) -> bool {
        self.share > 0.0 && !self.settings.legacy && self.has_records()
    }

    pub fn bytes(&self) -> u64 {
        self.all().map(|input| input.stamp.0).sum()
    }

    pub fn is_small(&self) -> bool {
        self.bytes() < SMALL
    }

    /// Of `size` characters or ids, training keeps floor(size * (1 - share)).
    pub fn kept(&self, size: u64) -> u64 {
        size - held_out(size, self.share)
    }

    /// Calls `each` with every input and its split, as one pass named `task`. The checking pass has measured
    /// `stream_size` and `key_counts`.
    pub fn pass<'p>(
        &'p self,
        task: &str,
        observe: &mut dyn FnMut(Progress<'_>),
        mut each: impl FnMut(usize, &'p Input, &mut Meter<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut meter = Meter { task, before: 0, total: self.bytes(), observe };
        for (split, inputs) in self.inputs.iter().enumerate() {
            for input in inputs {
                each(split, input, &mut meter)?;
                meter.before += input.stamp.0;
                meter.report(0);
            }
        }
        Ok(())
    }

    /// Gives `visit` each item with its split, as one pass named `task`. The checking pass has measured
    /// `stream_size` and `key_counts`.
    pub fn divide<'p>(
        &'p self,
        task: &str,
        stream_size: u64,
        key_counts: &KeyCounts,
        observe: &mut dyn FnMut(Progress<'_>),
        mut visit: impl FnMut(usize, &'p Input, Item<'_>) -> Result<()>,
    ) -> Result<()> {
        let kept = self.kept(stream_size);
        let mut seen = 0;
        let mut draw = self.draws_records().then(|| key_counts.draw(self.share, self.settings.seed));
        self.pass(task, observe, |split, input, meter| {
            let mut route = |item: Item<'_>| {
                if split == VALIDATION || self.share == 0.0 {
                    return visit(split, input, item);
                }
                if let (Item::Record { record, .. }, Some(draw)) = (&item, &mut draw) {
                    return visit(if draw.holds_out(record.key()) { VALIDATION } else { TRAIN }, input, item);
                }
                let before = seen;
                seen += item.size();
                let parts = match item {
                    Item::Record { .. } if before == 0 => [Some(item), None],
                    _ if before >= kept => [None, Some(item)],
                    _ if seen <= kept => [Some(item), None],
                    _ => item.split((kept - before) as usize),
                };
                for (split, part) in parts.into_iter().enumerate() {
                    if let Some(part) = part {
                        visit(split, input, part)?;
                    }
                }
                Ok(())
            };
            input.read(self.settings, &mut RecordStats::default(), meter, &mut route)
        })
    }

    /// The cache key of the data: a hash of all that the tokens depend on, except the tokenizer. File names and times
    /// are not in it.
    pub fn digest(&self, observe: &mut dyn FnMut(Progress<'_>)) -> Result<String> {
        let seed = self.draws_records().then_some(self.settings.seed);
        let mut hash = Sha256::new_with_prefix(
            serde_json::json!([self.settings.identity(), self.share, seed]).to_string(),
        );
        self.pass("hashing", observe, |split, input, _| {
            let mut own = Sha256::new();
            match input.tokens() {
                Some(ids) => ids.hash(&mut own, u8::MAX)?,
                None => {
                    std::fs::File::open(&input.file)
                        .and_then(|mut file| std::io::copy(&mut file, &mut own))
                        .with_context(|| format!("can't read {}", input.name.display()))?;
                }
            }
            let format = if let Kind::Records(format) = input.kind { 1 + format as u8 } else { 0 };
            hash.update([split as u8, format, input.tokens().is_some().into(), input.was_found.into()]);
            hash.update(own.finalize());
            Ok(())
        })?;
        Ok(format!("{:x}", hash.finalize()))
    }

    /// Fails if a file has changed since it was listed. Its tokens would be cached under the hash of other contents.
    pub fn expect_unchanged(&self) -> Result<()> {
        for input in self.all() {
            let is_same = input.tokens().is_some() || input.stamp == stamp(&input.file);
            ensure!(
                is_same,
                "{} changed while it was read; try again once it is written",
                input.name.display()
            );
        }
        Ok(())
    }
}
