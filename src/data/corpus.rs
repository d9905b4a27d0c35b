//! A run's data: the training and validation streams, and their tokenizer.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};

use super::cache::Cache;
use super::choice::{Choice, TokenizerChoice};
use super::config::check_share;
use super::encode::encode;
use super::input::{Input, Listing};
use super::reading::Plan;
use super::shards::{SHARD_TOKENS, Shards, Writer};
use super::survey::Survey;
use super::{DataConfig, DataSource, Marked, Tokens, Validation, marks};
use crate::show::{show_bytes, show_duration};
use crate::store::folder::TextFiles;
use crate::{Event, Tokenizer, TokenizerConfig, files};

/// Where the tokens of text go.
#[derive(Clone, Copy)]
pub(super) enum Keep<'a> {
    /// In the cache, unless they are few.
    AsNeeded,
    InCache,
    In(&'a Path),
}

/// Everything that a run reads.
#[derive(Debug)]
pub(crate) struct Corpus {
    pub(crate) train: Tokens,
    /// Empty when nothing is held out.
    pub(crate) validation: Tokens,
    /// It has no tokenizer when the data is all ids and nothing says what they stand for.
    pub(crate) text: TextFiles,
    /// The prepared folder that was made or found for text.
    pub(super) folder: Option<PathBuf>,
}

