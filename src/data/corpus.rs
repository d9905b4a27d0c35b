//! A run's data: the training and validation tokens, and their tokenizer.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};

use super::cache::Cache;
use super::config::check_share;
use super::encode::encode;
use super::input::Input;
use super::listing::{Listing, Purpose};
use super::reading::Plan;
use super::scan::Scan;
use super::settings::{Settings, Task};
use super::shards::{DataSummary, MANIFEST, SHARD_TOKENS, Shards, Writer};
use super::tokenizer_choice::{ResolvedTokenizer, TokenizerChoice};
use super::{DataConfig, FlaggedTokens, Tokens, Validation};
use crate::io::files;
use crate::io::progress::Progress;
use crate::io::show::{show_bytes, show_duration};
use crate::tokenizer::TokenizerConfig;
use crate::tokenizer::files::TextFiles;

/// Where tokenized text is stored.
#[derive(Clone, Copy)]
pub(crate) enum Keep<'a> {
    /// In memory if the data is small, and otherwise in the cache.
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
    /// The tokenizer and its settings. There is no tokenizer if the data is all ids and none was named.
    pub(crate) text: TextFiles,
    /// The prepared folder that was made or found for text.
    pub folder: Option<PathBuf>,
    pub summary: DataSummary,
    /// Whether any input was a file of records, as opposed to text or prepared tokens.
    pub(crate) read_records: bool,
}

