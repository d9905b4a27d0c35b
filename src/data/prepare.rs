//! Tokenizing outside a run.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use serde::Serialize;

use super::corpus::Keep;
use super::{Corpus, Source, TokenizerChoice, Tokens};
use crate::store::folder::{CONFIG, TextFiles};
use crate::{Config, Event, LanguageModel, Tokenizer, hf};

/// What [`prepare`] needs beside a config.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PrepareOptions {
    /// A new or empty folder for the tokens. By default they go to the cache, where training finds them.
    pub out: Option<PathBuf>,
    /// The model that will be fine-tuned, whose tokenizer and chat template then apply.
    pub init: Option<PathBuf>,
}

/// Data that has been tokenized.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Prepared {
    /// The folder, which can be given as data.
    pub out: PathBuf,
    /// Those of the training split.
    pub tokens: usize,
    /// Those of the validation split.
    pub val_tokens: usize,
    /// The ids that a model must cover.
    pub vocab: usize,
    /// The seconds that it took.
    pub elapsed_s: f64,
}

/// Tokenizes the data of `config` on all cores, in memory that does not grow with it.
pub fn prepare(
    config: &Config,
    options: &PrepareOptions,
    mut observe: impl FnMut(Event<'_>),
) -> Result<Prepared> {
    let read = |model| {
        let folder = LanguageModel::locate(model, |download| observe(Event::Download(download)))?;
        if hf::is_config(&folder.join(CONFIG)) { hf::read_text(&folder) } else { TextFiles::read(&folder) }
    };
    let (given, started) = (options.init.as_ref().map(read).transpose()?, Instant::now());
    let choice = given.as_ref().map_or(TokenizerChoice::Make(&config.tokenizer), TokenizerChoice::Given);
    let keep = options.out.as_deref().map_or(Keep::InCache, Keep::In);
    let corpus = Corpus::load_to(keep, &config.data, choice, &mut observe)?;
    let (tokens, val_tokens, vocab) = (corpus.train.len(), corpus.validation.len(), corpus.vocab());
    let out = corpus.folder.context("nothing was written")?;
    Ok(Prepared { out, tokens, val_tokens, vocab, elapsed_s: started.elapsed().as_secs_f64() })
}

impl Tokens {
    /// Reads `sources` as one stream, as training would. Text needs a tokenizer, and `.bin` files do not. For chats,
    /// use [`LanguageModel::read_data`], which has the model's template.
    pub fn read(sources: &[Source], tokenizer: Option<&Tokenizer>) -> Result<Self> {
        Corpus::read_whole((sources, None), &TextFiles::of(tokenizer.cloned()), &mut |_| {})
    }
}

impl LanguageModel {
    /// Reads `sources` as one stream for [`evaluate`](Self::evaluate). `field` is as in
    /// [`DataConfig`](crate::DataConfig), and by default that of the model's run.
    pub fn read_data(
        &self,
        sources: &[Source],
        field: Option<&str>,
        mut observe: impl FnMut(Event<'_>),
    ) -> Result<Tokens> {
        let field = field.or_else(|| self.run.as_ref()?.data.field.as_deref());
        Corpus::read_whole((sources, field), &self.text, &mut observe)
    }
}
