//! The passes before tokenizing: one checks and measures the data, and one samples text to train a tokenizer on.

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};

use super::chat::TemplateSupport;
use super::holdout::KeyCounts;
use super::input::Kind;
use super::listing::Skipped;
use super::reading::{Item, Plan, TRAIN};
use super::record::{ROLES, RecordStats};
use super::shards::DataSummary;
use crate::io::files::NotText;
use crate::io::progress::Progress;
use crate::tokenizer::{Tokenizer, TokenizerConfig};

/// The most characters that a BPE learns from. Its memory grows with the distinct words among them.
const SAMPLE: u64 = 1 << 25;

/// What the checking pass finds.
#[derive(Default)]
pub(super) struct Scan {
    /// The number of characters and ids in the training inputs.
    size: u64,
    /// The part of `size` that is a stream, whose end is held out. The rest is in the records of `key_counts`.
    pub stream_size: u64,
    pub key_counts: KeyCounts,
    /// Whether any text that the loss covers in a record has more than one line.
    pub has_line_feeds: bool,
    pub summary: DataSummary,
    alphabet: Option<Alphabet>,
}

/// The characters of the data.
struct Alphabet {
    each_once: String,
    seen: Vec<bool>,
}

impl Alphabet {
    fn add(&mut self, text: &str) {
        for character in text.chars() {
            if !std::mem::replace(&mut self.seen[character as usize], true) {
                self.each_once.push(character);
            }
        }
    }

    /// Adds the characters of `item`. For a chat, they include those that the plain chat template writes.
    fn add_item(&mut self, item: &Item<'_>) -> Result<()> {
        for text in item.texts() {
            self.add(text);
        }
        let Item::Record { record, .. } = item else { return Ok(()) };
        for chat in record.chats() {
            for role in ROLES {
                self.add(role);
            }
            self.add(":\n");
            for message in TemplateSupport::default().arguments(chat, &|_| Ok(()))?.messages {
                self.add(message["content"].as_str().unwrap_or_default());
            }
        }
        Ok(())
    }

    fn truncate(&mut self, len: usize) {
        for character in self.each_once.drain(len..) {
            self.seen[character as usize] = false;
        }
    }
}