impl Corpus {
    /// Reads, splits and encodes the data, or finds that done in the cache.
    pub(crate) fn load(
        data: &DataConfig,
        settings: &Settings,
        choice: TokenizerChoice,
        observe: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Self> {
        Self::load_to(Keep::AsNeeded, data, settings, choice, observe)
    }

    /// Like [`load`](Self::load), and `keep` says where to store the tokens.
    pub fn load_to(
        keep: Keep<'_>,
        data: &DataConfig,
        settings: &Settings,
        choice: TokenizerChoice,
        observe: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Self> {
        ensure!(!data.train.is_empty(), "there is no training data; pass --data PATH, or set data.train");
        let note = &mut |text: &str| observe(Progress::Note(text));
        let Listing { mut inputs, mut held_out, mut prepared } =
            Listing::of(&data.train, Purpose::Training, settings, note)?;
        let (share, validation) = match &data.validation {
            Validation::Share(share) if check_share(*share)? > 0.0 => {
                if held_out.is_empty() && !settings.legacy {
                    held_out = hold_out_of_ids(&mut inputs, *share, settings)?;
                }
                (if held_out.is_empty() { *share } else { 0.0 }, held_out)
            }
            Validation::Share(_) => (0.0, Vec::new()),
            Validation::Sources(sources) => {
                let listing = Listing::of(sources, Purpose::Validation, settings, note)?;
                prepared.extend(listing.prepared);
                (0.0, listing.inputs.into_iter().chain(listing.held_out).collect())
            }
        };
        let plan = Plan::new([inputs, validation], settings, share);
        plan.expect_task(&prepared)?;
        let choice = choice.resolve(&plan, &prepared)?;
        let read_records = plan.has_records();
        let mut corpus = Self { read_records, ..Self::from_plan(plan, choice, keep, observe)? };
        corpus.summary.has_chats |= prepared.iter().any(|shards| shards.summary.has_chats);
        Ok(corpus)
    }

    /// All of the training inputs of `plan`.
    pub(super) fn read_all(
        plan: Plan<'_>,
        choice: ResolvedTokenizer<'_>,
        observe: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Tokens> {
        Ok(Self::from_plan(plan, choice, Keep::AsNeeded, observe)?.train)
    }

    /// Whether the training data has files of records. Any fault in it is left for [`load`](Self::load) to report.
    pub(crate) fn has_records(data: &DataConfig, settings: &Settings) -> bool {
        let listing = Listing::of(&data.train, Purpose::Training, settings, &mut |_| {});
        listing.is_ok_and(|listing| listing.inputs.iter().any(Input::holds_examples))
    }

    pub(crate) fn has_chats(&self) -> bool {
        self.summary.has_chats
    }

    fn from_plan(
        plan: Plan<'_>,
        choice: ResolvedTokenizer<'_>,
        keep: Keep<'_>,
        observe: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Self> {
        if plan.all().all(|input| input.tokens().is_some()) {
            ensure!(matches!(keep, Keep::AsNeeded), "the data is all token ids, which need no preparing");
            return Ok(Self::of_ids(&plan, choice.into_text()));
        }
        match keep {
            Keep::AsNeeded if plan.is_small() => CheckedData::new(plan, choice, observe)?.in_memory(observe),
            Keep::AsNeeded | Keep::InCache => Self::through_cache(plan, choice, observe),
            Keep::In(folder) => {
                files::expect_empty(folder, "choose another `--out`")?;
                CheckedData::new(plan, choice, observe)?.write(folder, observe)
            }
        }
    }

    fn through_cache(
        plan: Plan<'_>,
        choice: ResolvedTokenizer<'_>,
        observe: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Self> {
        let cache = Cache::new(&mila_core::backend::cache_folder()?, plan.digest(observe)?);
        let asked = choice.identity()?;
        let find = || {
            cache.find(&asked)?.map(|shards| choice.text_of(&shards).map(|text| (shards, text))).transpose()
        };
        let mut _lock = None;
        let mut found = find();
        if !matches!(found, Ok(Some(_))) {
            _lock = Some(cache.lock(&mut |text| observe(Progress::Note(text)))?);
            found = find();
        }
        match found {
            Ok(Some((shards, text))) => {
                let reused = format!("using the tokens in {}", shards.folder.display());
                for note in shards.summary.notes.iter().chain([&reused]) {
                    observe(Progress::Note(note));
                }
                return Ok(Self::of_shards(shards, text));
            }
            Ok(None) => {}
            Err(error) => observe(Progress::Note(&format!("warning: {error:#}; doing so now"))),
        }
        let ready = CheckedData::new(plan, choice, observe)?;
        let made = ready.text.identity()?;
        let corpus = ready.write(&cache.make_room(&made)?, observe)?;
        if asked != made {
            cache.link(&asked, &made)?;
        }
        Ok(corpus)
    }

    fn of_ids(plan: &Plan<'_>, text: TextFiles) -> Self {
        let end = text.tokenizer.as_ref().and_then(|tokenizer| tokenizer.end_token().or(text.declared_end()));
        let join = |inputs: &Vec<Input>| {
            Tokens::concat(&Vec::from_iter(inputs.iter().filter_map(Input::tokens).cloned()))
        };
        let [all, validation] = plan.inputs.each_ref().map(join);
        let kept = plan.kept(all.len() as u64) as usize;
        let validation = Tokens::concat(&[all.slice(kept..all.len()), validation]).ending_at(end);
        Self::new(all.slice(0..kept).ending_at(end), validation, text, DataSummary::default())
    }

    fn new(train: Tokens, validation: Tokens, text: TextFiles, summary: DataSummary) -> Self {
        Self { train, validation, text, folder: None, summary, read_records: false }
    }

    fn of_shards(shards: Shards, text: TextFiles) -> Self {
        let Shards { folder, splits: [train, validation], summary } = shards;
        Self { folder: Some(folder), ..Self::new(train, validation, text, summary) }
    }

    /// The ids that a model must cover: the tokenizer's, or without one, those in the data.
    pub(crate) fn vocab(&self) -> Result<usize> {
        if let Some(tokenizer) = &self.text.tokenizer {
            return Ok(tokenizer.vocab());
        }
        Ok(self.train.largest()?.max(self.validation.largest()?).map_or(0, |id| id as usize + 1))
    }
}

/// Takes a random `share` of the examples out of those `inputs` that are already tokenized, and returns them.
fn hold_out_of_ids(inputs: &mut [Input], share: f64, settings: &Settings) -> Result<Vec<Input>> {
    let documents = if settings.task == Task::Preference { 2 } else { 1 };
    let mut held_out = Vec::new();
    for input in inputs {
        if let Some(tokens) = input.tokens().filter(|tokens| tokens.holds_examples()) {
            let [train, validation] = tokens
                .hold_out(share, settings.seed, documents)?
                .map(|tokens| Input::ids(input.name.clone(), tokens));
            held_out.push(validation);
            *input = train;
        }
    }
    Ok(held_out)
}

/// Data that has been checked and has its tokenizer.
struct CheckedData<'a> {
    plan: Plan<'a>,
    scan: Scan,
    text: TextFiles,
}

impl<'a> CheckedData<'a> {
    fn new(
        mut plan: Plan<'a>,
        choice: ResolvedTokenizer<'_>,
        observe: &mut dyn FnMut(Progress<'_>),
    ) -> Result<Self> {
        let scan = Scan::of(
            &mut plan,
            matches!(choice, ResolvedTokenizer::Learn(TokenizerConfig::Char {})),
            observe,
        )?;
        let mut text = match choice {
            ResolvedTokenizer::Learn(config) => TextFiles::of(Some(scan.tokenizer(config, &plan, observe)?)),
            ResolvedTokenizer::Known(text) => text,
        };
        if plan.has_records() {
            text.end_records(scan.has_line_feeds);
        }
        if scan.summary.has_chats {
            text.end_turns()?;
        }
        Ok(Self { plan, scan, text })
    }

    /// Gives `sink` the tokens of each split, a part at a time.
    fn encode(
        &self,
        observe: &mut dyn FnMut(Progress<'_>),
        sink: &mut dyn FnMut(usize, &FlaggedTokens) -> Result<()>,
    ) -> Result<DataSummary> {
        let notes = encode(&self.plan, &self.scan, &self.text, observe, sink)?;
        for note in &notes {
            observe(Progress::Note(note));
        }
        let mut summary = self.scan.summary.clone();
        summary.holds_pairs = self.plan.settings.task == Task::Preference;
        summary.notes.extend(notes);
        Ok(summary)
    }

    fn in_memory(self, observe: &mut dyn FnMut(Progress<'_>)) -> Result<Corpus> {
        let mut splits: [FlaggedTokens; 2] = Default::default();
        let summary = self.encode(observe, &mut |split, tokens| {
            splits[split].ids.extend(&tokens.ids);
            splits[split].flags.extend(&tokens.flags);
            Ok(())
        })?;
        let [train, validation] = splits.map(|split| Tokens::with_flags(split, self.plan.holds_examples()));
        Ok(Corpus::new(train, validation, self.text, summary))
    }

    /// Tokenizes into `folder`, which must be new or empty. A failure, such as a full disk, leaves it as it was.
    fn write(self, folder: &Path, observe: &mut dyn FnMut(Progress<'_>)) -> Result<Corpus> {
        let Self { plan, text, .. } = &self;
        let started = Instant::now();
        let mut largest = text.tokenizer.as_ref().map(|tokenizer| tokenizer.vocab() as u32 - 1);
        for tokens in plan.all().filter_map(Input::tokens) {
            largest = largest.max(tokens.largest()?);
        }
        files::write_new_folder(folder, MANIFEST, |draft| {
            let mut writer = Writer::new(draft, largest.unwrap_or(0), SHARD_TOKENS, plan.holds_examples());
            let summary = self.encode(observe, &mut |split, tokens| writer.write(split, tokens))?;
            plan.expect_unchanged()?;
            writer.finish(text, summary)
        })?;
        let shards = Shards::open(folder)?;
        let size = show_bytes(plan.bytes() as usize);
        let time = show_duration(started.elapsed().as_secs_f64());
        observe(Progress::Note(&format!("tokenized {size} in {time}, into {}", folder.display())));
        Ok(Corpus::of_shards(shards, self.text))
    }
}
