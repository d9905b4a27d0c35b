//! The passes before encoding: one that finds every fault and measures the data, and one to learn a tokenizer.

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};

use super::input::{Kind, Skipped};
use super::reading::{Item, Plan, TRAIN};
use super::record::{ROLES, Record};
use crate::files::NotText;
use crate::{Event, Tokenizer, TokenizerConfig};

/// The most characters that a BPE learns from. Its memory grows with the distinct words among them.
const SAMPLE: u64 = 1 << 25;

#[derive(Default)]
pub(super) struct Survey {
    /// The characters and ids of the training inputs.
    pub size: u64,
    pub has_chats: bool,
    /// What was passed over.
    pub notes: Vec<String>,
    /// Each character once, if they were asked for.
    alphabet: String,
}

impl Survey {
    /// Drops the files of folders that turn out not to be text.
    pub fn of(plan: &mut Plan<'_>, wants_alphabet: bool, observe: &mut dyn FnMut(Event<'_>)) -> Result<Self> {
        let (mut survey, mut skipped, mut dropped) = (Self::default(), Skipped::default(), HashSet::new());
        let mut seen = vec![false; if wants_alphabet { char::MAX as usize + 1 } else { 0 }];
        plan.pass("checking", observe, |split, input, meter| {
            let (known, mut size) = (survey.alphabet.len(), 0);
            let outcome = input.read(plan.field, meter, &mut |item| {
                size += item.size();
                let mut texts = item.texts();
                // What stands between records, and around the messages of a chat.
                if let Item::Record { record, .. } = &item {
                    texts.push("\n");
                    if matches!(record, Record::Chat(_)) {
                        survey.has_chats = true;
                        texts.extend(ROLES.into_iter().chain([":"]));
                    }
                }
                for character in texts.iter().filter(|_| wants_alphabet).flat_map(|text| text.chars()) {
                    if !std::mem::replace(&mut seen[character as usize], true) {
                        survey.alphabet.push(character);
                    }
                }
                Ok(())
            });
            let name = input.name.display();
            match outcome {
                Err(error) if input.was_found && matches!(input.kind, Kind::Text) && error.is::<NotText>() => {
                    skipped.add(&error, &mut |note| survey.notes.push(note.into()));
                    survey.alphabet.drain(known..).for_each(|character| seen[character as usize] = false);
                    dropped.insert(input.file.clone());
                    return Ok(());
                }
                Err(error) => return Err(error),
                Ok(0) => ensure!(size > 0 || input.was_found, "{name} is empty; give a file with text"),
                Ok(idle) if size == 0 => {
                    bail!("{name} has nothing to learn: each of its {idle} records has an empty text or no answer")
                }
                Ok(idle) => survey.notes.push(format!("skipped {idle} records with no text or no answer in {name}")),
            }
            survey.size += if split == TRAIN { size } else { 0 };
            Ok(())
        })?;
        skipped.sum_up(&mut |note| survey.notes.push(note.into()));
        survey.notes.iter().for_each(|note| observe(Event::Note(note)));
        plan.inputs.iter_mut().for_each(|inputs| inputs.retain(|input| !dropped.contains(&input.file)));
        ensure!(
            survey.size > 0,
            "found no text in the data; it must be text, JSON Lines, or token ids in .bin files"
        );
        Ok(survey)
    }

    /// The tokenizer that `config` learns from the data.
    pub fn tokenizer(
        &self,
        config: &TokenizerConfig,
        plan: &Plan<'_>,
        observe: &mut dyn FnMut(Event<'_>),
    ) -> Result<Tokenizer> {
        let is_bpe = matches!(config, TokenizerConfig::Bpe { .. });
        let sample = if is_bpe { self.sample(plan, SAMPLE, observe)? } else { Vec::new() };
        Tokenizer::make(config, &Vec::from_iter(sample.iter().map(String::as_str)), &[&self.alphabet])
    }

    /// About `most` characters from all over the training split, or all of it if it has no more.
    pub fn sample(
        &self,
        plan: &Plan<'_>,
        most: u64,
        observe: &mut dyn FnMut(Event<'_>),
    ) -> Result<Vec<String>> {
        const STRETCHES: u64 = 512;
        let stretch = most.div_ceil(STRETCHES);
        let period = plan.kept(self.size).div_ceil(STRETCHES).max(stretch);
        let (mut sample, mut seen, mut is_open) = (Vec::<String>::new(), 0, false);
        plan.divide(("sampling", self.size), observe, |split, _, item| {
            for text in item.texts().into_iter().filter(|_| split == TRAIN) {
                is_open &= matches!(item, Item::Text { is_first: false, .. });
                let size = text.chars().count() as u64;
                if seen % period >= stretch && seen % period + size <= period {
                    (seen, is_open) = (seen + size, false);
                    continue;
                }
                let mut phase = seen % period;
                for character in text.chars() {
                    match sample.last_mut() {
                        _ if phase >= stretch => {}
                        Some(last) if is_open => last.push(character),
                        _ => sample.push(character.into()),
                    }
                    (is_open, phase) = (phase < stretch, if phase + 1 == period { 0 } else { phase + 1 });
                }
                seen += size;
            }
            Ok(())
        })?;
        Ok(sample)
    }
}
