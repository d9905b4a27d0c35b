//! Tokenizing outside a run.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use serde::Serialize;

use super::corpus::Keep;
use super::{Corpus, TokenizerChoice};
use crate::language_model::read_text_files;
use crate::{Config, Event, LanguageModel};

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
    #[serde(rename = "out")]
    pub folder: PathBuf,
    /// The tokens of the training split.
    pub tokens: usize,
    /// Those of the validation split.
    pub val_tokens: usize,
    /// The ids that a model must cover.
    pub vocab: usize,
    /// The seconds that it took.
    pub elapsed_s: f64,
}

/// Tokenizes the data of `config` on all cores, in memory that does not grow with it. [`train`](crate::train)
/// does the same by itself, so this is for doing it ahead of time, or for keeping the tokens.
///
/// ```
/// use mila::{Config, DataSource, PrepareOptions};
///
/// let folder = tempfile::tempdir()?;
/// let text = folder.path().join("notes.txt");
/// std::fs::write(&text, "abcd".repeat(25))?;
/// let mut config = Config::default();
/// config.data.train = vec![DataSource::Path(text)];
///
/// let mut options = PrepareOptions::default();
/// options.out = Some(folder.path().join("tokens"));
/// let prepared = mila::prepare(&config, &options, |_| {})?;
/// assert_eq!((prepared.tokens, prepared.val_tokens, prepared.vocab), (90, 10, 4));
/// config.data.train = vec![DataSource::Path(prepared.folder)];
/// # Ok::<(), mila::Error>(())
/// ```
pub fn prepare(
    config: &Config,
    options: &PrepareOptions,
    mut observe: impl FnMut(Event<'_>),
) -> Result<Prepared> {
    let read = |model| {
        read_text_files(&LanguageModel::locate(model, |download| observe(Event::Download(download)))?)
    };
    let (given, started) = (options.init.as_ref().map(read).transpose()?, Instant::now());
    let choice = given.as_ref().map_or(TokenizerChoice::Make(&config.tokenizer), TokenizerChoice::Given);
    let keep = options.out.as_deref().map_or(Keep::InCache, Keep::In);
    let corpus = Corpus::load_to(keep, &config.data, choice, &mut observe)?;
    let (tokens, val_tokens, vocab) = (corpus.train.len(), corpus.validation.len(), corpus.vocab());
    let folder = corpus.folder.context("nothing was written")?;
    Ok(Prepared { folder, tokens, val_tokens, vocab, elapsed_s: started.elapsed().as_secs_f64() })
}