impl Corpus {
    /// Reads, splits and encodes the data, or finds that done in the cache.
    pub(crate) fn load(
        data: &DataConfig,
        choice: TokenizerChoice,
        observe: &mut dyn FnMut(Event<'_>),
    ) -> Result<Self> {
        Self::load_to(Keep::AsNeeded, data, choice, observe)
    }

    pub(super) fn load_to(
        keep: Keep<'_>,
        data: &DataConfig,
        choice: TokenizerChoice,
        observe: &mut dyn FnMut(Event<'_>),
    ) -> Result<Self> {
        ensure!(!data.train.is_empty(), "there is no training data; pass --data PATH, or set data.train");
        let (field, note) = (data.field.as_deref(), &mut |text: &str| observe(Event::Note(text)));
        let Listing { inputs, held_out, mut prepared } = Listing::of(&data.train, field, note)?;
        let (share, validation) = match &data.validation {
            Validation::Share(share) if check_share(*share)? > 0.0 && !held_out.is_empty() => (0.0, held_out),
            Validation::Share(share) => (*share, Vec::new()),
            Validation::Sources(sources) => {
                let listing = Listing::of(sources, field, note)?;
                prepared.extend(listing.prepared);
                (0.0, listing.inputs.into_iter().chain(listing.held_out).collect())
            }
        };
        let plan = Plan { inputs: [inputs, validation], field, share };
        let choice = choice.settle(&plan, &prepared)?;
        Self::follow(plan, choice, keep, observe)
    }

    /// All of `sources` as one stream.
    pub(crate) fn read_whole(
        sources: &[DataSource],
        field: Option<&str>,
        text: &TextFiles,
        observe: &mut dyn FnMut(Event<'_>),
    ) -> Result<Tokens> {
        let Listing { mut inputs, held_out, prepared } =
            Listing::of(sources, field, &mut |text| observe(Event::Note(text)))?;
        inputs.extend(held_out);
        let plan = Plan { inputs: [inputs, Vec::new()], field, share: 0.0 };
        let choice = TokenizerChoice::Given(text).settle(&plan, &prepared)?;
        Ok(Self::follow(plan, choice, Keep::AsNeeded, observe)?.train)
    }

    fn follow(
        plan: Plan<'_>,
        choice: Choice<'_>,
        keep: Keep<'_>,
        observe: &mut dyn FnMut(Event<'_>),
    ) -> Result<Self> {
        if plan.all().all(|input| input.tokens().is_some()) {
            ensure!(matches!(keep, Keep::AsNeeded), "the data is all token ids, which need no preparing");
            return Ok(Self::of_ids(&plan, choice.into_text()));
        }
        match keep {
            Keep::AsNeeded if plan.is_small() => Ready::new(plan, choice, observe)?.in_memory(observe),
            Keep::AsNeeded | Keep::InCache => Self::through_cache(plan, choice, observe),
            Keep::In(folder) => {
                files::create_empty_folder(folder, "choose another `--out`")?;
                Ready::new(plan, choice, observe)?.write(folder, observe)
            }
        }
    }

    fn through_cache(plan: Plan<'_>, choice: Choice<'_>, observe: &mut dyn FnMut(Event<'_>)) -> Result<Self> {
        let cache = Cache::new(&mila_core::backend::cache_folder()?, plan.digest(observe)?);
        let asked = choice.identity()?;
        let find = || {
            cache.find(&asked)?.map(|shards| choice.text_of(&shards).map(|text| (shards, text))).transpose()
        };
        let (mut _lock, mut found) = (None, find());
        if !matches!(found, Ok(Some(_))) {
            _lock = Some(cache.lock(&mut |text| observe(Event::Note(text)))?);
            found = find();
        }
        match found {
            Ok(Some((shards, text))) => {
                let reused = format!("using the tokens in {}", shards.folder.display());
                shards.notes.iter().chain([&reused]).for_each(|note| observe(Event::Note(note)));
                return Ok(Self::of_shards(shards, text));
            }
            Ok(None) => {}
            Err(error) => observe(Event::Note(&format!("warning: {error:#}; doing so now"))),
        }
        let ready = Ready::new(plan, choice, observe)?;
        let made = ready.text.identity()?;
        let corpus = ready.write(&cache.make_room(&made)?, observe)?;
        if asked != made {
            cache.link(&asked, &made)?;
        }
        Ok(corpus)
    }

    fn of_ids(plan: &Plan<'_>, text: TextFiles) -> Self {
        let end = text.tokenizer.as_ref().and_then(Tokenizer::end_token);
        let join = |inputs: &Vec<Input>| {
            Tokens::concat(&Vec::from_iter(inputs.iter().filter_map(Input::tokens).cloned()))
        };
        let [all, validation] = plan.inputs.each_ref().map(join);
        let kept = plan.kept(all.len() as u64) as usize;
        let validation = Tokens::concat(&[all.slice(kept..all.len()), validation]).ending_at(end);
        Self { train: all.slice(0..kept).ending_at(end), validation, text, folder: None }
    }

    fn of_shards(Shards { folder, splits: [train, validation], .. }: Shards, text: TextFiles) -> Self {
        Self { train, validation, text, folder: Some(folder) }
    }

    /// The ids that a model must cover: the tokenizer's, or without one, those in the data.
    pub(crate) fn vocab(&self) -> usize {
        let in_data = || self.train.largest().max(self.validation.largest()).map_or(0, |id| id as usize + 1);
        self.text.tokenizer.as_ref().map_or_else(in_data, Tokenizer::vocab)
    }
}

/// Data that has been checked and has its tokenizer.
struct Ready<'a> {
    plan: Plan<'a>,
    survey: Survey,
    text: TextFiles,
}

impl<'a> Ready<'a> {
    fn new(mut plan: Plan<'a>, choice: Choice<'_>, observe: &mut dyn FnMut(Event<'_>)) -> Result<Self> {
        let survey =
            Survey::of(&mut plan, matches!(choice, Choice::Learn(TokenizerConfig::Char {})), observe)?;
        let mut text = match choice {
            Choice::Learn(config) => TextFiles::of(Some(survey.tokenizer(config, &plan, observe)?)),
            Choice::Known(text) => text,
        };
        if survey.has_chats {
            text.ensure_chat_template();
        }
        Ok(Self { plan, survey, text })
    }

    fn in_memory(self, observe: &mut dyn FnMut(Event<'_>)) -> Result<Corpus> {
        let mut splits: [Marked; 2] = Default::default();
        encode((&self.plan, &self.survey), &self.text, observe, &mut |split, tokens| {
            splits[split].ids.extend(&tokens.ids);
            splits[split].marks.extend(&tokens.marks);
            Ok(())
        })?;
        let [train, validation] = splits.map(Tokens::marked);
        Ok(Corpus { train, validation, text: self.text, folder: None })
    }

    /// `folder` is empty. A failure, which may be a full disk, leaves no shard in it.
    fn write(self, folder: &Path, observe: &mut dyn FnMut(Event<'_>)) -> Result<Corpus> {
        let (Self { plan, survey, text }, started) = (self, Instant::now());
        let mut write = || -> Result<Shards> {
            let in_files = plan.all().filter_map(|input| input.tokens()?.largest());
            let largest =
                in_files.chain(text.tokenizer.iter().map(|tokenizer| tokenizer.vocab() as u32 - 1)).max();
            let mut writer = Writer::new(folder, largest.unwrap_or(0), SHARD_TOKENS);
            encode((&plan, &survey), &text, observe, &mut |split, tokens| writer.write(split, tokens))?;
            plan.expect_unchanged()?;
            writer.finish(&text, survey.has_chats, survey.notes.clone())
        };
        let written = || folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let is_ours =
            |file: &PathBuf| file.extension().is_some_and(|kind| kind == "bin" || kind == marks::EXTENSION);
        let shards = write()
            .inspect_err(|_| written().filter(is_ours).for_each(|file| drop(fs::remove_file(file))))?;
        let (size, time) =
            (show_bytes(plan.bytes() as usize), show_duration(started.elapsed().as_secs_f64()));
        observe(Event::Note(&format!("tokenized {size} in {time}, into {}", folder.display())));
        Ok(Corpus::of_shards(shards, text))
    }
}
