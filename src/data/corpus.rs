//! A run's data: the training and validation streams, and their tokenizer.

use anyhow::{Result, bail, ensure};

use super::config::check_share;
use super::documents::{self, Document};
use super::{DataConfig, Tokens, Validation};
use crate::text::{Tokenizer, TokenizerConfig};

/// Where a run's tokenizer comes from.
pub(crate) enum TokenizerChoice<'a> {
    /// A new model makes its own.
    Make(&'a TokenizerConfig),
    /// A model that is fine-tuned or resumed keeps the one it has, or the lack of one.
    Given(Option<Tokenizer>),
}

/// Everything that a run reads.
#[derive(Debug)]
pub(crate) struct Corpus {
    pub(crate) train: Tokens,
    /// Empty when nothing is held out.
    pub(crate) validation: Tokens,
    /// Absent when the data is all ids and nothing says what they stand for.
    pub(crate) tokenizer: Option<Tokenizer>,
}

impl Corpus {
    /// Reads, splits and encodes the data, telling `note` of downloads and skipped files.
    pub(crate) fn load(
        data: &DataConfig,
        tokenizer: TokenizerChoice,
        note: &mut dyn FnMut(&str),
    ) -> Result<Self> {
        ensure!(!data.train.is_empty(), "there is no training data; pass --data PATH, or set data.train");
        let mut train = documents::read(&data.train, note)?;
        let validation = match &data.validation {
            Validation::Share(share) => hold_out(&mut train, check_share(*share)?),
            Validation::Sources(sources) => documents::read(sources, note)?,
        };
        let tokenizer = match tokenizer {
            TokenizerChoice::Make(config) => make_tokenizer(config, &train, &validation)?,
            TokenizerChoice::Given(tokenizer) => tokenizer,
        };
        Ok(Self {
            train: documents::join(train, tokenizer.as_ref())?,
            validation: documents::join(validation, tokenizer.as_ref())?,
            tokenizer,
        })
    }

    /// The ids that a model must cover: the tokenizer's, or without one, those in the data.
    pub(crate) fn vocab(&self) -> usize {
        let in_data = || self.train.largest().max(self.validation.largest()).map_or(0, |id| id as usize + 1);
        self.tokenizer.as_ref().map_or_else(in_data, Tokenizer::vocab)
    }
}

/// Leaves the first floor(n * (1 - share)) characters or ids in `train`, and gives the rest.
fn hold_out(train: &mut Vec<Document>, share: f64) -> Vec<Document> {
    let total: usize = train.iter().map(Document::len).sum();
    // The nudge undoes binary rounding, by which 7% of 100 comes to a little over 7.
    let mut wanted = (total as f64 * share * (1.0 - 4.0 * f64::EPSILON)).ceil() as usize;
    let mut held = Vec::new();
    while wanted > 0
        && let Some(mut last) = train.pop()
    {
        let len = last.len();
        if len > wanted {
            held.push(last.split_off(len - wanted));
            train.push(last);
            break;
        }
        held.push(last);
        wanted -= len;
    }
    held.reverse();
    held
}

fn make_tokenizer(
    config: &TokenizerConfig,
    train: &[Document],
    validation: &[Document],
) -> Result<Option<Tokenizer>> {
    let first = |is_text: bool| train.iter().chain(validation).find(|file| file.text().is_some() == is_text);
    match (first(true), first(false)) {
        (None, _) if config.learns_from_text() => Ok(None),
        (Some(text), Some(ids)) if config.learns_from_text() => bail!(
            "{} is text and {} holds token ids, which a new tokenizer would not match; use one kind of \
             file, or name the tokenizer of the ids with {{\"type\": \"file\", \"path\": ...}}",
            text.path.display(),
            ids.path.display()
        ),
        _ => Tokenizer::make(config, &texts(train), &texts(validation)).map(Some),
    }
}

fn texts(documents: &[Document]) -> Vec<&str> {
    documents.iter().filter_map(Document::text).collect()
}