impl Scan {
    /// Reads and checks all of `plan`. A folder's files that turn out not to be text are removed from it.
    pub fn of(
        plan: &mut Plan<'_>,
        wants_alphabet: bool,
        observe: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Self> {
        let alphabet = || Alphabet { each_once: String::new(), seen: vec![false; char::MAX as usize + 1] };
        let mut scan = Self { alphabet: wants_alphabet.then(alphabet), ..Self::default() };
        let mut skipped = Skipped::default();
        let mut dropped = HashSet::new();
        let mut stats = RecordStats::default();
        let draws_records = plan.draws_records();
        plan.pass("checking", observe, |split, input, meter| {
            let known = scan.alphabet.as_ref().map_or(0, |alphabet| alphabet.each_once.len());
            let is_drawn = draws_records && split == TRAIN && input.is_records();
            let mut size = 0;
            let mut items = 0;
            let outcome = input.read(plan.settings, &mut stats, meter, &mut |item| {
                size += item.size();
                items += 1;
                scan.take(&item, is_drawn)
            });
            let name = input.name.display();
            let notes = &mut scan.summary.notes;
            match outcome {
                Err(error)
                    if input.was_found && matches!(input.kind, Kind::Text) && error.is::<NotText>() =>
                {
                    skipped.add(&error, &mut |note| notes.push(note.into()));
                    if let Some(alphabet) = &mut scan.alphabet {
                        alphabet.truncate(known);
                    }
                    dropped.insert(input.file.clone());
                    return Ok(());
                }
                outcome => outcome?,
            }
            let idle = std::mem::take(&mut stats.skipped).into_iter();
            let idle = Vec::from_iter(idle.map(|(reason, count)| format!("{count} records {reason}")))
                .join(", and ");
            match (items, idle.is_empty()) {
                (0, true) => ensure!(input.was_found, "{name} is empty; give a file with text or records"),
                (0, false) => bail!("{name} has nothing to learn: it has only {idle}"),
                (_, false) => notes.push(format!("skipped {idle} in {name}")),
                (_, true) => {}
            }
            if let count @ 1.. = std::mem::take(&mut stats.without_prompt) {
                notes.push(format!("warning: {count} records in {name} have an answer and an empty prompt"));
            }
            if split == TRAIN {
                scan.size += size;
                scan.stream_size += if is_drawn { 0 } else { size };
            }
            Ok(())
        })?;
        for inputs in &mut plan.inputs {
            inputs.retain(|input| !dropped.contains(&input.file));
        }
        let mut columns = plan.settings.columns.values().flatten();
        if let Some(absent) =
            columns.find(|&column| plan.has_records() && !stats.found_columns.contains(column))
        {
            bail!("`data.columns` names the column `{absent}`, which no record has");
        }
        let DataSummary { notes, unused_keys, .. } = &mut scan.summary;
        skipped.sum_up(&mut |note| notes.push(note.into()));
        unused_keys.extend(stats.unused);
        notes.extend(unused_keys_note(unused_keys));
        for note in notes.iter() {
            observe(Progress::Note(note));
        }
        ensure!(
            scan.size > 0,
            "found no text in the data; it must be text, records, or token ids in .bin files"
        );
        Ok(scan)
    }

    fn take(&mut self, item: &Item<'_>, is_drawn: bool) -> Result<()> {
        if let Item::Record { record, .. } = item {
            self.summary.has_chats |= !record.chats().is_empty();
            self.has_line_feeds |= record.learnt_texts().iter().any(|text| text.contains('\n'));
            if is_drawn {
                self.key_counts.add(record.key());
            }
        }
        if let Some(alphabet) = &mut self.alphabet {
            alphabet.add_item(item)?;
        }
        Ok(())
    }

    /// The tokenizer that `config` learns from the data.
    pub fn tokenizer(
        &self,
        config: &TokenizerConfig,
        plan: &Plan<'_>,
        observe: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Tokenizer> {
        let is_bpe = matches!(config, TokenizerConfig::Bpe { .. });
        let sample = if is_bpe { self.sample(plan, SAMPLE, observe)? } else { Vec::new() };
        let alphabet = self.alphabet.as_ref().map_or("", |alphabet| &alphabet.each_once);
        let tokenizer =
            Tokenizer::make(config, &Vec::from_iter(sample.iter().map(String::as_str)), &[alphabet])?;
        if plan.has_records() { tokenizer.with_end_token() } else { Ok(tokenizer) }
    }

    /// About `most` characters from all over the training split, or all of it if it has no more.
    pub fn sample(
        &self,
        plan: &Plan<'_>,
        most: u64,
        observe: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Vec<String>> {
        const SPANS: u64 = 512;
        let span = most.div_ceil(SPANS);
        let period = plan.kept(self.size).div_ceil(SPANS).max(span);
        let mut sample = Vec::<String>::new();
        let mut seen = 0;
        let mut is_open = false;
        plan.divide("sampling", self.stream_size, &self.key_counts, observe, |split, _, item| {
            for text in item.texts().into_iter().filter(|_| split == TRAIN) {
                is_open &= matches!(item, Item::Text { is_first: false, .. });
                let size = text.chars().count() as u64;
                if seen % period >= span && seen % period + size <= period {
                    seen += size;
                    is_open = false;
                    continue;
                }
                let mut phase = seen % period;
                for character in text.chars() {
                    match sample.last_mut() {
                        _ if phase >= span => {}
                        Some(last) if is_open => last.push(character),
                        _ => sample.push(character.into()),
                    }
                    is_open = phase < span;
                    phase = if phase + 1 == period { 0 } else { phase + 1 };
                }
                seen += size;
            }
            Ok(())
        })?;
        Ok(sample)
    }
}

pub(super) fn unused_keys_note(keys: &[String]) -> Option<String> {
    (!keys.is_empty()).then(|| format!("unused keys: {}", keys.join(", ").replace(char::is_control, " ")))
}
