//! Tokenizing outside a run.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use serde::Serialize;

use crate::app::config::Config;
use crate::app::event::{Event, relay};
use crate::data::{Corpus, Keep, Lengths, Pairs, Span, TokenizerChoice, preview};
use crate::io::progress::Progress;
use crate::model::SequenceLimits;
use mila_cpu::CpuOptions;

/// What [`prepare`] needs beside a config.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PrepareOptions {
    /// A new or empty folder for the tokens. By default they go to the cache, where training finds them.
    pub out: Option<PathBuf>,
    /// The model that will be fine-tuned, whose tokenizer and chat template then apply.
    pub init: Option<PathBuf>,
    /// How many of the first training records to give as [`Prepared::shown`].
    pub show: usize,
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
    /// The tokens of the validation split.
    pub val_tokens: usize,
    /// The records of the training split that `data.too_long` does not skip, or 0 for a stream.
    pub records: usize,
    /// The records of the validation split, counted in the same way.
    pub val_records: usize,
    /// The tokens of the longest record, up to its last token with a loss.
    pub longest: usize,
    /// The keys and columns that hold data but are not used.
    pub unused_keys: Vec<String>,
    /// The smallest vocabulary size that a model needs for these tokens.
    pub vocab: usize,
    /// The seconds that preparing took.
    pub elapsed_s: f64,
    /// Some records as the model will see them, or the start of a stream. A preference pair is two of them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub shown: Vec<Vec<Span>>,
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
    observe: impl FnMut(Event<'_>),
) -> Result<Prepared> {
    let mut observe = relay(observe);
    let given = options.init.as_ref().map(|init| config.text_for_tuning(init, &mut observe)).transpose()?;
    let choice = given.as_ref().map_or(TokenizerChoice::Make(&config.tokenizer), TokenizerChoice::Given);
    let keep = options.out.as_deref().map_or(Keep::InCache, Keep::In);
    let started = Instant::now();
    let settings = config.data_settings()?;
    let corpus = Corpus::load_to(keep, &config.data, &settings, choice, &mut observe)?;

    // The tokens suit any sequence and any model of this tokenizer, so a record that is too long is only a warning.
    let context = config.context_for(options.init.as_deref(), &CpuOptions::default().threads(1).open()?);
    let context = context.unwrap_or(super::fitting::Context::of(config, None));
    let fit = corpus.fit(config, context)?;
    match corpus.check_fit(fit, context) {
        Ok(None) => {}
        Ok(Some(note)) => observe(Progress::Note(&note)),
        Err(error) => observe(Progress::Note(&format!("warning: training will be refused: {error}"))),
    }
    let train = Lengths::of_kept(&[&corpus.train], fit)?;
    let validation = Lengths::of_kept(&[&corpus.validation], fit)?;
    let mut records = [train.records, validation.records];
    let mut show = options.show;
    if fit.is_paired {
        let limits = SequenceLimits { context: fit.sequence, can_pack: false };
        records = [
            Pairs::new(&corpus.train, fit, limits)?.len(),
            Pairs::new(&corpus.validation, fit, limits)?.len(),
        ];
        show = show.saturating_mul(2);
    }
    let shown = corpus.text.tokenizer.as_ref().map(|tokenizer| preview(&corpus.train, fit, tokenizer, show));
    Ok(Prepared {
        tokens: corpus.train.len(),
        val_tokens: corpus.validation.len(),
        records: records[0],
        val_records: records[1],
        longest: train.longest().max(validation.longest()),
        vocab: corpus.vocab()?,
        elapsed_s: started.elapsed().as_secs_f64(),
        shown: shown.transpose()?.unwrap_or_default(),
        unused_keys: corpus.summary.unused_keys,
        folder: corpus.folder.context("nothing was written")?,
    })
}
